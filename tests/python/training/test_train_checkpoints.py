"""Stopping, killing and resuming a run, against the same run left alone."""

import contextlib
import fcntl
import json
import os
import random
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from program import SHARDLM, flags, run, write_json_lines
from small_runs import write_model
from tiny_models import prompt_ids

STEPS = 24
TIMINGS = {"tokens_per_s", "seconds", "communication_share", "peak_rss_mb"}


def write_rows(path, seed=0):
    return write_json_lines(path, [{"input_ids": prompt_ids(3 + n, seed)} for n in range(11)])


@pytest.fixture
def job(tiny_model, tmp_path):
    """Several shuffled epochs, each with a short last batch, under a schedule."""
    return {
        "model": tiny_model("mistral"),
        "data": write_rows(tmp_path / "rows.jsonl"),
        "output": tmp_path / "output",
        "steps": STEPS,
        "batch_size": 4,
        "lr": 1e-3,
        "warmup_steps": 3,
        "weight_decay": 0.1,
        "threads": 1,
    }


def attempt(job, **changes):
    return run("train", *flags(**job | changes))


def train(job, **changes):
    """Runs to the end, and returns the output's metrics and weights."""
    result = attempt(job, **changes)
    assert result.returncode == 0, result.stderr
    output = (job | changes)["output"]
    [weights] = output.glob("*.safetensors")
    return metrics_in(output), load_file(weights)


def unbroken(job, **changes):
    return train(job, output=job["output"].with_name("unbroken"), **changes)


def metrics_in(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line.keys() - TIMINGS} for line in lines]


def assert_same_bits(left, right):
    assert left[0] == right[0]
    torch.testing.assert_close(left[1], right[1], rtol=0, atol=0)


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@contextlib.contextmanager
def started(job, **changes):
    """Yields a run and the first step that it printed. The pipe holds it within a page of lines."""
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    command = [SHARDLM, "train", *flags(**job | changes, json=True)]
    with (
        os.fdopen(reader, "rb", buffering=0) as lines,
        subprocess.Popen(command, stdout=writer, start_new_session=True) as process,
    ):
        os.close(writer)
        try:
            yield process, json.loads(lines.readline())["step"], lines
        finally:
            process.kill()


def stop_early(job, **changes):
    with started(job, **changes) as (process, _, lines):
        process.terminate()
        # Reading lets the run race to its end, so the signal gets time to reach the ranks.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=2)
        lines.read()
        process.wait()
    steps_done = len(metrics_in(job["output"]))
    assert 0 < steps_done < job["steps"]
    [saved] = (job["output"] / "checkpoints").iterdir()
    assert saved.name.endswith(f"-step-{steps_done}")
    return saved


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"ranks": 2, "strategy": "fsdp", "precision": "bf16", "pack": True, "max_length": 16},
        {"ranks": 2, "strategy": "zero1", "optimizer": "sgd", "momentum": 0.9, "lora_rank": 3},
    ],
    ids=["plain", "bf16", "lora"],
)
def test_repeating_or_stopping_and_resuming_changes_no_bit(job, changes):
    job |= changes | {"eval_data": job["data"], "eval_every": 5}
    expected = unbroken(job)
    assert [line["step"] for line in expected[0]] == list(range(1, STEPS + 1))
    stop_early(job)
    assert_same_bits(train(job, resume=True), expected)
    assert_same_bits(train(job, overwrite=True), expected)


