"""With --same-bits on, no way of cutting the work changes a bit of a run."""

import json
import random
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from program import flags, run, write_json_lines
from training_reference import ADAMW, SGD, train_with_shardlm, unequal_rows

# One row is longer than a segment of the head's.
ROWS = [*unequal_rows(11, longest=70), *unequal_rows(1, longest=500, seed=5)]
RECIPE = replace(ADAMW, steps=4, schedule="constant", batch_size=7, warmup_steps=0)
STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
TIMES = {"tokens_per_s", "peak_rss_mb", "seconds", "communication_share", "total_steps"}
RUNS = {
    "gpt2": ("gpt2", {"same_bits": "on", "precision": "bf16"}),
    "gemma3": ("gemma3", {"same_bits": "on"}),
    "gemma4_moe": ("gemma4_moe", {"same_bits": "on", "precision": "bf16"}),
    "gemma4_small": ("gemma4_small", {"same_bits": "on"}),
    "streams": ("qwen4-sparse", {"same_bits": "on", "precision": "bf16"}),
    "gpt_oss": ("gpt_oss", {"same_bits": "on", "precision": "bf16"}),
    "mixture": ("qwen3_5_moe", {"same_bits": "on", "router_aux_loss_coef": 0.1}),
    "mixture-lora": ("qwen3_5_moe-wide-shared", {"lora_rank": 3, "precision": "bf16"}),
    "ngrams": ("qwen4-ngrams", {"same_bits": "on", "precision": "bf16"}),
    "qlora": ("qwen2", {"lora_rank": 4, "weights": "q4", "precision": "bf16", "pack": True}),
}


def random_cut(generator, ranks):
    return {
        "split": [generator.randint(1, 4) for _ in range(ranks)],
        "strategy": generator.choice(STRATEGIES),
        "threads": generator.randint(1, 3),
        "micro_batch_size": generator.choice([None, 1, 2]),
        "recompute": generator.random() < 0.5,
        "overlap": generator.choice(["on", "off"]),
    }


def bits_of(output):
    """The metrics, and every byte of the export."""
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    metrics = [{key: line[key] for key in line.keys() - TIMES} for line in lines]
    [weights] = output.glob("*.safetensors")
    return metrics, weights.read_bytes()


@pytest.mark.parametrize("name", RUNS)
def test_ranks_strategies_and_a_resume_change_no_bit(tiny_model, tmp_path, name):
    variant, values = RUNS[name]
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)
    values = values | {"eval_data": data, "eval_every": 2}
    generator = random.Random(name)

    def train(output, recipe=RECIPE, **cut):
        train_with_shardlm(tiny_model(variant), data, tmp_path / output, recipe, **values | cut)
        return bits_of(tmp_path / output)

    alone = train("alone")
    assert len({step["loss"] for step in alone[0]}) == RECIPE.steps
    for ranks in (2, 3, 5):
        cut = random_cut(generator, ranks)
        assert train(str(ranks), **cut) == alone, cut
    train("resumed", replace(RECIPE, steps=2), **random_cut(generator, 3))
    assert train("resumed", resume=True, **random_cut(generator, 2)) == alone


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe"])
def test_the_grid_changes_a_run_only_by_rounding(tiny_model, tmp_path, family):
    data, recipe = write_json_lines(tmp_path / "rows.jsonl", ROWS), replace(SGD, steps=4)
    on, off = [
        train_with_shardlm(tiny_model(family), data, tmp_path / way, recipe, same_bits=way)
        for way in ("on", "off")
    ]
    for key in ("loss", "grad_norm"):
        expected = pytest.approx([step[key] for step in off.metrics], rel=1e-5)
        assert [step[key] for step in on.metrics] == expected
    for name, weight in load_file(tmp_path / "off" / "model.safetensors").items():
        ours = load_file(tmp_path / "on" / "model.safetensors")[name]
        assert (ours - weight).abs().max() < 1e-6, name


def test_a_gradient_that_is_not_finite_is_still_noticed(tiny_model, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)
    values = {"optimizer": "sgd", "lr": 1e6, "max_grad_norm": 0, "steps": 20, "same_bits": "on"}
    result = run(
        "train", *flags(model=tiny_model("gpt2"), data=data, output=tmp_path / "out", **values)
    )
    assert result.returncode != 0
    assert "is not finite" in result.stderr
