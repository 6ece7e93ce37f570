"""`train --min-ranks`: a run that loses ranks, and gets them back, ends as an unbroken one does."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jobs import ALL_HOSTS, assert_nothing_is_left, run_on, start_on, wait_until
from program import SHARDLM, run, write_json_lines
from small_runs import REFERENCES, read_json_lines
from test_train_logs import READ_EVENTS

PIPE_BYTES = 4096
USUAL = {"steps": 30, "batch_size": 6, "lr": 1e-3, "schedule": "constant", "same_bits": "on"}
ENDLESS = 10**9
ONE_HOST = "host0:2"
TWO_HOSTS = "host0,host1"


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    assert_nothing_is_left(cluster)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


class Training:
    """Its --json goes into a small pipe, so it gets only as far as the test has read."""

    def __init__(self, cluster, small_run):
        self.cluster, self.small_run, self.output = cluster, small_run, small_run.output
        self.log_file = self.output.with_name("log")
        self.printed = b""

    @contextlib.contextmanager
    def held(self, hosts=ALL_HOSTS, stdin="", **values):
        """Waits until a line does not fit, at about step 14."""
        self.pipe, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        earlier = self.recorded() if values.get("resume") else b""
        replaced = self.recorded()
        values = USUAL | {"min_ranks": 1, "json": True} | values
        command = [SHARDLM, *self.small_run.arguments(**values)]
        with (
            self.log_file.open("w") as log,
            start_on(
                self.cluster,
                *command,
                hosts=hosts,
                stdin=subprocess.PIPE,
                stdout=writer,
                stderr=log,
            ) as self.process,
        ):
            os.close(writer)
            self.process.stdin.write(stdin)
            self.process.stdin.close()
            try:
                wait_until(lambda: self.recorded() != replaced)
                wait_until(lambda: len(self.recorded()) > len(earlier) + PIPE_BYTES)
                yield
            finally:
                self.process.kill()
                os.close(self.pipe)
                print(self.log())

    def hold_further(self):
        """For as many lines again, if no job has been lost so far."""
        self.read()
        wait_until(lambda: len(self.recorded()) > len(self.printed) + PIPE_BYTES)

    def recorded(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.output / "metrics.jsonl").read_bytes()
        return b""

    def log(self):
        return self.log_file.read_text()

    def read(self):
        if select.select([self.pipe], [], [], 0)[0]:
            self.printed += os.read(self.pipe, PIPE_BYTES)

    def go_on_until(self, condition):
        wait_until(lambda: condition() or self.read())

    def finish(self):
        self.go_on_until(lambda: self.process.poll() is not None)
        self.read()
        return self.process.returncode

    def rank(self, number):
        return [pid for host in self.cluster.hosts for pid in host.ranks()][number]

    def kill(self, number):
        """Nothing is read before the job has gone, or it might print on while it is killed."""
        os.kill(self.rank(number), signal.SIGKILL)
        wait_until(lambda: "recovery: " in self.log() or self.process.poll() is not None)

    def checkpoints(self):
        return names_in(self.output / "checkpoints")

    def assert_is_unbroken(self, **values):
        """Each step is there once, and the losses and the export are those of a single rank."""
        unbroken = self.output.with_name("unbroken")
        result = self.small_run.train(**USUAL | values, output=unbroken, json=True)
        expected = [(line["step"], line["loss"]) for line in read_json_lines(result.stdout)]
        for text in (self.printed, self.recorded()):
            assert [(line["step"], line["loss"]) for line in read_json_lines(text)] == expected
        (weights,) = unbroken.glob("*.safetensors")
        assert (self.output / weights.name).read_bytes() == weights.read_bytes()
        assert names_in(self.output) == names_in(unbroken)
        assert len(self.checkpoints()) == len(names_in(unbroken / "checkpoints"))
        assert self.log().count("Training loss: ") == 1


@pytest.fixture
def training(cluster, small_run):
    return Training(cluster, small_run)


def test_a_run_that_loses_and_regains_a_host_ends_with_the_same_weights(cluster, training):
    # Its batch follows the number of ranks, and it can be read only once.
    deepspeed = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
    values = {"deepspeed": "/dev/stdin", "stdin": json.dumps(deepspeed)}
    with training.held(
        **values, batch_size=None, steps=ENDLESS, save_every=4, min_ranks=2, host_timeout=3
    ):
        cluster.cut(cluster.hosts[1])
        training.go_on_until(lambda: "zero3 on 2 ranks" in training.log())
        cluster.mend(cluster.hosts[1])
        training.go_on_until(lambda: training.log().count("zero3 on 3 ranks") == 2)
        training.process.terminate()
        assert training.finish() == 0
    assert "host1 is back" in training.log()
    steps = training.small_run.metric("step")[-1]
    assert training.log().count(f"Stopped after step {steps}, ") == 1
    training.assert_is_unbroken(**values, steps=steps)

    events = training.output / "tensorboard"
    result = run("-c", READ_EVENTS, events, program=sys.executable, env={"PYTHONPATH": REFERENCES})
    assert [step for step, _ in json.loads(result.stdout)["train/loss"]] == [*range(1, steps + 1)]


def test_a_run_outlives_rank_0_with_its_best_step_and_its_patience(training, tmp_path):
    held_out = write_json_lines(tmp_path / "held-out.jsonl", [{"input_ids": [5, 9, 2, 40, 33]}])
    values = {"eval_data": held_out, "eval_every": 2, "keep_best": True, "patience": 10}
    values |= {"lr": 3e-2, "steps": 200, "save_every": 5}
    with training.held(TWO_HOSTS, **values, min_ranks=2):
        training.kill(0)
        assert training.finish() == 0
    assert "Resuming after step" in training.log()
    assert "brought no improvement" in training.log()
    training.assert_is_unbroken(**values)


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_run_resumes_its_own_checkpoint_and_never_the_one_that_it_overwrites(
    training, tmp_path, has_saved
):
    training.small_run.train(**USUAL | {"steps": 5, "lr": 0.1})
    checkpoints = training.output / "checkpoints"
    with training.held(ONE_HOST, overwrite=True, steps=40, save_every=20):
        if has_saved:
            replaced = shutil.copytree(checkpoints, tmp_path / "replaced")
            training.hold_further()
            # As they are if the fault comes just after the commit.
            shutil.copytree(replaced, checkpoints, dirs_exist_ok=True)
        training.kill(1)
        assert training.finish() == 0
    assert ("Resuming after step 20" if has_saved else "starts at step 1") in training.log()
    training.assert_is_unbroken(steps=40)


def test_a_rank_that_is_asked_to_stop_costs_no_step(training):
    training.small_run.train(output=(base := training.output.with_name("base")), steps=1)
    values = {"model": base, "from_scratch": False, "lora_rank": 2, "steps": 40}
    with training.held(ONE_HOST, **values, save_every=0, strategy="fsdp"):
        os.kill(training.rank(1), signal.SIGTERM)
        step = training.small_run.metric("step")[-1]
        assert training.finish() == 0
    assert f"Resuming after step {step}\n" in training.log()
    assert "Stopped" not in training.log()
    training.assert_is_unbroken(**values)


def test_the_checkpoint_from_before_new_settings_is_still_spared(training):
    training.small_run.train(**USUAL | {"steps": 5})
    with training.held(ONE_HOST, resume=True, lr=1e-2, steps=ENDLESS, save_every=4):
        training.kill(1)
        wait_until(lambda: "recovery: 1 of 2 ranks is ready" in training.log())
        training.read()
        wait_until(lambda: len(training.small_run.metric("step")) > 25)
        assert "save-1-step-5" in training.checkpoints()


def test_too_few_ranks_end_the_run_with_its_checkpoint_whole(training):
    with training.held(TWO_HOSTS, save_every=4, min_ranks=2):
        training.kill(1)
        assert training.finish() == 1
    assert training.log().endswith("That leaves 1 rank, and --min-ranks is 2\n")
    assert "Resuming after step" in training.small_run.train(**USUAL, resume=True).stderr


def test_a_diverged_run_is_not_tried_again(cluster, small_run):
    arguments = small_run.arguments(optimizer="sgd", lr=1e6, max_grad_norm=0, steps=99, min_ranks=1)
    result = run_on(cluster, SHARDLM, *arguments, hosts=ONE_HOST)
    assert result.returncode == 1
    assert "is not finite" in result.stderr.splitlines()[-1]
    assert "recovery: " not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_or_a_closed_pipe_ends_the_run_as_it_does_without_the_flag(training, number):
    with training.held(ONE_HOST, steps=ENDLESS):
        if number == signal.SIGINT:
            training.process.send_signal(number)
        else:
            with Path(os.devnull).open() as nothing:
                os.dup2(nothing.fileno(), training.pipe)
        assert training.finish() == 128 + number
    assert "recovery: " not in training.log()
    assert training.log().count("Saved the model so far") == 1