@pytest.mark.parametrize(
    ("variant", "first", "second", "lora_rank"),
    [("gpt2", "fsdp", "zero1", None), ("qwen3", "ddp", "zero3", None), ("gpt2", "zero3", "ddp", 3)],
)
def test_a_run_resumes_on_other_ranks_with_another_strategy(
    job, tiny_model, variant, first, second, lora_rank
):
    # With the usual epsilon, Adam blows up the rounding noise in gradients that should be zero.
    job |= {"model": tiny_model(variant), "lora_rank": lora_rank, "adam_epsilon": 1e-4}
    expected_metrics, expected_weights = unbroken(job)
    stop_early(job, ranks=2, strategy=first)
    metrics, weights = train(job, resume=True, ranks=3, strategy=second)
    assert metrics == [pytest.approx(line, rel=1e-4) for line in expected_metrics]
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("ranks", "kills"), [(1, 12), (2, 4)])
def test_kill_9_never_loses_the_last_checkpoint(job, ranks, kills):
    job |= {"ranks": ranks, "strategy": "fsdp", "steps": 20 * kills}
    delays = random.Random(ranks)
    last_printed = 1
    for _ in range(kills):
        # Saving takes most of each step's time.
        with started(job, resume=True, save_every=1) as (process, first_step, lines):
            # A step is printed only once the one before it is saved.
            assert first_step >= last_printed
            time.sleep(delays.uniform(0, 0.04))
            os.killpg(process.pid, signal.SIGKILL)
            # The pipe ends when rank 0 has gone too.
            last_printed = first_step + lines.read().count(b"\n")
    assert_same_bits(train(job, resume=True), unbroken(job))
    assert len(list((job["output"] / "checkpoints").iterdir())) == 1


def test_a_finished_run_is_exported_again_or_trained_further(job):
    job |= {"schedule": "constant"}
    finished = train(job, steps=5)
    (job["output"] / "model.safetensors").rename(job["output"] / "model.safetensors.partial")
    assert_same_bits(train(job, steps=5, resume=True), finished)
    assert_same_bits(([], train(job, resume=True)[1]), ([], unbroken(job)[1]))
    assert not list(job["output"].glob("*.partial"))


def test_a_file_size_limit_leaves_the_last_checkpoint_whole(job):
    checkpoints = stop_early(job).parent
    before = files_in(checkpoints)
    limited = ["-c", 'ulimit -f 200; exec "$@"', "sh", SHARDLM, "train"]
    result = run(*limited, *flags(**job, resume=True), program="sh")
    assert result.returncode == 1
    assert "rank-0.safetensors: cannot be written: it is past the limit" in result.stderr
    assert files_in(checkpoints) == before


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint_whole(job):
    job |= {"ranks": 2, "strategy": "zero2"}
    checkpoints = stop_early(job).parent
    before = files_in(checkpoints)
    result = attempt(job, resume=True, lr=1e6, weight_decay=1e6)
    assert result.returncode == 1
    assert "is not finite" in result.stderr
    assert files_in(checkpoints) == before
    assert_same_bits(train(job, resume=True), unbroken(job))


@pytest.mark.parametrize(
    ("variant", "steps", "ranks"), [("gemma3", 8, 1), ("gemma3", 5, 1), ("mistral", 8, 2)]
)
def test_settings_that_ruin_the_weights_replace_no_checkpoint(
    job, tiny_model, variant, steps, ranks
):
    job |= {"model": tiny_model(variant), "schedule": "constant", "ranks": ranks, "steps": 8}
    train(job, steps=4)
    before = files_in(job["output"] / "checkpoints"), load_file(job["output"] / "model.safetensors")
    result = attempt(job, steps=steps, save_every=1, resume=True, lr=1e6, weight_decay=1e6)
    assert result.returncode == 1
    assert "is not finite" in result.stderr
    assert files_in(job["output"] / "checkpoints") == before[0]
    assert_same_bits(([], load_file(job["output"] / "model.safetensors")), ([], before[1]))
    assert_same_bits(([], train(job, resume=True)[1]), ([], unbroken(job)[1]))


def test_a_run_that_diverges_leaves_no_checkpoint_that_fails_at_once(job):
    job |= {"lr": 1e6, "weight_decay": 1e6, "save_every": 1}
    assert attempt(job).returncode == 1
    [saved] = (job["output"] / "checkpoints").iterdir()
    assert saved.name.endswith(f"-step-{len(metrics_in(job['output'])) - 1}")
    train(job, resume=True, lr=0)


