"""Experts, recurrent layers and gated attention on a GPU, against transformers on the CPU. The GPU
bundle's `check` runs these."""

import pytest
import torch

from test_gpu import device_logits, generate_on_device, logprobs_under, needs_gpu
from test_reference import TEXT, TOLERANCE, assert_greedy_under, load, logits_of, mean_divergence
from tiny_models import Variant, qwen3_5_moe, save

pytestmark = needs_gpu

IDS = list(TEXT.encode()[:400])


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
