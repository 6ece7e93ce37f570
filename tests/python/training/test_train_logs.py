"""What a run records: its rates against transformers', and its events in TensorBoard's reader."""

import json
import sys

import pytest

from program import run
from small_runs import REFERENCES

# In a process of its own, to keep the references off this one's path.
READ_EVENTS = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[each.step, each.value] for each in events.Scalars(tag)] for tag in tags}))
"""
FIELDS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/learning_rate": "lr",
    "train/epoch": "epoch",
    "eval/loss": "eval_loss",
    "system/tokens_per_s": "tokens_per_s",
}


@pytest.mark.parametrize("warmup", [0, 3, 12])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_rates_are_those_of_transformers(small_run, schedule, warmup):
    import torch
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-3)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = get_scheduler(name, optimizer, warmup, 10)
    expected = []
    for _ in range(10):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    small_run.train(steps=10, lr=3e-3, schedule=schedule, warmup_steps=warmup)
    assert small_run.metric("lr") == pytest.approx(expected, rel=1e-14, abs=0)


def test_after_a_crash_both_records_have_each_step_once(small_run):
    """The checkpoint is at step 130, the records go on to 135, and both are torn there."""
    usual = {"schedule": "constant", "eval_data": small_run.data, "eval_every": 10}
    checkpoints = small_run.output / "checkpoints"
    small_run.train(steps=130, **usual)
    kept = {path: path.read_bytes() for path in checkpoints.rglob("*") if path.is_file()}
    small_run.train(steps=135, resume=True, **usual)
    checkpoints.rename(small_run.output / "set-aside")
    for path, content in kept.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    for path in [
        small_run.output / "metrics.jsonl",
        max((small_run.output / "tensorboard").iterdir()),
    ]:
        path.write_bytes(path.read_bytes()[:-20])

    small_run.train(steps=140, resume=True, **usual)
    assert small_run.metric("step") == list(range(1, 141))
    reader = run(
        "-c",
        READ_EVENTS,
        small_run.output / "tensorboard",
        program=sys.executable,
        env={"PYTHONPATH": str(REFERENCES)},
    )
    assert reader.returncode == 0, reader.stderr
    scalars = json.loads(reader.stdout)
    for tag, field in FIELDS.items():
        logged = enumerate(small_run.metric(field), start=1)
        assert scalars[tag] == [[step, pytest.approx(x)] for step, x in logged if x is not None]


@pytest.mark.parametrize(
    ("edit", "steps"),
    [
        (lambda text: text + b'{"step": 3, "lo', [1, 2, 3]),
        (lambda text: text + bytes(100), [1, 2, 3]),
        (lambda text: text.replace(b"\n", b"\r\n").rstrip(), [1, 2, 3]),
        (lambda text: b"", [3]),
    ],
)
def test_a_damaged_or_edited_metrics_file_goes_on(small_run, edit, steps):
    small_run.train(steps=2, schedule="constant")
    path = small_run.output / "metrics.jsonl"
    path.write_bytes(edit(path.read_bytes()))
    small_run.train(steps=3, schedule="constant", resume=True)
    assert small_run.metric("step") == steps
