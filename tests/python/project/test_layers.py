"""The layer check catches what it should, and nothing else."""

import pytest

from check_layers import faults, public_faults


def check(src, name, source):
    path = src / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return list(faults(src))


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("base/a.h", '#include "formats/b.h"', "later layer"),
        ("device/cuda/a.cu", "#  include <comm/b.h>", "later layer"),
        ("base/a.h", '#include "../cli/b.h"', "path from src/"),
        ("formats/a.cpp", "#include <mpi.h>", "only through comm"),
        ("cli/a.cpp", "#include <shardlm/train.h>", "only api"),
        ("api/a.cpp", "#include <shardlm/shardlm.h>", "would clash"),
        ("api/a.cpp", '#include "cli/b.h"', "later layer"),
        ("api/a.cpp", "std::cerr << 1;", "std::cerr"),
        ("model/a.cpp", "#ifdef CUDA", "only a back end"),
        ("device/a.h", "#if 0", "only a back end"),
        ("infer/a.cpp", 'std::cerr << "//";', "std::cerr"),
        ("infer/a.cpp", 'f("//"); std::exit(1);', "std::exit"),
        ("device/cpu/a.cpp", "fputs(text, stderr);", "stderr"),
        ("comm/a.cpp", "if (::fork() == 0) {}", "::fork"),
        ("comm/a.cpp", "signal(SIGINT, stop);", "signal"),
    ],
)
def test_a_broken_rule_is_reported_with_its_line(tmp_path, name, source, complaint):
    (fault,) = check(tmp_path, name, f"/* two\nlines */\n{source}\n")
    assert fault.startswith(f"src/{name}:3: ")
    assert complaint in fault


def test_a_folder_that_is_no_layer_is_reported(tmp_path):
    assert check(tmp_path, "utils/a.h", "") == ["src/utils/a.h:1: this file is in no known layer"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("model/a.cpp", '#include "model/a.h"\n#include "base/b.h"\n#include <vector>'),
        ("cli/a.cpp", "std::cout << 1; std::exit(2);"),
        ("device/cpu/a.cpp", "#if HWY_ONCE\n#endif"),
        ("base/a.cpp", '// exit(1)\nf("stderr", \'"\', R"(\n#if printf()\n)");'),
        ("base/a.cpp", '/*\n#include "cli/a.h"\n*/'),
        ("comm/a.cpp", "job.abort(); job->exit(); Job::abort(); snprintf(); on_exit();"),
    ],
)
def test_code_within_the_rules_passes(tmp_path, name, source):
    assert check(tmp_path, name, source) == []


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("#include <mpi.h>\n#include <string_view>\n#include <shardlm/error.h>", 0),
        ('#include "base/error.h"', 1),
        ("#include <fmt/format.h>", 1),
        ("#ifdef NDEBUG", 1),
    ],
)
def test_a_public_header_needs_nothing_but_standard_cpp_and_mpi(tmp_path, source, count):
    (tmp_path / "a.h").write_text(source)
    assert len(list(public_faults(tmp_path))) == count
