"""Experts, recurrent layers and gated attention on a GPU, against transformers on the CPU. The GPU
bundle's `check` runs these."""

import shutil

import pytest
import torch

from program import write_json_lines
from test_adapter import save_adapter_of_every_matrix
from test_gpu import DEVICE, device_logits, generate_on_device, logprobs_under, needs_gpu
from test_reference import TEXT, TOLERANCE, assert_greedy_under, load, logits_of, mean_divergence
from test_train_reference import balanced_loss
from tiny_configs import qwen3_5_moe
from tiny_models import edit_json, edit_tensors, save
from tiny_variants import Variant
from training_reference import (
    SGD,
    assert_same_metrics,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
    weights_of,
)

pytestmark = needs_gpu

IDS = list(TEXT.encode()[:400])
ROWS = unequal_rows(longest=100)


@pytest.fixture(scope="module")
def all_chosen(tmp_path_factory):
    """With the published heads. Every expert is chosen, so no rounding changes a choice."""
    config = qwen3_5_moe(linear_key_head_dim=128, linear_value_head_dim=128, num_experts_per_tok=5)
    return save(Variant(config), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("qwen3_moe", 1), ("qwen3_5-options", 1), ("qwen3_5_moe-wide-shared", 1), ("qwen3_5_moe", 3)],
)
def test_f32_generates_what_transformers_does(name, ranks, tiny_model, tmp_path):
    folder = tiny_model(name)
    model = load(folder)
    for result in generate_on_device(folder, tmp_path, weights="f32", temperature=0, ranks=ranks):
        assert_greedy_under(model, result)


def test_every_logit_of_a_prompt_matches(all_chosen, tmp_path):
    exact = logits_of(load(all_chosen), IDS)
    actual = device_logits(all_chosen, "f32", IDS, tmp_path)
    torch.testing.assert_close(actual, exact, rtol=0, atol=TOLERANCE / 10)

    theirs = mean_divergence(exact, logits_of(load(all_chosen, torch.bfloat16), IDS))
    assert mean_divergence(exact, device_logits(all_chosen, "bf16", IDS, tmp_path)) <= 1.5 * theirs


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
def test_narrow_generation_errs_no_more_than_on_the_cpu(weights, all_chosen, tmp_path):
    model = load(all_chosen)

    def error(**flags):
        results = generate_on_device(all_chosen, tmp_path, weights=weights, temperature=0, **flags)
        ours = torch.tensor([result["logprobs"] for result in results]).flatten()
        return (ours - logprobs_under(model, results)).norm()

    assert error() <= 1.5 * error(device="cpu")


def test_a_sampled_run_repeats_bit_for_bit(tiny_model, tmp_path):
    folder = tiny_model("qwen3_5_moe")
    flags = {"weights": "q4", "temperature": 1, "top_k": 40, "seed": 7}
    first, second = (generate_on_device(folder, tmp_path, **flags) for _ in range(2))
    assert first == second


def test_an_adapter_on_experts_acts_as_its_sum_with_the_weights(tiny_model, tmp_path):
    folder, adapter = tiny_model("qwen3_5_moe"), tmp_path / "adapter"
    changes = save_adapter_of_every_matrix(folder, adapter)
    summed = shutil.copytree(folder, tmp_path / "summed")
    edit_tensors(summed, lambda old: {name: old[name] + changes.get(name, 0) for name in old})
    model = load(summed)
    for result in generate_on_device(folder, tmp_path, adapter=adapter, temperature=0):
        assert_greedy_under(model, result)


def train_on_device(folder, output, **values):
    data = write_json_lines(output.parent / "rows.jsonl", ROWS)
    return train_with_shardlm(folder, data, output, SGD, device=DEVICE, **values)


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_moe", 1), ("qwen3_5_moe-wide-shared", 3)])
def test_training_with_a_balancing_loss_matches_pytorch(name, ranks, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(name), tmp_path / "balanced")
    edit_json(folder / "config.json", output_router_logits=True, router_aux_loss_coef=0.3)
    theirs = train_with_pytorch(load_model(folder), ROWS, SGD, find_loss=balanced_loss)
    ours = train_on_device(folder, tmp_path / "out", ranks=ranks, strategy="fsdp")
    assert_same_metrics(ours, theirs)
    assert update_error(weights_of(load_model(folder)), ours.weights, theirs.weights) < 1e-3


def test_training_in_bf16_errs_no_more_than_autocast_and_repeats(all_chosen, tmp_path):
    start = weights_of(load_model(all_chosen))
    exact = train_with_pytorch(load_model(all_chosen), ROWS, SGD)
    autocast = train_with_pytorch(load_model(all_chosen), ROWS, SGD, autocast=True)
    as_saved = {key: weight.bfloat16().float() for key, weight in autocast.weights.items()}
    ours, again = (train_on_device(all_chosen, tmp_path / name, precision="bf16") for name in "ab")
    allowed = 1.5 * update_error(start, as_saved, exact.weights)
    assert update_error(start, ours.weights, exact.weights) < allowed
    torch.testing.assert_close(ours.weights, again.weights, rtol=0, atol=0)
