"""Qwen4's indexer: each cache and cut, its memory, and the configs that are refused."""

import json

import pytest
import torch

from program import flags, generate, report, run, write_json_lines
from test_reference import load, logits_of, mean_divergence, our_logits
from tiny_configs import sparse_qwen4
from tiny_models import prompt_ids, save
from tiny_variants import Variant


@pytest.mark.parametrize("kv", ["f32", "bf16", "q8"])
def test_stages_and_a_rank_without_heads_change_no_bit(kv, tiny_model, tmp_path):
    model = tiny_model("qwen4-sparse-options")
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 45, 149, 400)]
    settings = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "kv": kv}
    settings |= {"max_tokens": 10, "temperature": 1, "seed": 3}
    expected = generate(model, **settings)
    assert [len(result["logprobs"]) for result in expected] == [10] * len(rows)
    assert generate(model, **settings, split=[20, 1, 20, 20, 20], stages=2) == expected


def test_bf16_chooses_about_as_well_as_transformers_does(tmp_path):
    # Every expert is chosen, so only the indexer's choices can differ.
    folder = save(Variant(sparse_qwen4(num_experts_per_tok=5)), tmp_path / "model")
    ids = prompt_ids(400)
    exact = logits_of(load(folder), ids)
    theirs = mean_divergence(exact, logits_of(load(folder, torch.bfloat16), ids))
    assert mean_divergence(exact, our_logits(folder, "bf16", ids, tmp_path)) <= 1.5 * theirs


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(sparse_qwen4(**changes)))
    return folder


@pytest.mark.parametrize(("kv", "element_bytes"), [("f32", 4), ("bf16", 2), ("q8", 2)])
def test_the_plan_counts_the_indexers_keys_on_each_rank(kv, element_bytes, tmp_path):
    def cache_mb(width):
        model = with_config(tmp_path, indexer_head_dim=width, max_position_embeddings=2**16)
        plan = report("plan", model=model, kv=kv, ranks=2, max_context=2**16)
        return [rank["kv_cache_mb"] for rank in plan["ranks"]]

    more = 2**16 * (256 - 128) * element_bytes / 2**20
    assert cache_mb(256) == pytest.approx([each + more for each in cache_mb(128)], abs=0.01)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 5}, "must divide the 64 positions"),
        ({"indexer_budget": 22}, "indexer_compress_ratio, 4, does not divide"),
        ({"indexer_budget": 0}, "indexer_budget"),
        ({"indexer_head_dim": 16}, "rope turns 24 elements"),
    ],
)
def test_an_indexer_that_is_not_implemented_is_refused(changes, words, tmp_path):
    result = run("plan", *flags(model=with_config(tmp_path, **changes)))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_gpu_refuses_it_by_name(tmp_path):
    model = with_config(tmp_path, layer_types=["full_attention"] + ["linear_attention"] * 2)
    result = run("plan", *flags(model=model, device="cuda"))
    assert (result.returncode, "sparse attention" in result.stderr) == (2, True), result.stderr
