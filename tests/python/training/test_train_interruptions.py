"""A run that was told nothing about saving loses no work: to signals, errors, or its own flags."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from jobs import MPIEXEC, PATIENCE_S, wait_until
from program import SHARDLM, find_or_skip, generate, run
from small_runs import CONFIG, contents_of
from test_launch import processes_with

STEPS = 60
OWN_MOUNTS = ["--map-root-user", "--mount", "sh", "-c"]
LAUNCHES = {"one": ([], None), "ranks": ([], 2), "mpiexec": ([MPIEXEC, "-n", "2"], None)}


class Job:
    """Fine-tunes a small model that has weights."""

    def __init__(self, small_run):
        self.small_run = small_run
        self.model = small_run.output.with_name("base")
        self.output = small_run.output
        small_run.train(output=self.model, steps=1)
        self.values = {"model": self.model, "from_scratch": False, "steps": STEPS, "lr": 1e-3}
        self.values |= {"batch_size": 2, "schedule": "constant"}

    def train(self, **values):
        return self.small_run.train(**self.values | values)

    def arguments(self, **values):
        return self.small_run.arguments(**self.values | values)

    @contextlib.contextmanager
    def held(self, launcher=(), after=20, **values):
        """A run past step `after`. Until its output is read, it gets no further than a page."""
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        with (
            os.fdopen(reader, "rb", buffering=0) as lines,
            subprocess.Popen(
                [*launcher, SHARDLM, *self.arguments(json=True, **values)],
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process,
        ):
            os.close(writer)
            process.stdout = lines
            try:
                while json.loads(lines.readline())["step"] < after:
                    pass
                yield process
            finally:
                process.kill()

    def saved_steps(self):
        return [int(path.name.split("-")[-1]) for path in self.output.glob("checkpoints/save-*")]

    def weights(self, output=None):
        [path] = (output or self.output).glob("*.safetensors")
        return path.read_bytes()

    def assert_weights_of_an_unbroken_run(self, steps, **values):
        unbroken = self.output.with_name("unbroken")
        self.train(output=unbroken, overwrite=True, steps=steps, **values)
        assert self.weights() == self.weights(unbroken)

    def assert_resumes(self, **values):
        """From its one checkpoint, and to the bits of an unbroken run."""
        [saved] = self.saved_steps()
        assert saved >= 20
        log = self.train(resume=True, steps=saved + 3, **values).stderr
        assert f"Resuming after step {saved}\n" in log
        assert self.small_run.metric("step") == list(range(1, saved + 4))
        self.assert_weights_of_an_unbroken_run(saved + 3, **values)


@pytest.fixture
def job(small_run):
    return Job(small_run)


def finish(process):
    log = process.communicate(timeout=PATIENCE_S)[1].decode()
    return process.returncode, log


@pytest.mark.parametrize(
    ("number", "launch", "to_every_process"),
    [
        (signal.SIGINT, "one", False),
        (signal.SIGINT, "ranks", False),
        (signal.SIGINT, "mpiexec", False),
        (signal.SIGINT, "mpiexec", True),
        (signal.SIGHUP, "one", False),
        (signal.SIGHUP, "ranks", True),
    ],
)
def test_ctrl_c_or_a_hangup_saves_and_stops(job, monkeypatch, number, launch, to_every_process):
    mark = uuid.uuid4().hex
    monkeypatch.setenv("TEST_MARK", mark)
    launcher, ranks = LAUNCHES[launch]
    with job.held(launcher, ranks=ranks, steps=10**9) as process:
        for pid in processes_with(mark) if to_every_process else [process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        exit_code, log = finish(process)
    assert exit_code == 128 + number, log
    assert job.saved_steps() == job.small_run.metric("step")[-1:]
    job.assert_resumes(ranks=1 if launch == "one" else 2)


def test_closing_the_terminal_saves_and_stops(job):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    command = ["setsid", "--ctty", SHARDLM, *job.arguments(steps=10**9, json=True)]
    with subprocess.Popen(command, **streams) as process:
        os.close(terminal)
        try:
            with os.fdopen(screen, "rb") as lines:
                while not lines.readline().startswith(b'{"step": 20,'):
                    pass
            assert process.wait(PATIENCE_S) == 128 + signal.SIGHUP
        finally:
            process.kill()
    job.assert_resumes()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_ends_a_run_that_cannot_finish_its_step(job, ranks):
    # The pipe is full, so the first step's line waits.
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)))
    metrics = job.output / "metrics.jsonl"
    command = [SHARDLM, *job.arguments(ranks=ranks, json=True)]
    with subprocess.Popen(command, stdout=writer) as process, os.fdopen(reader):
        os.close(writer)
        wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 130


@pytest.mark.parametrize("ranks", [1, 2])
def test_under_nohup_a_hangup_changes_nothing(job, ranks):
    with job.held(["nohup"], ranks=ranks) as process:
        os.killpg(process.pid, signal.SIGHUP)
        exit_code, log = finish(process)
    assert exit_code == 0, log
    assert job.saved_steps() == [STEPS]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_closed_pipe_saves_and_stops(job, ranks):
    with job.held(ranks=ranks) as process:
        process.stdout.close()
        assert process.wait(PATIENCE_S) == 128 + signal.SIGPIPE
    job.assert_resumes(ranks=ranks)


@pytest.mark.parametrize(("ranks", "lora_rank"), [(1, None), (2, 4)])
def test_a_killed_run_has_a_checkpoint_and_a_model_by_the_clock(job, ranks, lora_rank):
    with job.held(ranks=ranks, lora_rank=lora_rank, steps=10**9) as process:
        while not list(job.output.glob("*.safetensors")):
            assert process.stdout.readline()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
        finish(process)
    job.assert_resumes(ranks=ranks, lora_rank=lora_rank)


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_stopped_run_can_be_tried_with_the_weights_of_its_last_step(job, lora_rank):
    for after in (20, 60):
        with job.held(after=after, lora_rank=lora_rank, steps=10**9, resume=True) as process:
            process.terminate()
            assert finish(process)[0] == 0
        job.assert_weights_of_an_unbroken_run(job.small_run.metric("step")[-1], lora_rank=lora_rank)
    model, adapter = (job.model, job.output) if lora_rank else (job.output, None)
    assert generate(model, adapter=adapter, prompt_ids=[1], max_tokens=1, ignore_eos=True)


@pytest.mark.parametrize(("flag", "launch"), [("data", "one"), ("data", "ranks"), ("eval", "one")])
def test_a_file_of_rows_that_changes_is_an_error_after_a_save(job, tmp_path, flag, launch):
    launcher, ranks = LAUNCHES[launch]
    rows = job.small_run.data.read_text()
    held_out = shutil.copy(job.small_run.data, tmp_path / "eval.jsonl")
    changed = job.small_run.data if flag == "data" else held_out
    with job.held(launcher, ranks=ranks, eval_data=held_out) as process:
        # write_text would empty the file first, and a run that read it then would say so.
        with changed.open("r+") as file:
            file.write('{"input_ids": [3, 1, 4]}\n' + rows)
        exit_code, log = finish(process)
    assert exit_code == 2
    assert f"{changed}: has changed" in log
    assert job.saved_steps() == job.small_run.metric("step")[-1:]
    changed.write_text(rows)
    job.assert_resumes(ranks=ranks)


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_the_export_has_the_files_that_the_base_had_at_the_start(job, lora_rank):
    (job.model / "vocab.json").write_text("{}")
    with job.held(lora_rank=lora_rank) as process:
        (job.model / "config.json").write_text(json.dumps(CONFIG | {"rms_norm_eps": 100}))
        (job.model / "vocab.json").write_text("changed")
        job.model.rename(job.model.with_name("moved"))
        exit_code, log = finish(process)
    assert exit_code == 0, log
    assert (job.output / "vocab.json").read_text() == "{}"
    if lora_rank:
        config = json.loads((job.output / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(job.model)
    else:
        assert "rms_norm_eps" not in json.loads((job.output / "config.json").read_text())


def test_what_would_fail_the_export_is_refused_before_the_first_step(job):
    (job.output / "model.safetensors").mkdir(parents=True)
    assert "is a folder" in job.small_run.refusal(**job.values, overwrite=True, json=True)
    shutil.rmtree(job.output)
    (job.model / "merges.txt").symlink_to("nowhere")
    assert "merges.txt: is a broken link" in job.small_run.refusal(**job.values, json=True)


def test_overwriting_with_a_run_that_fails_at_once_changes_nothing(job):
    from safetensors.numpy import load_file, save_file

    job.train(steps=2)
    before = contents_of(job.output)
    weights = load_file(job.model / "model.safetensors")
    weights["model.norm.weight"][:] = 3e38
    save_file(weights, job.model / "model.safetensors")
    result = run(*job.arguments(overwrite=True))
    assert result.returncode == 1
    assert "step 1: the" in result.stderr
    assert contents_of(job.output) == before


@pytest.mark.parametrize("resumed", ["earlier", "later"])
def test_either_run_resumes_after_an_overwrite_that_was_killed(job, resumed):
    job.train(steps=5)
    earlier = job.weights()
    with job.held(overwrite=True, lr=1e-2, save_every=0):
        pass
    assert job.weights() == earlier
    values = {"steps": 7} if resumed == "earlier" else {"steps": STEPS, "lr": 1e-2}
    log = job.train(resume=True, **values).stderr
    assert ("Resuming after step 5" in log) == (resumed == "earlier")
    assert job.small_run.metric("step") == list(range(1, values["steps"] + 1))
    assert len(list((job.output / "checkpoints").iterdir())) == 1
    job.assert_weights_of_an_unbroken_run(**values)


def on_small_disk(disk, size, script):
    """The start of a command that runs `script` with a tmpfs of that size on `disk`."""
    disk.mkdir(exist_ok=True)
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={int(size)}", "tmpfs", str(disk)])
    if run(*OWN_MOUNTS, mount, program=find_or_skip("unshare")).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    return ["unshare", *OWN_MOUNTS, f"{mount}; {script}", "sh"]


def test_a_disk_without_room_is_refused_and_the_room_that_it_names_is_enough(job, tmp_path):
    wide = tmp_path / "wide"
    wide.mkdir()
    (wide / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 3000}))

    def attempt(mebibytes, **values):
        program, *start = on_small_disk(job.output, mebibytes * 2**20, '"$@"')
        values |= {"model": wide, "from_scratch": True, "steps": 3, "json": True}
        return run(*start, SHARDLM, *job.arguments(**values), program=program)

    refused = attempt(1)
    assert (refused.returncode, refused.stdout) == (2, "")
    needed = float(
        re.search(r"needs (\S+) MiB of disk room, and there is 1.0 MiB", refused.stderr)[1]
    )
    assert attempt(needed + 0.1, save_every=1, ranks=2).returncode == 0
    assert "--save-every 0 would fit" in attempt(0.7 * needed).stderr
    assert attempt(0.7 * needed, save_every=0).returncode == 0


def test_a_disk_that_fills_up_leaves_the_last_checkpoint_whole(job, tmp_path):
    disk = tmp_path / "disk"
    copy = shlex.join(["cp", "-r", str(disk / "out"), str(job.output)])
    launcher = on_small_disk(disk, 2**21, f'"$@"; code=$?; {copy}; exit $code')
    values = {"split": [1, 3], "strategy": "zero1"}
    with job.held(launcher, after=21, output=disk / "out", save_every=20, **values) as process:
        inside = Path(f"/proc/{process.pid}/root{disk}")
        # Room for the logs, and for rank 0's file alone.
        (inside / "filler").write_bytes(bytes(shutil.disk_usage(inside).free - 120_000))
        exit_code, log = finish(process)
    assert exit_code == 1
    assert "the disk is full" in log
    assert [path.name for path in (job.output / "checkpoints").iterdir()] == ["save-1-step-20"]
    job.assert_resumes(**values)
