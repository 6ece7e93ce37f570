"""A few steps at a low rate change most weights by less than bf16 resolves. The gain must last."""

import functools

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from program import flags, report, run

TEXT = (
    "The tide at Port Vell comes in at six and goes out at noon. The ferry to Harn leaves when the "
    "bell rings twice, and the pilot wears a green coat. Gulls nest on the old crane, so nobody "
    "has moved it for years."
)
# On so short a text, quantization's own noise is up to a fifth of the gain. Rounding the sum to
# bf16's nearest value leaves under a third.
QUANTIZED_SHARE = 0.7


def succeed(command, **values):
    result = run(command, *flags(**values))
    assert result.returncode == 0, result.stderr


class Tuned:
    def __init__(self, base, folder, steps=3):
        self.base = base
        self.text, self.adapter = folder / "tides.txt", folder / "adapter"
        self.text.write_text(TEXT)
        succeed("train", model=base, data=self.text, lora_rank=8, steps=steps, output=self.adapter)

        ids = AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt").input_ids
        plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        with torch.no_grad():
            before = plain(ids, labels=ids).loss.item()
            after = PeftModel.from_pretrained(plain, self.adapter)(ids, labels=ids).loss.item()
        self.gain_in_peft = before - after
        self.loss = functools.cache(self._loss)

    def _loss(self, **values):
        return report("perplexity", text=self.text, **values)["loss"]

    def share_kept(self, weights=None, **values):
        gain = self.loss(model=self.base, weights=weights) - self.loss(weights=weights, **values)
        return gain / self.gain_in_peft


@pytest.fixture(scope="module")
def tuned(smollm2, tmp_path_factory):
    light = Tuned(smollm2, tmp_path_factory.mktemp("tuned"))
    assert 0.01 < light.gain_in_peft < 0.2
    return light


def test_an_adapter_keeps_its_gain_on_rounded_weights(tuned):
    assert tuned.share_kept(adapter=tuned.adapter) >= 0.95
    for weights in ("q8", "q6", "q4"):
        assert tuned.share_kept(weights, adapter=tuned.adapter) >= QUANTIZED_SHARE


def test_a_merged_model_keeps_the_gain(tuned, tmp_path):
    merged = tmp_path / "merged"
    succeed("merge", adapter=tuned.adapter, output=merged)
    assert tuned.share_kept(model=merged) >= 0.95
    assert tuned.share_kept("bf16", model=merged) >= 0.9
    assert tuned.share_kept("q8", model=merged) >= QUANTIZED_SHARE


def test_a_merged_model_keeps_the_gain_once_it_is_calibrated(smollm2, tmp_path):
    """It is rounded afresh, which moves so short a text's loss by more than three steps gain."""
    longer = Tuned(smollm2, tmp_path, steps=30)
    succeed("merge", adapter=longer.adapter, output=tmp_path / "merged")
    for weights in ("q6", "q4"):
        assert longer.share_kept(weights, model=tmp_path / "merged") >= QUANTIZED_SHARE
