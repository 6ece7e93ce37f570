"""q8 and q4 against GGUF's Q8_0 and Q4_0, as simulated in PyTorch from those formats' rules."""

import copy
import functools

import pytest
import torch
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from program import ROOT, flags, report, run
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


def test_a_merged_model_cannot_be_saved_quantized(tiny_model, tmp_path):
    values = {"model": tiny_model("llama"), "adapter": tmp_path, "output": tmp_path / "out"}
    result = run("merge", *flags(weights="q4", **values))
    assert result.returncode == 2
    assert "f32 or bf16" in result.stderr
