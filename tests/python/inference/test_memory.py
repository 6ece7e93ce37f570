"""The memory that a run takes, and what happens when there is too little."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from program import SHARDLM, flags, report, run
from tiny_models import edit_json

SHORT = {"input_length": 512, "output_length": 4, "warm_up": 0, "iterations": 1}


@pytest.mark.parametrize(
    ("model", "weights", "ranks"),
    [("smollm2", "f32", 1), ("smollm2", "bf16", 3), ("gpt2", "bf16", 2), ("gpt2", "q4", 1)],
)
def test_peak_memory_stays_within_the_plan(request, model, weights, ranks):
    common = {"model": request.getfixturevalue(model), "weights": weights, "ranks": ranks}
    plan = report("plan", max_context=516, **common)
    [result] = report("bench", **SHORT, **common)["results"]
    for planned, peak in zip(plan["ranks"], result["peak_rss_mb"], strict=True):
        bound = 1.1 * planned["weights_mb"] + planned["kv_cache_mb"] + 200e6 / 2**20
        assert planned["weights_mb"] < peak < bound


def assert_told_what_would_fit(result, words):
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert "not enough memory" in message
    assert "would fit" in message
    assert words in message


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_model_too_large_for_any_host_is_refused(tiny_model, tmp_path, ranks):
    config = Path(shutil.copy(tiny_model("gpt2") / "config.json", tmp_path))
    edit_json(config, n_inner=2**20, n_embd=2**17, n_head=2**10, n_layer=100, n_positions=1024)
    result = run("bench", *flags(model=tmp_path, random_weights=True, ranks=ranks, **SHORT))
    assert_told_what_would_fit(result, "MiB")


def generate_after(command, **values):
    script = f'{command} && exec "$@"'
    return run("-c", script, "sh", SHARDLM, "generate", *flags(**values), program="sh")


def test_the_cache_shrinks_to_a_limit_on_address_space(smollm2, tmp_path):
    model = shutil.copytree(smollm2, tmp_path / "model")
    # A cache for all of this context would take 22 GiB.
    edit_json(model / "config.json", max_position_embeddings=2**20)
    result = generate_after("ulimit -v 2000000", model=model, prompt="Hello", chat=True, threads=2)
    assert result.returncode == 0, result.stderr
    assert "memory limits the context" in result.stderr


@contextlib.contextmanager
def memory_cgroup(limit_mib):
    """A child of this process's own cgroup."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {controllers: path for _, controllers, path in (line.split(":", 2) for line in lines)}
    if "memory" in own:
        parent, limit = "/sys/fs/cgroup/memory" + own["memory"], "memory.limit_in_bytes"
    else:
        parent, limit = "/sys/fs/cgroup" + own.get("", ""), "memory.max"
    folder = Path(parent) / f"shardlm-test-{os.getpid()}"
    try:
        try:
            folder.mkdir()
            (folder / limit).write_text(str(limit_mib * 2**20))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


@pytest.mark.parametrize(
    ("limit_mib", "options", "words"),
    [
        (450, {"weights": "f32"}, "--weights bf16"),
        (225, {"ranks": 2}, "--weights q4"),
        (130, {"ranks": 2}, "million parameters"),
        (100, {"ranks": 7}, "7 ranks"),
    ],
)
def test_a_cgroups_limit_is_met_with_advice(smollm2, limit_mib, options, words):
    with memory_cgroup(limit_mib) as cgroup:
        enter = f"echo $$ > {cgroup}/cgroup.procs"
        result = generate_after(enter, model=smollm2, prompt="Hello", **options)
    assert_told_what_would_fit(result, words)
    assert f"limit of {limit_mib} MiB" in result.stderr
