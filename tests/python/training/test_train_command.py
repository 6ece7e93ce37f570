"""`train` as its user meets it: flags, the output folder, progress, and being stopped."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import uuid

import pytest

from program import SHARDLM, run, write_json_lines
from small_runs import ROW_LENGTH, contents_of, read_json_lines, write_model
from terminal import on_terminal, visible_lines
from test_launch import MPIEXEC, PATIENCE_S, processes_with, wait_until

ENDLESS = {"steps": 10**9, "schedule": "constant", "lr": 1e-3}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"data": None}, "--data is missing"),
        ({"output": None}, "--output is missing"),
        ({"output": ""}, "--output: expected a path"),
        ({"steps": 2, "epochs": 1}, "only one of --steps and --epochs"),
        ({"resume": True, "overwrite": True}, "only one of --resume and --overwrite"),
        ({"momentum": 0.9}, "--momentum needs --optimizer sgd"),
        ({"optimizer": "sgd", "adam_beta2": 0.9}, "--adam-beta2 needs --optimizer adamw"),
        ({"lora_alpha": 4}, "--lora-alpha needs --lora-rank"),
        ({"lora_rank": 4}, "cannot go with --from-scratch"),
        ({"lora_targets": "q_proj,"}, "--lora-targets: expected names"),
        (
            {"from_scratch": False, "lora_rank": 2, "lora_targets": "qproj", "dry_run": True},
            "qproj",
        ),
        ({"eval_every": 2}, "--eval-every needs --eval-data"),
        ({"keep_gathered": True, "strategy": "zero2"}, "zero3 or fsdp"),
        ({"lr": "nan"}, "--lr: expected a number"),
        ({"data": "missing.jsonl"}, "missing.jsonl"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_folder(small_run, values, cause):
    assert cause in small_run.refusal(**values)
    assert not small_run.output.exists()


@pytest.mark.parametrize(("stored", "exported"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_the_precision_follows_the_checkpoint(small_run, tmp_path, stored, exported):
    small_run.train(model=write_model(tmp_path / "typed", dtype=stored))
    assert json.loads((small_run.output / "config.json").read_text())["dtype"] == exported


def test_dropout_gets_a_notice(small_run, tmp_path):
    assert (
        "dropout"
        not in small_run.train(model=write_model(tmp_path / "a", attention_dropout=0.0)).stderr
    )
    result = small_run.train(
        model=write_model(tmp_path / "b", attention_dropout=0.1), overwrite=True
    )
    assert "sets attention_dropout" in result.stderr


def test_a_dry_run_needs_no_output_and_writes_none(small_run):
    assert small_run.train(dry_run=True, output=None).stdout
    small_run.train(dry_run=True)
    assert not small_run.output.exists()


def test_json_prints_the_lines_of_the_metrics_file_and_nothing_else(small_run):
    result = small_run.train(json=True, ranks=2, eval_data=small_run.data, eval_every=2)
    assert result.stdout == (small_run.output / "metrics.jsonl").read_text()
    steps = read_json_lines(result.stdout)
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert ["eval_loss" in step for step in steps] == [False, True, True]
    for step in steps:
        assert step["tokens"] == 8 * ROW_LENGTH
        assert step["tokens_per_s"] == step["tokens"] / step["seconds"]
        assert len(step["peak_rss_mb"]) == 2


def test_the_last_line_is_a_command_that_loads_the_result(small_run, tmp_path):
    def suggested(result):
        words = shlex.split(result.stdout.partition("Try: shardlm ")[2])
        return [*words[: words.index("--prompt")], "--prompt-ids", "1", "--max-tokens", "1"]

    model, adapter = tmp_path / "it's $HOME", tmp_path / "an adapter"
    assert run(*suggested(small_run.train(output=model))).returncode == 0
    tuned = small_run.train(model=model, output=adapter, from_scratch=False, lora_rank=3)
    assert str(adapter) in suggested(tuned)
    assert run(*suggested(tuned)).returncode == 0
    assert json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"] == 6


def test_a_terminal_gets_one_line_that_is_redrawn_and_never_wraps(small_run):
    bar = r"step \d+/\d+ \[ +\] loss \d\.\d+  \d+ tokens/s  \w+ left"
    unwrapped = rf"\r\x1b\[K\x1b\[\?7l{bar}\x1b\[\?7h"
    with on_terminal(SHARDLM, *small_run.arguments(**ENDLESS)) as terminal:
        terminal.wait_until(lambda: len(re.findall(unwrapped, terminal.output)) > 1)
        terminal.process.terminate()
        assert terminal.finish() == 0
    (left,) = (line for line in visible_lines(terminal.output) if "tokens/s" in line)
    assert re.fullmatch(r"step 1/\d+  loss \d\.\d+ .* left", left)


def test_a_log_file_gets_plain_lines(small_run):
    log = small_run.train().stderr
    assert "\nstep 1/3  loss " in log
    assert re.search(r"\nstep 3/3  loss \d\.\d+", log)
    assert "\x1b" not in log


def test_an_earlier_run_is_replaced_only_when_asked_and_only_by_a_sound_one(small_run, tmp_path):
    small_run.train(steps=4)
    own = [small_run.output / name for name in ("notes.txt", "checkpoints/a", "tensorboard/b")]
    for path in own:
        path.write_text("mine")
    before = contents_of(small_run.output)
    assert "--resume" in small_run.refusal()
    (tmp_path / "bad.jsonl").write_text('{"input_ids": [1, 999]}\n')
    assert "bad.jsonl:1" in small_run.refusal(overwrite=True, data=tmp_path / "bad.jsonl")
    assert contents_of(small_run.output) == before

    small_run.train(overwrite=True, steps=2)
    assert small_run.metric("step") == [1, 2]
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert len(contents_of(small_run.output)) == len(before)


@pytest.mark.parametrize("flag", ["overwrite", "resume"])
def test_the_models_own_folder_is_no_output(small_run, tmp_path, flag):
    (tmp_path / "link").symlink_to(small_run.model)
    before = contents_of(small_run.model)
    assert "link" in small_run.refusal(output=tmp_path / "link", **{flag: True})
    assert contents_of(small_run.model) == before


def test_a_file_is_no_output(small_run):
    assert "cannot be made a folder" in small_run.refusal(output=small_run.data, overwrite=True)


def test_resume_starts_a_run_that_has_no_checkpoint_but_replaces_no_model(small_run):
    small_run.output.mkdir()
    (small_run.output / "slurm-1.out").touch()
    assert "no checkpoint yet" in small_run.train(resume=True).stderr
    shutil.rmtree(small_run.output / "checkpoints")
    assert "a model but no checkpoint" in small_run.refusal(resume=True)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "vocab.json", "chat_template.jinja", "tokenizer_config.json"]
)
def test_resume_without_a_checkpoint_replaces_no_file_of_the_users(small_run, name):
    small_run.output.mkdir()
    (small_run.output / name).write_text('{"step": 1, "loss": 2.5}')
    before = contents_of(small_run.output)
    assert name in small_run.refusal(resume=True)
    assert contents_of(small_run.output) == before


def test_a_run_killed_before_its_first_checkpoint_resumes(small_run):
    with started(small_run, save_every=0):
        pass
    with (small_run.output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    small_run.train(resume=True)
    assert small_run.metric("step") == [1, 2, 3]


@pytest.mark.parametrize("flag", ["overwrite", "resume"])
def test_a_run_replaces_none_of_its_own_inputs(small_run, tmp_path, flag):
    small_run.train()
    for key, name, text in [
        ("data", "metrics.jsonl", small_run.data.read_text()),
        ("eval_data", "vocab.json", small_run.data.read_text()),
        ("deepspeed", "config.json", "{}"),
        ("chat_template", "chat_template.jinja", "{{ messages }}"),
    ]:
        (small_run.output / name).write_text(text)
        (tmp_path / key).symlink_to(small_run.output / name)
        before = contents_of(small_run.output)
        for path in (small_run.output / name, tmp_path / key):
            message = small_run.refusal(**{flag: True, key: path})
            assert f"--{key.replace('_', '-')} {path} is a file that" in message
        assert contents_of(small_run.output) == before
    small_run.train(**{flag: True}, data=shutil.copy(small_run.data, small_run.output))


def test_rows_with_no_targets_are_counted_and_make_no_update(small_run):
    assert "no targets" not in small_run.train().stderr
    write_json_lines(small_run.data, [{"input_ids": [1]}, {"input_ids": [1, 2]}])
    log = small_run.train(overwrite=True, batch_size=1, no_shuffle=True).stderr
    assert "2 rows (0 cut, 1 with no targets)" in log
    assert [loss == 0 for loss in small_run.metric("loss")] == [False]


@contextlib.contextmanager
def started(small_run, launcher=(), **values):
    """A run that has done its first step, and would never end."""
    command = [*launcher, SHARDLM, *small_run.arguments(**ENDLESS, **values)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    metrics = small_run.output / "metrics.jsonl"
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
            yield process
        finally:
            process.kill()


def test_two_runs_cannot_share_a_folder_but_a_killed_one_lets_go(small_run):
    with started(small_run):
        assert "another run is writing there" in small_run.refusal(overwrite=True)
        merge = ["merge", "--model", small_run.model, "--adapter", small_run.model, "--overwrite"]
        assert "another run is writing there" in run(*merge, "--output", small_run.output).stderr
    small_run.train(overwrite=True)


@pytest.mark.parametrize(
    ("launcher", "ranks", "to_every_process"),
    [
        ([], 1, False),
        ([], 2, False),
        ([], 2, True),
        ([MPIEXEC, "-n", "2"], None, False),
        ([MPIEXEC, "-n", "2"], None, True),
    ],
)
def test_sigterm_saves_and_ends_well(small_run, monkeypatch, launcher, ranks, to_every_process):
    mark = uuid.uuid4().hex
    monkeypatch.setenv("TEST_MARK", mark)
    with started(small_run, launcher, ranks=ranks, strategy="fsdp") as process:
        for pid in processes_with(mark) if to_every_process else [process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        output, log = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0, log
    done = small_run.metric("step")[-1]
    assert f"Stopped after step {done}," in output
    assert (small_run.output / "model.safetensors").exists()

    resumed = small_run.train(**ENDLESS | {"steps": done + 1}, resume=True, json=True)
    assert [step["step"] for step in read_json_lines(resumed.stdout)] == [done + 1]
