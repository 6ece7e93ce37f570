"""Compares training on a GPU with PyTorch's on the CPU. The GPU bundle's `check` runs these."""

import peft
import pytest
import torch

from program import write_json_lines
from test_gpu import DEVICE, MODELS
from training_reference import (
    ADAMW,
    SGD,
    Recipe,
    assert_same_metrics,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
    weights_of,
)

pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a GPU: see docs/gpu.md")

# Some are longer than a block of attention.
ROWS = unequal_rows(longest=200)


@pytest.fixture
def train_on_device(tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)

    def outcome(folder, recipe, output="out", **values):
        return train_with_shardlm(folder, data, tmp_path / output, recipe, device=DEVICE, **values)

    return outcome


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_in_f32_and_bf16(name, tiny_model, train_on_device):
    folder = tiny_model(name)
    start = weights_of(load_model(folder))
    exact = train_with_pytorch(load_model(folder), ROWS, SGD)
    ours = train_on_device(folder, SGD)
    assert_same_metrics(ours, exact)
    assert update_error(start, ours.weights, exact.weights) < 1e-3

    autocast = train_with_pytorch(load_model(folder), ROWS, SGD, autocast=True)
    as_saved = {key: weight.bfloat16().float() for key, weight in autocast.weights.items()}
    ours = train_on_device(folder, SGD, "bf16", precision="bf16")
    assert_same_metrics(ours, exact, loss=5e-3, grad_norm=3e-2)
    allowed = 1.5 * update_error(start, as_saved, exact.weights)
    assert update_error(start, ours.weights, exact.weights) < allowed


@pytest.mark.parametrize(
    ("strategy", "overlap"), [("ddp", "on"), ("zero1", "off"), ("zero2", "on"), ("fsdp", "on")]
)
def test_each_strategy_matches_on_three_ranks(strategy, overlap, tiny_model, train_on_device):
    folder = tiny_model("llama")
    ours = train_on_device(folder, ADAMW, ranks=3, strategy=strategy, overlap=overlap)
    assert_same_metrics(ours, train_with_pytorch(load_model(folder), ROWS, ADAMW))


def test_lora_matches_peft(tiny_model, train_on_device, tmp_path):
    folder = tiny_model("qwen2")
    start = train_on_device(folder, Recipe(lr=0, steps=1), "start", lora_rank=3).weights
    adapted = peft.PeftModel.from_pretrained(
        load_model(folder), tmp_path / "start", is_trainable=True
    )
    ours = train_on_device(folder, SGD, lora_rank=3)
    assert_same_metrics(ours, train_with_pytorch(adapted.eval(), ROWS, SGD))
    assert update_error(start, ours.weights, peft.get_peft_model_state_dict(adapted)) < 1e-3


@pytest.mark.parametrize(("precision", "ranks"), [("f32", 1), ("bf16", 1), ("bf16", 3)])
def test_training_repeats_bit_for_bit(precision, ranks, tiny_model, train_on_device):
    values = {"precision": precision, "ranks": ranks, "strategy": "fsdp"}
    first, second = (train_on_device(tiny_model("qwen3"), ADAMW, name, **values) for name in "ab")
    assert_same_metrics(first, second, loss=0, grad_norm=0)
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
