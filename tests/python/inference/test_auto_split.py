"""--split auto. Which shares the ranks' speeds give is for the unit tests and bench/uneven.py."""

import json
import re

import pytest

from across_hosts import run_on
from program import flags, generate, run, without_counts
from small_runs import write_model
from test_memory import memory_cgroup

REPLY = {"prompt_ids": [5, 6, 7], "max_tokens": 3, "temperature": 0}


def last_split(log):
    return re.findall(r"^note: .*, --split (\S+)$", log, re.MULTILINE)[-1]


@pytest.mark.parametrize("stages", [1, 2])
def test_the_bits_stay_and_the_split_can_be_passed_back(tiny_model, stages):
    model = tiny_model("llama")
    cut = {"ranks": 3, "split": "auto", "stages": stages}
    result = run("generate", *flags(model=model, json=True, **cut, **REPLY))
    assert result.returncode == 0, result.stderr
    split = last_split(result.stderr)
    assert len(split.split(",")) == 3
    assert [without_counts(json.loads(result.stdout))] == generate(model, **REPLY)
    assert [without_counts(json.loads(result.stdout))] == generate(
        model, split=split, stages=stages, **REPLY
    )


def test_training_keeps_its_losses(small_run):
    small_run.train(steps=2)
    alone = small_run.metric("loss")
    result = small_run.train(steps=2, ranks=2, split="auto", strategy="fsdp", overwrite=True)
    assert len(last_split(result.stderr).split(",")) == 2
    assert small_run.metric("loss") == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("stages", [1, 2])
def test_work_moves_off_a_host_with_little_memory(cluster, smollm2, stages):
    common = {"weights": "f32", "threads": 1} | REPLY
    arguments = ["generate", *flags(model=smollm2, json=True, stages=stages, **common)]
    with memory_cgroup(150) as cgroup:
        scripts = {1: f"echo $$ > {cgroup}/cgroup.procs"}
        even = run_on(cluster, 2, *arguments, scripts=scripts)
        auto = run_on(cluster, 2, *arguments, "--split", "auto", scripts=scripts)
    assert even.returncode == 2
    assert "not enough memory" in even.stderr
    assert auto.returncode == 0, auto.stderr
    assert float(last_split(auto.stderr).split(",")[1]) < 0.5
    assert [without_counts(json.loads(auto.stdout))] == generate(smollm2, **common)


def test_training_moves_off_a_host_with_little_memory(cluster, small_run, tmp_path):
    model = write_model(
        tmp_path / "wide", hidden_size=512, intermediate_size=1024, num_hidden_layers=16
    )
    arguments = small_run.arguments(model=model, steps=1, strategy="fsdp", overwrite=True)
    with memory_cgroup(250) as cgroup:
        scripts = {1: f"echo $$ > {cgroup}/cgroup.procs"}
        even = run_on(cluster, 2, *arguments, scripts=scripts)
        auto = run_on(cluster, 2, *arguments, "--split", "auto", scripts=scripts)
    assert "not enough memory" in even.stderr
    assert auto.returncode == 0, auto.stderr
    assert float(last_split(auto.stderr).split(",")[1]) < 0.5


def test_a_model_that_no_split_fits_is_refused(cluster, smollm2):
    arguments = ["generate", *flags(model=smollm2, weights="f32", split="auto", **REPLY)]
    with memory_cgroup(240) as cgroup:
        scripts = dict.fromkeys([0, 1], f"echo $$ > {cgroup}/cgroup.procs")
        result = run_on(cluster, 2, *arguments, scripts=scripts)
    assert (result.returncode, result.stdout) == (2, "")
    assert "not enough memory" in result.stderr
