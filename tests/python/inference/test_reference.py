"""Compares the whole program's results with transformers'."""

import shutil

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from program import BIN, generate, run, write_json_lines
from tiny_models import edit_json, prompt_ids
from tiny_variants import FAMILIES, NEWER_FAMILIES, VARIANTS

TOLERANCE = 1e-3

TEXT = (
    "The ferry left the island at six, before the bakery had opened, and for the first hour there "
    "was nothing to see but fog. Most of the passengers slept. A woman near the window was mending "
    "a net, and her son, who could not have been more than seven, counted the buoys aloud as they "
    "went by. When he reached twenty-three he asked why the red ones were always on the same side. "
    "She told him that it was a rule, agreed on long ago, so that a stranger could find the way "
    "into any harbour in the world without asking. He thought about this for a while. Then he "
    "wanted to know who had told the strangers.\n\n"
    "By eight the sun had burned through, and the mainland appeared all at once: cranes, a church, "
    "and a row of white houses along the hill. The engine changed its note. People stood up, "
    "stretched, and began to look for their bags, although it would be another forty minutes "
    "before anyone could go ashore. The captain, who had made the crossing twice a day since 1987, "
    "poured the last of his coffee and wrote the time in the log."
)


def load(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    # The same values in nn.Linear's memory order. In GPT-2's own, PyTorch's bf16 matmul can take
    # eight times as long.
    for module in model.modules():
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
    return model


@torch.inference_mode()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def generate_greedily(folder, rows, tmp_path, tokens):
    prompts = write_json_lines(tmp_path / "prompts.jsonl", rows)
    results = generate(
        folder, input=prompts, weights="f32", temperature=0, max_tokens=tokens, ignore_eos=True
    )
    assert [len(result["token_ids"]) for result in results] == [tokens] * len(rows)
    return results


def assert_greedy_under(model, result):
    """Each token is the reference's best after the tokens before it, or all but ties with it."""
    prompt, tokens = result["prompt_ids"], result["token_ids"]
    expected = logits_of(model, prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    assert result["logprobs"] == pytest.approx(chosen.tolist(), abs=TOLERANCE)
    assert (expected.amax(-1) - chosen).max() < TOLERANCE


@pytest.mark.parametrize("name", VARIANTS)
def test_a_tiny_model_generates_what_transformers_does(name, tiny_model, tmp_path):
    # A KV page holds 64 positions: one reply crosses into the next page, and one starts it.
    prompts = [prompt_ids(length) for length in (1, 58, 64, 150, 490)]
    folder = tiny_model(name)
    results = generate_greedily(folder, [{"prompt_ids": ids} for ids in prompts], tmp_path, 12)
    assert [result["prompt_ids"] for result in results] == prompts
    model = load(folder)
    for result in results:
        assert_greedy_under(model, result)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_real_model_generates_what_transformers_does(name, request, tmp_path):
    folder = request.getfixturevalue(name)
    prompts = ["The capital of France is", "def fibonacci(n):\n", TEXT[:400]]
    results = generate_greedily(folder, [{"prompt": text} for text in prompts], tmp_path, 24)
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    for prompt, result in zip(prompts, results, strict=True):
        assert result["prompt_ids"] == tokenizer(prompt).input_ids
        assert_greedy_under(model, result)


def rope_without(name, key):
    rope = dict(VARIANTS[name].config["rope_parameters"])
    del rope[key]
    return name, {"rope_parameters": rope}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3-old-keys", {"query_pre_attn_scalar": 256}),
        ("gemma3-old-keys", {"rope_local_base_freq": 10000.0}),
        ("gemma3-old-keys", {"rope_scaling": None}),
        ("gemma3-old-keys", {"rope_theta": 1e6}),
        ("gemma3-old-keys", {"sliding_window": 71}),
        ("gemma3-old-keys", {"sliding_window_pattern": 3}),
        ("gemma3-options", {"rope_parameters": None}),
        ("gemma4_moe", {"final_logit_softcapping": None}),
        ("gemma4_moe", {"top_k_experts": 3}),
        ("gemma4-options", {"rope_parameters": None}),
        ("gemma4_small", {"rms_norm_eps": 1e-6}),
        ("qwen4", {"output_gate_type": "silu"}),
        ("qwen4-sparse", {"indexer_budget": 24}),
        ("qwen4-sparse", {"indexer_compress_ratio": 2}),
        ("qwen4-sparse-options", {"indexer_budget": 52}),
        ("gpt2-options", {"layer_norm_epsilon": 1e-5}),
        ("gpt2-options", {"scale_attn_by_inverse_layer_idx": False}),
        ("gpt2-unscaled", {"scale_attn_weights": True}),
        ("gpt_oss", {"sliding_window": 24}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "default"}}),
        ("llama-biases", {"attention_bias": False}),
        ("llama-biases", {"mlp_bias": False}),
        ("llama-biases", {"rms_norm_eps": 1e-6}),
        ("llama-linear", {"rope_scaling": None}),
        ("llama3-old-keys", {"rope_scaling": None}),
        ("mistral", {"sliding_window": 24}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2-window", {"max_window_layers": 0}),
        ("qwen2-window", {"sliding_window": 65}),
        ("qwen2-yarn", {"rope_scaling": None}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe-options", {"sliding_window": 41}),
        ("qwen3_5-options", {"rms_norm_eps": 1e-6}),
        rope_without("qwen3_5-options", "partial_rotary_factor"),
        rope_without("llama3", "rope_theta"),
        rope_without("qwen3-yarn", "beta_fast"),
        rope_without("qwen3-yarn", "beta_slow"),
        rope_without("qwen3-yarn", "mscale"),
        rope_without("qwen3-yarn", "truncate"),
        rope_without("qwen3-yarn-factor", "attention_factor"),
    ],
)
def test_a_misread_option_would_show_in_its_tiny_model(name, changes, tiny_model, tmp_path):
    changed = shutil.copytree(tiny_model(name), tmp_path / "model")
    edit_json(changed / "config.json", **changes)
    ids = prompt_ids(150)
    difference = logits_of(load(changed), ids) - logits_of(load(tiny_model(name)), ids)
    assert difference[-12:].abs().mean() > 2 * TOLERANCE


