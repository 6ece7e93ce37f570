"""The C++ library and its examples, as `cmake --install` leaves them for a caller."""

import re
import shutil
from pathlib import Path

import pytest

from program import BIN, flags, generate, run, without_counts
from small_runs import SmallRun, read_json_lines

# For ranks that share a host, and perhaps a core.
MPI_SETTINGS = {"UCX_TLS": "self,sm", "UCX_MEM_EVENTS": "no"}


def succeed(program, *arguments, **options):
    result = run(*arguments, program=program, timeout_s=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def on_ranks(count, *command):
    return succeed("mpiexec", "-n", count, *command, env=MPI_SETTINGS)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the install, as a package's is."""
    folder = tmp_path_factory.mktemp("install")
    succeed("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "my prefix")


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    source = prefix / "share/shardlm/examples"
    succeed("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("cmake", "--build", build)
    return build


@pytest.fixture(scope="module")
def small(smollm2, tmp_path_factory):
    """A small model with a real tokenizer is its `output`."""
    small = SmallRun(tmp_path_factory.mktemp("small"))
    config = small.model / "config.json"
    text = config.read_text().replace('"vocab_size": 64', '"vocab_size": 49152')
    config.write_text(text.replace('embeddings": 64', 'embeddings": 128'))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, small.model)
    small.train(steps=1)
    return small


def test_the_installed_program_generates_on_two_ranks_with_no_environment(prefix, small):
    values = {"model": small.output, "prompt": "The tide", "max_tokens": 4}
    command = [prefix / "bin/shardlm", "generate", *flags(ranks=2, json=True, **values)]
    [result] = read_json_lines(succeed("env", "-i", *command).stdout)
    assert [without_counts(result)] == generate(**values)
    assert "Apache" in (prefix / "share/doc/shardlm/LICENSE").read_text()


def test_the_library_exports_only_what_its_headers_declare(prefix):
    library = prefix / "lib/libshardlm.so"
    (nm,) = Path(shutil.which("cmake")).parent.glob("*-conda-linux-gnu-nm")
    listing = succeed(nm, "--dynamic", "--defined-only", "--demangle", library).stdout
    headers = "".join(path.read_text() for path in prefix.glob("include/shardlm/*.h"))
    assert "typeinfo for shardlm::v1::InputError" in listing
    for line in listing.splitlines():
        name = re.search(r" shardlm::v1::(?:\w+::)?(~?\w+)", line)
        assert name and re.search(rf"SHARDLM_API [^;]*?{name[1]}\b", headers), line


def test_the_loop_example_generates_what_the_program_does(examples, smollm2):
    result = on_ranks(2, examples / "generation_loop", smollm2, "The tide")
    (expected,) = generate(smollm2, prompt="The tide", max_tokens=16, ignore_eos=True)
    replies = re.split(r"batch of \d+, \S+ tokens/s:", result.stdout)
    assert replies == ["", expected["text"] + "\n", expected["text"] + "\n"]
    assert result.stderr == ""


def test_the_training_example_learns_what_the_program_does(examples, small, tmp_path):
    ours, theirs = tmp_path / "example", tmp_path / "program"
    result = on_ranks(2, examples / "fine_tune", small.output, small.data, ours, "fsdp")
    same = {"from_scratch": False, "ranks": 2, "strategy": "fsdp", "steps": 8, "lr": 3e-4}
    steps = read_json_lines(
        small.train(model=small.output, output=theirs, json=True, **same).stdout
    )
    assert result.stdout == "".join(f"step {s['step']}/8: loss {s['loss']:g}\n" for s in steps)
    weights = "model.safetensors"
    assert (ours / weights).read_bytes() == (theirs / weights).read_bytes()


def test_an_example_catches_bad_input_on_every_rank(examples, tmp_path):
    command = ["-n", 2, examples / "generation_loop", tmp_path, "The tide"]
    result = run(*command, program="mpiexec", env=MPI_SETTINGS)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("config.json") == 1


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_librarys_own_suite(small, ranks, tmp_path):
    result = on_ranks(ranks, BIN / "api_tests", small.output, small.data, tmp_path)
    assert result.stdout.count("[  PASSED  ]") == ranks
