"""--profile: its tables, its trace, and that it changes no result."""

import itertools
import json
import re
from collections import Counter, defaultdict

import pytest

from program import flags, run
from small_runs import CONFIG, write_model

LAYERS = CONFIG["num_hidden_layers"]


def read_tables(stderr):
    """{phase: {operation: (calls, each rank's milliseconds)}}"""
    tables = {}
    for block in f"\n{stderr}".split("\n\n")[1:]:
        header, *lines = (re.split(r"\s{2,}", line.strip()) for line in block.splitlines())
        ranks = len(header) - 3
        tables[header[0]] = {
            name: (
                int(cells[0]) if len(cells) == ranks + 2 else 0,
                list(map(float, cells[-ranks:])),
            )
            for name, *cells in lines
            if not name.startswith("note:")
        }
    return tables


def read_slices(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def bench(tmp_path, **values):
    model = tmp_path / "model"
    usual = {"model": model if model.exists() else write_model(model), "random_weights": True}
    lengths = {"input_length": 8, "output_length": 5, "warm_up": 0, "iterations": 1}
    return run("bench", *flags(**usual | lengths | {"threads": 1} | values))


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_table_counts_every_call_and_the_trace_agrees(ranks, tmp_path):
    trace = tmp_path / "trace.json"
    result = bench(tmp_path, ranks=ranks, profile=trace, json=True)
    assert json.loads(result.stdout)["results"]
    tables = read_tables(result.stderr)
    assert list(tables) == ["start", "prompt", "generation"]
    for phase, steps in {"prompt": 1, "generation": 4}.items():
        calls = Counter({name: count for name, (count, _) in tables[phase].items()})
        for name in ("attention: linear", "attention: attend", "MLP: linear and add"):
            assert calls[name] == steps * LAYERS
        assert calls["head: linear"] == steps
        assert calls["MLP: all-gather"] == (2 * steps * LAYERS if ranks > 1 else 0)

    by_rank = defaultdict(list)
    for event in read_slices(trace):
        by_rank[event["pid"]].append(event)
    assert len(by_rank) == ranks
    for rank, events in enumerate(by_rank.values()):
        assert events[0]["ts"] >= 0
        for before, after in itertools.pairwise(events):
            assert before["ts"] + before["dur"] <= after["ts"] + 1e-3
        for phase, table in tables.items():
            traced_ms = sum(event["dur"] for event in events if event["cat"] == phase) / 1000
            total_ms, between_ms = table["total"][1][rank], table["between operations"][1][rank]
            assert traced_ms == pytest.approx(total_ms - between_ms, abs=0.011)


def test_profiling_changes_no_bit_of_generation(tiny_model):
    values = {"model": tiny_model("llama"), "prompt_ids": [1, 2, 3], "max_tokens": 6, "seed": 1}
    plain = run("generate", *flags(**values, json=True))
    profiled = run("generate", *flags(profile=True, **values, json=True, ranks=2))
    assert json.loads(profiled.stdout) == json.loads(plain.stdout)
    assert "attention: all-gather" in read_tables(profiled.stderr)["prompt"]


def test_profiling_changes_no_bit_of_training_that_overlaps(small_run, tmp_path):
    values = {"ranks": 2, "strategy": "fsdp", "overlap": "on", "steps": 2}
    small_run.train(**values)
    expected = (small_run.output / "model.safetensors").read_bytes()
    small_run.output = tmp_path / "profiled"
    result = small_run.train(**values, profile=tmp_path / "trace.json")
    assert (small_run.output / "model.safetensors").read_bytes() == expected
    assert {"matmul", "overlapped: reduce-scatter"} <= set(read_tables(result.stderr)["training"])
    assert len({event["tid"] for event in read_slices(tmp_path / "trace.json")}) == 4


def test_a_long_runs_trace_is_cut_but_its_table_is_whole(tmp_path):
    trace = tmp_path / "trace.json"
    result = bench(tmp_path, output_length=51, iterations=400, profile=trace)
    assert read_tables(result.stderr)["generation"]["head: linear"][0] == 400 * 50
    assert "first 250000 operations" in result.stderr
    assert len(read_slices(trace)) == 250_000
    assert trace.stat().st_size < 30e6


def test_a_trace_replaces_a_trace_and_nothing_else(tmp_path):
    for _ in range(2):
        assert bench(tmp_path, profile=tmp_path / "trace.json").returncode == 0
    notes = tmp_path / "notes.json"
    notes.write_text("{}")
    for path, words in {
        notes: "is not a trace",
        tmp_path: "is a folder",
        tmp_path / "absent" / "trace.json": "cannot write",
    }.items():
        result = bench(tmp_path, profile=path)
        assert (result.returncode, result.stdout) == (2, "")
        assert words in result.stderr
    assert notes.read_text() == "{}"


def test_a_full_disk_is_reported_after_the_tables(tmp_path):
    result = bench(tmp_path, iterations=20, profile="/dev/full")
    assert result.returncode == 1
    assert "between operations" in result.stderr
    assert "cannot write /dev/full: No space left on device" in result.stderr