def our_logits(folder, weights, ids, tmp_path):
    output = tmp_path / f"{weights}.bin"
    result = run(folder, weights, ",".join(map(str, ids)), output, program=BIN / "infer_tool")
    assert result.returncode == 0, result.stderr
    return torch.from_numpy(numpy.fromfile(output, dtype=numpy.float32)).view(len(ids), -1)


def mean_divergence(exact, rounded):
    exact, rounded = exact.double().log_softmax(-1), rounded.double().log_softmax(-1)
    return (exact.exp() * (exact - rounded)).sum(-1).mean().item()


def assert_bf16_is_close(folder, ids, tmp_path):
    exact = logits_of(load(folder), ids)
    theirs = mean_divergence(exact, logits_of(load(folder, torch.bfloat16), ids))
    ours = mean_divergence(exact, our_logits(folder, "bf16", ids, tmp_path))
    print(f"mean KL divergence from f32: ours {ours:.3g}, transformers' {theirs:.3g}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("family", [*FAMILIES, *NEWER_FAMILIES])
def test_bf16_loses_no_more_than_in_transformers_on_a_tiny_model(family, tiny_model, tmp_path):
    assert_bf16_is_close(tiny_model(family), list(TEXT.encode()[:400]), tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_bf16_loses_no_more_than_in_transformers_on_a_real_model(name, request, tmp_path):
    folder = request.getfixturevalue(name)
    assert_bf16_is_close(folder, AutoTokenizer.from_pretrained(folder)(TEXT).input_ids, tmp_path)


@pytest.mark.parametrize("name", [*FAMILIES, *NEWER_FAMILIES, "gpt2-options", "qwen4-sparse"])
def test_every_logit_of_a_prompt_matches(name, tiny_model, tmp_path):
    # Ten times as strict, which tells the exact GELU from its tanh form.
    folder, ids = tiny_model(name), prompt_ids(200)
    expected = logits_of(load(folder), ids)
    actual = our_logits(folder, "f32", ids, tmp_path)
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE / 10)
