"""The check before the first step: on any threads, and not again on resuming."""

import json
import os
import random

import pytest

from data_support import dry_run, model_folder, refusal
from program import flags, run, write_json_lines

WORDS = ["the", "answer", "ranks", "add", "é", "12", "\n"]


def text_of(generator, words):
    return " ".join(generator.choices(WORDS, k=words))


class Job:
    """Its data is large enough for the check to be announced, and for its summary to be kept."""

    def __init__(self, folder):
        generator = random.Random(1)
        self.model = model_folder(folder / "model", "llama3")
        self.rows = [{"text": text_of(generator, generator.randint(30, 70))} for _ in range(2100)]
        self.data = write_json_lines(folder / "rows.jsonl", self.rows)
        self.book = folder / "book.txt"
        self.book.write_text(text_of(generator, 160000))
        self.output = folder / "out"

    def train(self, **values):
        usual = {"model": self.model, "data": self.data, "output": self.output, "max_length": 64}
        usual |= {"from_scratch": True, "schedule": "constant", "batch_size": 2, "threads": 1}
        return run("train", *flags(**usual | values))

    def checks(self, **values):
        result = self.train(**values)
        assert result.returncode == 0, result.stderr
        return "checking" in result.stderr

    def losses(self):
        lines = (self.output / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_threads_change_neither_the_rows_nor_which_is_the_first_bad_one(job):
    for data in (job.data, job.book):
        one, three = (dry_run(job.model, data, threads=count, max_length=64) for count in (1, 3))
        assert one == three
    for line in (700, 520, 1500):
        job.rows[line - 1] = {"text": 5}
    assert "rows.jsonl:520: " in refusal(job.model, write_json_lines(job.data, job.rows), threads=3)


@pytest.mark.parametrize("kind", ["data", "book"])
def test_a_resumed_run_does_not_check_again(job, kind):
    data = getattr(job, kind)
    assert job.checks(data=data, steps=4, ranks=2, threads=2)
    losses = job.losses()
    summary = job.output / "checkpoints/data.summary"
    kept = summary.read_bytes()
    summary.unlink()
    assert job.checks(data=data, steps=2, ranks=2, overwrite=True)
    assert summary.read_bytes() == kept
    moved = data.rename(data.with_stem("moved"))
    assert not job.checks(data=moved, steps=4, ranks=2, resume=True)
    assert job.losses() == losses


def test_eval_data_has_a_summary_of_its_own(job):
    assert job.checks(eval_data=job.book, steps=1)
    assert not job.checks(eval_data=job.book, steps=1, resume=True)


def test_a_damaged_summary_is_made_again(job):
    job.checks(steps=1)
    summary = job.output / "checkpoints/data.summary"
    whole = summary.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 15, 16, 999)]
    for damaged in (b"", whole[:-1], *flipped):
        summary.write_bytes(damaged)
        assert job.checks(steps=1, resume=True)
        assert summary.read_bytes() == whole


def change_a_word(job):
    """The file keeps its size and its time."""
    before = job.data.stat()
    text = job.data.read_text()
    middle = len(text) // 2
    job.data.write_text(text[:middle] + text[middle:].replace('": "the', '": "add', 1))
    os.utime(job.data, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_the_eos(job):
    config = job.model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "a"}))


@pytest.mark.parametrize(
    ("change", "values"),
    [(change_a_word, {}), (change_the_eos, {}), (None, {"max_length": 32})],
)
def test_other_tokens_are_still_noticed(job, change, values):
    job.checks(steps=1)
    assert (job.output / "checkpoints/data.summary").exists()
    if change:
        change(job)
    result = job.train(steps=2, resume=True, **values)
    assert result.returncode == 2
    assert "the checkpoint is of another run: --data was" in result.stderr
