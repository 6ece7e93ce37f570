"""Compares a GPU's results with transformers' on the CPU. The GPU bundle's `check` runs these."""

import json
import os

import numpy
import pytest
import torch
from peft import PeftModel

from program import BIN, generate, run, write_json_lines
from test_adapter import save_adapter
from test_reference import TEXT, TOLERANCE, assert_greedy_under, load, logits_of, mean_divergence
from tiny_models import prompt_ids
from tiny_variants import FAMILIES

DEVICE = os.environ.get("SHARDLM_TEST_DEVICE")

needs_gpu = pytest.mark.skipif(DEVICE is None, reason="needs a GPU: see docs/gpu.md")
pytestmark = needs_gpu

# Between them the last three have windows, biases, f16 weights and heads of 128 and 256.
MODELS = [*FAMILIES, "gemma3-old-keys", "gpt2-options", "qwen3-window"]


def generate_on_device(folder, tmp_path, device=DEVICE, **flags):
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 58, 64, 150, 490)]
    prompts = write_json_lines(tmp_path / "prompts.jsonl", rows)
    results = generate(
        folder, device=device, input=prompts, max_tokens=12, ignore_eos=True, threads=1, **flags
    )
    assert [len(result["token_ids"]) for result in results] == [12] * len(rows)
    return results


def device_logits(folder, weights, ids, tmp_path, device=DEVICE):
    output = tmp_path / "logits.bin"
    result = run(
        folder, weights, ",".join(map(str, ids)), output, device, program=BIN / "infer_tool"
    )
    assert result.returncode == 0, result.stderr
    return torch.from_numpy(numpy.fromfile(output, dtype=numpy.float32)).view(len(ids), -1)


def logprobs_under(model, results):
    parts = []
    for result in results:
        prompt, tokens = result["prompt_ids"], result["token_ids"]
        logits = logits_of(model, prompt + tokens[:-1])[len(prompt) - 1 :]
        parts.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
    return torch.cat(parts)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_f32_generates_what_transformers_does(name, ranks, tiny_model, tmp_path):
    folder = tiny_model(name)
    model = load(folder)
    for result in generate_on_device(folder, tmp_path, weights="f32", temperature=0, ranks=ranks):
        assert_greedy_under(model, result)


@pytest.mark.parametrize(
    "name", ["granite", "mixtral", "phi3", "qwen2_moe", "qwen3_next", "smollm3"]
)
def test_a_derived_family_generates_what_transformers_does(name, tiny_model, tmp_path):
    folder = tiny_model(name)
    for result in generate_on_device(folder, tmp_path, weights="f32", temperature=0):
        assert_greedy_under(load(folder), result)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_bf16_generation_errs_no_more_than_in_transformers(name, ranks, tiny_model, tmp_path):
    folder = tiny_model(name)
    results = generate_on_device(folder, tmp_path, weights="bf16", temperature=0, ranks=ranks)

    exact = logprobs_under(load(folder), results)
    theirs = logprobs_under(load(folder, torch.bfloat16), results)
    ours = torch.tensor([result["logprobs"] for result in results]).flatten()
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("name", MODELS)
def test_every_logit_of_a_prompt_matches(name, tiny_model, tmp_path):
    folder, ids = tiny_model(name), list(TEXT.encode()[:400])
    exact = logits_of(load(folder), ids)
    # TF32 would miss this.
    actual = device_logits(folder, "f32", ids, tmp_path)
    torch.testing.assert_close(actual, exact, rtol=0, atol=TOLERANCE / 10)

    theirs = mean_divergence(exact, logits_of(load(folder, torch.bfloat16), ids))
    assert mean_divergence(exact, device_logits(folder, "bf16", ids, tmp_path)) <= 1.5 * theirs


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_quantized_prompt_errs_no_more_than_on_the_cpu(name, weights, tiny_model, tmp_path):
    folder, ids = tiny_model(name), list(TEXT.encode()[:400])
    exact = logits_of(load(folder), ids)
    on_cpu = mean_divergence(exact, device_logits(folder, weights, ids, tmp_path, "cpu"))
    assert mean_divergence(exact, device_logits(folder, weights, ids, tmp_path)) <= 1.25 * on_cpu


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_quantized_generation_errs_no_more_than_on_the_cpu(weights, ranks, tiny_model, tmp_path):
    folder = tiny_model("llama")

    def error(**flags):
        results = generate_on_device(folder, tmp_path, weights=weights, temperature=0, **flags)
        ours = torch.tensor([result["logprobs"] for result in results]).flatten()
        return (ours - logprobs_under(load(folder), results)).norm()

    assert error(ranks=ranks) <= 1.5 * error(device="cpu")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("weights", ["f32", "bf16", "q8", "q4"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_an_adapter_acts_as_in_peft(name, weights, ranks, tiny_model, tmp_path):
    folder = tiny_model(name)
    adapter = save_adapter(folder, tmp_path / "adapter")
    common = {"adapter": adapter, "weights": weights, "temperature": 0}

    def peft(dtype=torch.float32):
        return PeftModel.from_pretrained(load(folder, dtype), adapter)

    def errors(results):
        ours = torch.tensor([result["logprobs"] for result in results]).flatten()
        return ours - logprobs_under(peft(), results)

    results = generate_on_device(folder, tmp_path, ranks=ranks, **common)
    if weights == "f32":
        assert errors(results).abs().max() <= TOLERANCE
    elif weights == "bf16":
        theirs = logprobs_under(peft(torch.bfloat16), results) - logprobs_under(peft(), results)
        assert errors(results).norm() <= 1.5 * theirs.norm()
    else:
        on_cpu = generate_on_device(folder, tmp_path, device="cpu", **common)
        assert errors(results).norm() <= 1.5 * errors(on_cpu).norm()


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8", "q4"])
def test_a_sampled_run_repeats_bit_for_bit(weights, tiny_model, tmp_path):
    flags = {"weights": weights, "temperature": 1, "top_k": 40, "seed": 7}
    first, second = (generate_on_device(tiny_model("llama"), tmp_path, **flags) for _ in range(2))
    assert first == second


def test_a_model_too_large_for_the_device_is_bad_input(tiny_model, tmp_path):
    config = json.loads((tiny_model("llama") / "config.json").read_text())
    huge = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 1000}
    (tmp_path / "config.json").write_text(json.dumps(config | huge))
    flags = ("--random-weights", "--input-length", 8, "--device", DEVICE)
    result = run("bench", "--model", tmp_path, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert "memory" in result.stderr
