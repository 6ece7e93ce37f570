"""generate --output: a job that is stopped, in whatever way, loses nothing and mixes nothing."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file

import tiny_models
from jobs import assert_one_error, finish, start, wait_until
from program import SHARDLM, flags, run, write_json_lines

# A child starts with its parent's peak, so a small process stands between.
PRINT_PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Job:
    """It samples, with no seed."""

    def __init__(self, model, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.values = {"model": model, "input": self.input, "output": self.output}
        self.values |= {"temperature": 1, "max_tokens": 2, "threads": 1}

    def write(self, count, **settings):
        rows = ({"id": n, "prompt_ids": [n % 7]} | settings for n in range(count))
        write_json_lines(self.input, rows)

    def command(self, **values):
        return [SHARDLM, "generate", *flags(**self.values | values)]

    def run(self, **values):
        return run(*self.command(**values)[1:])

    def finish(self, **values):
        """Returns the output's bytes."""
        result = self.run(**values)
        assert result.returncode == 0, result.stderr
        return values.get("output", self.output).read_bytes()

    def unbroken(self):
        return self.finish(output=self.output.with_name("unbroken.jsonl"), overwrite=True)

    def start(self, least_bytes, **values):
        """Returns the process once the output has grown so far."""
        process = start(*self.command(**values))
        wait_until(lambda: self.output.exists() and self.output.stat().st_size >= least_bytes)
        return process

    def assert_refused(self, words, **values):
        before = self.output.read_bytes()
        assert_one_error(self.run(**values), 2, words)
        assert self.output.read_bytes() == before


@pytest.fixture
def job(tiny_model, tmp_path):
    return Job(tiny_model("llama"), tmp_path)


