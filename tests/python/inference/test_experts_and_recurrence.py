"""Mixtures of experts and recurrent layers: quantized, in stages, and at their published sizes."""

import json

import pytest

from program import generate, report, write_json_lines
from test_memory import SHORT
from test_quantized import as_gguf, q4_0, q8_0
from test_reference import load, logits_of, mean_divergence, our_logits
from tiny_configs import qwen3_5_moe
from tiny_models import prompt_ids, save
from tiny_variants import NEWER_FAMILIES, Variant


@pytest.fixture(scope="module")
def whole_blocks(tmp_path_factory):
    """Sizes that GGUF's blocks divide. Every expert is chosen, so no rounding changes a choice."""
    config = qwen3_5_moe(
        head_dim=32,
        linear_value_head_dim=32,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        num_experts_per_tok=5,
    )
    return save(Variant(config), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("weights", "rounded"), [("q8", q8_0), ("q4", q4_0)])
def test_a_format_loses_about_as_much_as_ggufs(whole_blocks, weights, rounded, tmp_path):
    model, ids = load(whole_blocks), prompt_ids(200)
    peer = as_gguf(model, weights)
    for name, parameter in peer.named_parameters():
        if ".experts." in name:
            parameter.copy_(rounded(parameter))
    expected = logits_of(model, ids)
    theirs = mean_divergence(expected, logits_of(peer, ids))
    ours = mean_divergence(expected, our_logits(whole_blocks, weights, ids, tmp_path))
    print(f"mean KL divergence from f32: ours {ours:.3g}, GGUF's {theirs:.3g}")
    # Random weights have no outliers, which are what our formats gain on.
    assert ours <= 2 * theirs


@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_stages_change_no_bit(name, tiny_model, tmp_path):
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 130, 7, 400)]
    settings = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "weights": "q4"}
    settings |= {"max_tokens": 10, "temperature": 1, "seed": 3, "ignore_eos": True}
    expected = generate(tiny_model(name), **settings)
    assert [len(result["logprobs"]) for result in expected] == [10] * len(rows)
    for cut in ({"ranks": 3, "stages": 3}, {"ranks": 5, "stages": 2}):
        assert generate(tiny_model(name), **settings, **cut) == expected, cut


def write_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_rank_holds_an_even_part_of_the_published_mixture(tmp_path):
    model = write_config(tmp_path, model_type="qwen3_moe", num_hidden_layers=48, head_dim=128)
    plan = report("plan", model=model, weights="q4", ranks=4, max_context=512)
    assert plan["parameters"] == pytest.approx(30.5e9, rel=0.002)
    for rank in plan["ranks"]:
        assert rank["weights_mb"] == pytest.approx(30.5e9 * 4.375 / 8 / 4 / 2**20, rel=0.02)


def test_layers_that_share_keys_stay_in_the_last_stage(tmp_path):
    types = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    sizes = {"num_hidden_layers": 35, "layer_types": types, "num_kv_shared_layers": 21}
    model = write_config(tmp_path, model_type="gemma4_text", **sizes)
    plan = report("plan", model=model, ranks=4, stages=4)
    assert [rank["layers"] for rank in plan["ranks"]] == [[0, 3], [3, 6], [6, 9], [9, 35]]


def test_peak_memory_stays_within_the_plan(tmp_path):
    """Qwen3.5-35B-A3B's two kinds of layer, with fewer experts and tokens."""
    sizes = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 32}
    model = write_config(tmp_path, model_type="qwen3_5_moe_text", vocab_size=8192, **sizes)
    common = {"model": model, "weights": "q4", "ranks": 2}
    plan = report("plan", max_context=516, **common)
    [result] = report("bench", random_weights=True, **SHORT, **common)["results"]
    for planned, peak in zip(plan["ranks"], result["peak_rss_mb"], strict=True):
        bound = 1.1 * planned["weights_mb"] + planned["kv_cache_mb"] + 200e6 / 2**20
        assert planned["weights_mb"] < peak < bound