def test_a_checkpoint_of_format_1_resumes_to_the_same_bits(job):
    state_file = stop_early(job) / "state.json"
    state = json.loads(state_file.read_text())
    old = {key: state[key] for key in ("steps_done", "ranks", "identity")}
    state_file.write_text(json.dumps(old | {"format": 1}))
    assert_same_bits(train(job, resume=True), unbroken(job))


def test_an_eval_loss_that_is_not_finite_stops_the_run_before_it_saves(small_run, job, tmp_path):
    data = write_json_lines(tmp_path / "short.jsonl", [{"input_ids": [1, 2, 3]}])
    small_run.train(data=data)
    weights = load_file(small_run.output / "model.safetensors")
    weights["model.embed_tokens.weight"][63] = torch.nan
    model = write_model(tmp_path / "spoilt")
    save_file(weights, model / "model.safetensors")
    job |= {"model": model, "data": data}
    train(job, steps=1)
    before = files_in(job["output"] / "checkpoints")

    held_out = write_json_lines(tmp_path / "eval.jsonl", [{"input_ids": [63, 1]}])
    result = attempt(job, resume=True, steps=2, eval_data=held_out, ranks=2)
    assert result.returncode == 1
    assert "step 2: the eval loss is not finite" in result.stderr
    assert files_in(job["output"] / "checkpoints") == before

    # With no checkpoint to replace, the run's work is kept.
    job |= {"output": tmp_path / "fresh", "steps": 2}
    assert attempt(job, eval_data=held_out).returncode == 1
    assert "Resuming after step 2" in attempt(job, resume=True).stderr


def test_resuming_follows_what_the_config_means(small_run, tmp_path):
    def model(name, **changes):
        return write_model(tmp_path / name, model_type="mistral", **changes)

    small_run.train(model=model("first"))
    for key, value in {
        "hidden_act": "gelu",
        "rope_theta": 10100,
        "rope_scaling": {"rope_type": "linear", "factor": 2},
        "rms_norm_eps": 1e-5,
        "sliding_window": 4,
    }.items():
        assert "config.json" in small_run.refusal(resume=True, model=model(key, **{key: value}))
    assert "--max-length and --chat-template" in small_run.refusal(
        resume=True, model=tmp_path / "first", max_length=5
    )
    same = model("same", hidden_act="swish", rope_parameters={"rope_theta": 1e4}, use_cache=False)
    small_run.train(resume=True, model=same)


def test_resuming_another_run_is_refused_by_name(job, tiny_model, tmp_path):
    train(job, steps=2)
    before = files_in(job["output"])
    for name, value in {
        "data": write_rows(tmp_path / "other.jsonl", seed=1),
        "model": tiny_model("llama-f16"),
        "batch_size": 5,
        "seed": 1,
        "no_shuffle": True,
        "pack": True,
        "optimizer": "sgd",
        "lora_rank": 2,
        "steps": 1,
    }.items():
        result = attempt(job, resume=True, **{name: value})
        assert result.returncode == 2, name
        assert flags(**{name: value})[0] in result.stderr
    assert files_in(job["output"]) == before


def test_a_damaged_checkpoint_is_named_and_left_alone(job):
    train(job, steps=2, ranks=2)
    [shard] = job["output"].glob("checkpoints/*/rank-1.safetensors")
    whole = shard.read_bytes()
    for damage, words in [
        (lambda: shard.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:]), "damaged"),
        (lambda: os.truncate(shard, 5000), "truncated"),
        (shard.unlink, "missing"),
    ]:
        damage()
        before = files_in(job["output"])
        result = attempt(job, resume=True)
        assert result.returncode == 2
        assert f"{shard}: is {words}" in result.stderr
        assert files_in(job["output"]) == before