def test_100000_lines_killed_twice_end_as_if_unbroken_in_the_memory_of_10000(job):
    def peak_kib(**values):
        result = run("-c", PRINT_PEAK, *job.command(**values), program=sys.executable)
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    job.values["max_tokens"] = 1
    job.write(10_000)
    allowed = peak_kib(output=job.output.with_name("small.jsonl")) + 1024
    job.write(100_000)
    unbroken = job.output.with_name("unbroken.jsonl")
    assert peak_kib(output=unbroken) < allowed

    for fifths in 1, 3:
        process = job.start(unbroken.stat().st_size * fifths // 5, resume=True)
        process.kill()
        assert finish(process).returncode == -signal.SIGKILL
    assert peak_kib(resume=True) < allowed
    assert job.output.read_bytes() == unbroken.read_bytes()
    with job.output.open() as results:
        assert [json.loads(result)["id"] for result in results] == list(range(100_000))


def test_a_file_that_is_cut_anywhere_resumes_to_the_same_bytes_on_any_ranks(job):
    # The first reply outlasts the hundreds that wait behind it.
    rows = [{"prompt_ids": [1], "max_tokens": 100}, {"prompt": 1}, *[{"prompt_ids": [1]}] * 300]
    write_json_lines(job.input, rows)
    whole = job.finish(resume=True)
    results = [json.loads(line) for line in whole.splitlines()]
    assert [result["line"] for result in results] == list(range(1, 303))
    assert len({tuple(result["token_ids"]) for result in results[2:]}) > 100

    line_end = whole.index(b"\n", len(whole) // 2)
    for kept, cut in [
        (whole[:4], {}),
        (whole[:line_end], {"ranks": 3}),
        (whole[: line_end + 1], {"ranks": 2, "stages": 2}),
        (whole[: line_end + 30] + bytes(5000), {"draft": "off"}),
        (whole, {"ranks": 2}),
    ]:
        job.output.write_bytes(kept)
        result = job.run(resume=True, **cut)
        assert (result.returncode, job.output.read_bytes()) == (0, whole), result.stderr
        assert '302 of 302 lines, and 1 with an "error"' in result.stderr
        assert ("tokens/s" in result.stderr) == (kept != whole)


def test_lines_may_be_added_and_the_files_moved(job, tmp_path):
    job.write(5)
    job.finish()
    job.write(9)
    moved = {"model": shutil.copytree(job.values["model"], tmp_path / "moved")}
    moved["output"] = job.output.rename(tmp_path / "moved.jsonl")
    assert job.finish(resume=True, **moved) == job.unbroken()


def test_another_jobs_results_are_neither_mixed_nor_lost(job, tmp_path):
    job.write(5)
    whole = job.finish()
    job.assert_refused("--resume to go on with it, or --overwrite")
    for change in {"temperature": 0.5}, {"seed": 1}, {"weights": "q8"}, {"max_context": 99}:
        job.assert_refused("other settings", resume=True, **change)

    tuned = shutil.copytree(job.values["model"], tmp_path / "tuned")
    tiny_models.edit_tensors(
        tuned, lambda old: old | {"model.norm.weight": -old["model.norm.weight"]}
    )
    job.assert_refused("another model", resume=True, model=tuned)

    job.write(4)
    job.assert_refused("has more lines than", resume=True)
    job.write(5)
    job.input.write_text(job.input.read_text().replace("[3]", "[4]"))
    job.assert_refused("in.jsonl:4 is not the line", resume=True)
    job.assert_refused("not empty")
    job.assert_refused("missing.jsonl", overwrite=True, input=tmp_path / "missing.jsonl")
    job.write(5)
    for text in b"my notes", b'{"text": "mine"}\n', whole.replace(b'":"1-', b'":"2-'):
        job.output.write_bytes(text)
        job.assert_refused("out.jsonl:1 is no result", resume=True)
    assert job.finish(overwrite=True) == whole

    job.output.unlink()
    job.output.hardlink_to(job.input)
    for output in job.output, tmp_path / "new/../in.jsonl":
        job.assert_refused("is the input too", overwrite=True, output=output)
    job.assert_refused("not compressed", output=tmp_path / "out.jsonl.gz")


@pytest.mark.parametrize("change", ["input rewritten", "output replaced", "output emptied"])
def test_a_file_that_is_changed_under_the_job_stops_it_and_mixes_nothing(job, change):
    job.values["max_tokens"] = 1
    job.write(60_000)
    whole = job.unbroken()
    process = job.start(1)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    if change == "input rewritten":
        job.input.write_text(job.input.read_text().replace("[3]", "[4]"))
    elif change == "output replaced":
        shutil.copy(job.output, job.output.with_name("copy")).replace(job.output)
    else:
        job.output.write_bytes(b"")
    process.send_signal(signal.SIGCONT)
    assert_one_error(finish(process), 2, "changed")
    if change != "output emptied":
        assert whole.startswith(job.output.read_bytes())


def test_results_of_format_1_are_resumed(job, tmp_path):
    """Every later release must give this model, these flags and this line the same fingerprint."""
    config = '{"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,'
    config += '"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true}'
    (tmp_path / "config.json").write_text(config)
    parts = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"layers.0.{part}_proj": (8, 8) for part in parts} | {"embed_tokens": (8, 8)}
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes |= dict.fromkeys(norms, 8)
    tensors = {f"model.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    job.write(2)
    stored = b'{"line":1,"id":0,"text":"","fingerprint":"1-cf3cbbc5-897a58fd-514ecc14-0"}\n'
    job.output.write_bytes(stored)
    assert job.finish(model=tmp_path, resume=True).startswith(stored + b'{"line":2,')


@pytest.mark.parametrize(
    ("number", "cut"),
    [(signal.SIGTERM, {}), (signal.SIGINT, {"ranks": 2, "stages": 2})],
)
def test_a_signal_stops_the_job_with_a_word_on_how_to_go_on(job, number, cut):
    job.write(20_000, max_tokens=50)
    process = job.start(1, **cut)
    process.send_signal(number)
    stopped = finish(process)
    done = job.output.read_bytes().count(b"\n")
    assert stopped.returncode == 128 + number
    assert f"after {done} of 20000 lines. To go on, run it again with --resume" in stopped.stderr
    job.write(done + 3, max_tokens=50)
    assert job.finish(resume=True) == job.unbroken()


def test_a_second_job_is_kept_out(job):
    job.write(20_000, max_tokens=50)
    process = job.start(1)
    try:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        job.assert_refused("another job is writing", overwrite=True)
    finally:
        process.kill()
        finish(process)


def test_a_job_that_cannot_write_says_so_and_can_be_resumed(job):
    job.write(300)
    result = run("-c", 'ulimit -f 8; exec "$@"', "-", *job.command(), program="bash")
    assert_one_error(result, 1, "out.jsonl: cannot be written")
    assert "--resume" in result.stderr
    assert job.output.stat().st_size == 8192
    assert job.finish(resume=True) == job.unbroken()


def test_a_reply_is_not_cut_where_the_memory_happens_to_end(job, tiny_model):
    # A token's keys and values take a quarter of a MiB.
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 256}
    job.values["model"] = tiny_model("llama", hidden_size=64, max_position_embeddings=4096, **heads)

    def run_within(limit_mib, **values):
        script = f'ulimit -v {limit_mib * 1024}; exec "$@"'
        return run("-c", script, "-", *job.command(**values), program="bash")

    job.write(1)
    fitting = int(re.search(r"Up to (\d+) tokens", run_within(1000, max_tokens=4000).stderr)[1])
    limits = [{}, {"max_tokens": 4000}, {"max_tokens": 2}]
    write_json_lines(job.input, [{"prompt_ids": [1] * 40} | limit for limit in limits])
    result = run_within(1000 - (fitting - 192) // 4, max_tokens=None)
    assert "memory limits the context" in result.stderr
    endless, too_long, short = (json.loads(line) for line in job.output.read_text().splitlines())
    assert "outgrew the memory" in endless["error"]
    assert too_long["error"] == endless["error"]
    assert short["finish_reason"] == "length"
