"""GGUF files on a GPU, in their own types. The measure is the file's values in f32, on the CPU."""

import functools

import pytest
import torch

from gguf_folders import export, save
from program import generate, write_json_lines
from test_gpu import DEVICE, device_logits, needs_gpu
from test_reference import TOLERANCE, mean_divergence
from tiny_models import prompt_ids

pytestmark = needs_gpu

# q4_k_m has Q4_K and Q6_K in one projection.
QUANTIZED = [("llama3", "q4_k_m"), ("gpt2", "q8_0"), ("qwen3_5", "q4_k_m"), ("qwen3_moe", "q4_k_m")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def file(name, kind):
        place = tmp_path_factory.mktemp(name)
        # Every expert is chosen, so no rounding changes a choice.
        changes = {"num_experts_per_tok": 3} if name.endswith("moe") else {}
        return export(place / "model.gguf", model=save(name, place / "model", **changes), type=kind)

    return file


def replies(file, tmp_path, device=DEVICE, **values):
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 9, 58, 150)]
    prompts = write_json_lines(tmp_path / "prompts.jsonl", rows)
    values = {"max_tokens": 24, "ignore_eos": True, "threads": 1, "temperature": 0} | values
    return generate(file, device=device, input=prompts, **values)


def errors_of(results, file, tmp_path):
    parts = []
    for result in results:
        prompt, tokens = result["prompt_ids"], result["token_ids"]
        logits = device_logits(file, "f32", prompt + tokens[:-1], tmp_path, "cpu")
        exact = logits[len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens]
        parts.append(torch.tensor(result["logprobs"]) - exact)
    return torch.cat(parts)


@pytest.mark.parametrize(("name", "kind"), QUANTIZED)
def test_a_prompt_errs_no_more_than_on_the_cpu(name, kind, exported, tmp_path):
    file = exported(name, kind)
    # A GPU streams the weights for the first, and widens them for the second.
    for ids in (prompt_ids(40), prompt_ids(200)):
        exact = device_logits(file, "f32", ids, tmp_path, "cpu")
        on_cpu = mean_divergence(exact, device_logits(file, "own", ids, tmp_path, "cpu"))
        assert mean_divergence(exact, device_logits(file, "own", ids, tmp_path)) <= 1.25 * on_cpu


@pytest.mark.parametrize(
    ("name", "kind", "ranks"), [(*QUANTIZED[0], 1), (*QUANTIZED[1], 3), (*QUANTIZED[3], 1)]
)
def test_generation_errs_no_more_than_on_the_cpu(name, kind, ranks, exported, tmp_path):
    file = exported(name, kind)
    ours = errors_of(replies(file, tmp_path, ranks=ranks), file, tmp_path)
    assert ours.norm() <= 1.5 * errors_of(replies(file, tmp_path, "cpu"), file, tmp_path).norm()


def test_f16_is_multiplied_in_f32(exported, tmp_path):
    file = exported("qwen3", "f16")
    assert errors_of(replies(file, tmp_path), file, tmp_path).abs().max() <= TOLERANCE


def test_a_sampled_run_repeats_bit_for_bit(exported, tmp_path):
    values = {"temperature": 1, "top_k": 40, "seed": 7}
    first, second = (replies(exported(*QUANTIZED[0]), tmp_path, **values) for _ in range(2))
    assert first == second
