"""The memory that training takes, what `plan` says of it, and what happens with too little."""

import json

import pytest

import tiny_configs
import tiny_models
import tiny_variants
from program import flags, report, run, write_json_lines

LENGTH = 96
CONFIG = tiny_configs.llama(
    vocab_size=4096, hidden_size=384, intermediate_size=1024, num_hidden_layers=12
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.save(tiny_variants.Variant(CONFIG), tmp_path_factory.mktemp("model"))


def train(tmp_path, **values):
    rows = [{"input_ids": tiny_models.prompt_ids(LENGTH, seed)} for seed in range(6)]
    data = write_json_lines(tmp_path / "rows.jsonl", rows)
    values |= {"data": data, "output": tmp_path / "out", "steps": 2}
    return run("train", *flags(json=True, **values))


def planned_mb(key="total_mb", **values):
    return [rank[key] for rank in report("plan", **values)["ranks"]]


@pytest.mark.parametrize(
    "values",
    [
        {"strategy": "ddp", "ranks": 1, "precision": "f32"},
        {"strategy": "ddp", "ranks": 2},
        {"strategy": "zero1", "ranks": 3, "optimizer": "sgd"},
        {"strategy": "zero2", "ranks": 2, "micro_batch_size": 1},
        {"strategy": "zero3", "ranks": 2, "keep_gathered": True},
        {"strategy": "fsdp", "split": [2, 1]},
        {"strategy": "fsdp", "ranks": 3, "recompute": True},
        {"strategy": "fsdp", "ranks": 2, "lora_rank": 8},
        {"strategy": "fsdp", "ranks": 2, "lora_rank": 8, "weights": "q4"},
        {"strategy": "zero1", "ranks": 2, "same_bits": "on"},
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_the_plan_predicts_each_ranks_peak(model, tmp_path, values):
    values = {"model": model, "precision": "bf16", "batch_size": 6, "max_length": LENGTH} | values
    result = train(tmp_path, threads=1, **values)
    assert result.returncode == 0, result.stderr
    peaks = json.loads(result.stdout.splitlines()[-1])["peak_rss_mb"]
    assert planned_mb(**values) == pytest.approx(peaks, rel=0.15)


def test_the_plan_counts_what_output_norms_keep(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"head_dim": 96}))
    values = {"strategy": "ddp", "precision": "f32", "batch_size": 6, "max_length": LENGTH}

    def activations_mb(family):
        tiny_models.edit_json(tmp_path / "config.json", model_type=family)
        return planned_mb("activations_mb", model=tmp_path, **values)[0]

    branches_mb = 2 * 12 * 6 * LENGTH * 384 * 4 / 2**20
    more_mb = activations_mb("gemma3_text") - activations_mb("qwen3")
    assert more_mb == pytest.approx(branches_mb, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_state_falls_with_the_ranks_as_the_manual_says(model, ranks):
    def state_bytes(strategy):
        plan = report("plan", model=model, precision="bf16", strategy=strategy, ranks=ranks)
        kinds = ("weights_mb", "gradients_mb", "optimizer_mb")
        return sum(plan["ranks"][0][kind] for kind in kinds) * 2**20

    total = report("plan", model=model)["parameters"]
    outer = 2 * 4096 * 384 + 384
    block = (total - outer) / 12
    blocks = total - outer
    expected = {
        "ddp": 18 * total,
        "zero1": 6 * total + 12 * total / ranks,
        "zero2": 2 * total + 12 * total / ranks + 4 * (outer + block + blocks / ranks),
        "fsdp": 12 * total / ranks + 6 * outer + 8 * block + 4 * blocks / ranks,
    }
    assert {name: state_bytes(name) for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plan_counts_the_gradients_that_overlap_keeps_in_flight(model, ranks):
    values = {"model": model, "strategy": "zero2", "ranks": ranks}
    on, off = (planned_mb("gradients_mb", overlap=each, **values)[0] for each in ("on", "off"))
    assert (on > off) == (ranks > 1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_too_large_for_memory_is_refused_with_advice(tmp_path, ranks):
    sizes = {"hidden_size": 2**14, "intermediate_size": 2**18, "num_attention_heads": 128}
    model = tmp_path / "huge"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG | sizes | {"num_hidden_layers": 200}))
    result = train(tmp_path, model=model, ranks=ranks, from_scratch=True)
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert "not enough memory to train" in message
    assert ("--strategy fsdp" in message) == (ranks > 1)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"recompute": True}, "add --strategy"),
        ({"strategy": "ddp", "weights": "f32"}, "--weights needs --lora-rank"),
        ({"strategy": "ddp", "max_length": 513}, "context"),
    ],
)
def test_plan_refuses_flags_that_would_have_no_effect(model, values, words):
    result = run("plan", *flags(model=model, **values))
    assert result.returncode == 2
    assert words in result.stderr
