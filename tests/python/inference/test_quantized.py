"""q8, q6 and q4 against GGUF's types: simulated in PyTorch, and made by llama-quantize."""

import copy
import functools

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

import llama_cpp
from gguf_folders import export
from program import ROOT, flags, generate, report, run
from test_reference import TEXT, load, logits_of, mean_divergence, our_logits

BYTES_PER_WEIGHT = {"q8": 34 / 32, "q6": 210 / 256, "q4": 18 / 32}
# With the scales and factors, in a row of whole blocks.
OUR_BITS = {"q8": 8.125, "q6": 6.125, "q4": 4.375}


def q8_0(values):
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).nan_to_num().round() * step.half()).flatten(-2)


def q4_0(values):
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num().round().clamp(max=7) * step.half()).flatten(-2)


def as_gguf(model, weights):
    """Activations are rounded too. The head stays Q8_0, which is finer than Q4_0 files' Q6_K."""
    model = copy.deepcopy(model).requires_grad_(False)
    for module in model.modules():
        if not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        rows = module.weight.T if isinstance(module, Conv1D) else module.weight
        rows.copy_(q8_0(rows) if weights == "q8" or module is model.lm_head else q4_0(rows))
        module.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return model


@functools.lru_cache(1)
def exact(folder):
    text = TEXT + "\n\n" + " ".join((ROOT / "LICENSE").read_text().split())
    ids, model = AutoTokenizer.from_pretrained(folder)(text[:3000]).input_ids[:512], load(folder)
    return model, ids, logits_of(model, ids)


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_format_diverges_from_f32_no_more_than_ggufs(name, weights, request, tmp_path):
    folder = request.getfixturevalue(name)
    model, ids, expected = exact(folder)
    theirs = mean_divergence(expected, logits_of(as_gguf(model, weights), ids))
    ours = mean_divergence(expected, our_logits(folder, weights, ids, tmp_path))
    print(f"mean KL divergence from f32: ours {ours:.3g}, GGUF's {theirs:.3g}")
    assert ours <= theirs


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_format_takes_no_more_bytes_than_ggufs(name, weights, request):
    folder = request.getfixturevalue(name)
    model, limit, least = load(folder), 0, 0
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 or "wpe" in key:
            limit += 4 * parameter.numel()
        else:
            kind = "q6" if weights == "q4" and parameter is model.lm_head.weight else weights
            limit += BYTES_PER_WEIGHT[kind] * parameter.numel()
            least += OUR_BITS[kind] / 8 * parameter.numel()
    [rank] = report("plan", model=folder, weights=weights)["ranks"]
    assert least / 2**20 < rank["weights_mb"] <= round(limit / 2**20, 3)


@pytest.mark.parametrize(("weights", "kind"), [("q4", "Q4_K_M"), ("q6", "Q6_K")])
def test_a_calibrated_format_is_smaller_and_closer_than_its_rival(weights, kind, gpt2, tmp_path):
    _, ids, expected = exact(gpt2)
    whole = export(tmp_path / "whole.gguf", model=gpt2, type="f32")
    file = llama_cpp.quantize(whole, tmp_path / "rounded.gguf", kind)
    theirs = mean_divergence(expected, our_logits(file, "own", ids, tmp_path))
    assert mean_divergence(expected, our_logits(gpt2, weights, ids, tmp_path)) <= 0.85 * theirs
    [rank] = report("plan", model=gpt2, weights=weights)["ranks"]
    assert rank["weights_mb"] * 2**20 <= sum(each.n_bytes for each in gguf.GGUFReader(file).tensors)


def test_calibrated_q4_loses_far_less_than_q4_0(smollm2, tmp_path):
    """With guessed column scales, it loses over half as much."""
    model, ids, expected = exact(smollm2)
    theirs = mean_divergence(expected, logits_of(as_gguf(model, "q4"), ids))
    assert mean_divergence(expected, our_logits(smollm2, "q4", ids, tmp_path)) <= 0.4 * theirs


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_calibrated_weights_depend_on_the_model_alone(name, tiny_model, tmp_path):
    model = tiny_model(name)
    options = {"weights": "q4", "kv": "bf16", "prompt_ids": [5, 6, 7], "max_tokens": 6}
    expected = generate(model, **options)
    cache = tmp_path / "cache"
    # This one was packed for another type of cache, and then loses one rank's file.
    generate(model, **options | {"kv": "f32"}, ranks=3, weight_cache=cache)
    sorted(cache.iterdir())[1].unlink()
    for changes in (
        {"ranks": 3, "weight_cache": cache},
        {"ranks": 3, "stages": 2},
        {"draft": "off"},
    ):
        assert generate(model, **options | changes) == expected, changes


def test_an_adapter_does_not_change_how_its_base_is_rounded(tiny_model, tmp_path):
    """The keys and queries of a prompt's only token have no effect on what follows it."""
    model = tiny_model("llama")
    config = LoraConfig(r=2, target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    get_peft_model(load(model), config).save_pretrained(tmp_path)
    options = {"weights": "q4", "prompt_ids": [5], "max_tokens": 2}
    [plain], [tuned] = generate(model, **options), generate(model, adapter=tmp_path, **options)
    assert tuned["logprobs"][0] == plain["logprobs"][0]
    assert tuned["logprobs"][1] != plain["logprobs"][1]


def test_a_merged_model_cannot_be_saved_quantized(tiny_model, tmp_path):
    values = {"model": tiny_model("llama"), "adapter": tmp_path, "output": tmp_path / "out"}
    result = run("merge", *flags(weights="q4", **values))
    assert result.returncode == 2
    assert "f32 or bf16" in result.stderr
