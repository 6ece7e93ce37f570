"""The families that add options to the same layers: on any cut, and with LongRoPE's two ropes."""

import pytest

from program import flags, generate, report, run, write_json_lines
from test_reference import assert_bf16_is_close, assert_greedy_under, load
from tiny_configs import longrope, phi3
from tiny_models import prompt_ids, save
from tiny_variants import DERIVED_FAMILIES, Variant


@pytest.mark.parametrize("name", DERIVED_FAMILIES)
def test_ranks_and_stages_change_no_bit(name, tiny_model, tmp_path):
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 130, 30, 400)]
    settings = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "weights": "q4"}
    settings |= {"max_tokens": 6, "temperature": 1, "seed": 3}
    expected = generate(tiny_model(name), **settings)
    assert [len(result["logprobs"]) for result in expected] == [6] * len(rows)
    # The first stage has a rank with no head.
    assert generate(tiny_model(name), **settings, split=[20, 1, 20, 20, 20], stages=2) == expected


@pytest.mark.parametrize("name", ["granite", "ministral3", "olmo2"])
def test_bf16_loses_no_more_than_in_transformers(name, tiny_model, tmp_path):
    assert_bf16_is_close(tiny_model(name), prompt_ids(400), tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gemma4_small", "per-layer embeddings"),
        ("ministral3", "scaled by position"),
        ("olmo3", "norms across heads"),
        ("qwen4", "several residual streams"),
    ],
)
def test_a_gpu_refuses_an_option_by_name(name, words, tiny_model):
    result = run("plan", *flags(model=tiny_model(name), device="cuda"))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.fixture(scope="module")
def long_phi(tmp_path_factory):
    variant = Variant(phi3(**longrope(pairs=8, original=100)), verbatim=True)
    return save(variant, tmp_path_factory.mktemp("phi"))


GREEDY = {"weights": "f32", "temperature": 0, "max_tokens": 12}


def test_longrope_keeps_to_its_original_context_unless_asked_for_more(long_phi):
    [result] = generate(long_phi, prompt_ids=prompt_ids(95), **GREEDY)
    assert (len(result["token_ids"]), result["finish_reason"]) == (5, "length")
    assert_greedy_under(load(long_phi), result)
    refused = run("generate", *flags(model=long_phi, prompt_ids=prompt_ids(150)))
    assert "context of 100" in refused.stderr
    assert report("plan", model=long_phi, max_context=512)
    refused = run("generate", *flags(model=long_phi, prompt_ids=[1], max_context=513))
    assert "past the model's context of 512" in refused.stderr


def test_a_long_context_turns_every_sequence_by_the_long_factors(long_phi):
    # transformers has those factors for all of a sequence that ends past the original context.
    [result] = generate(long_phi, prompt_ids=prompt_ids(95), max_context=200, **GREEDY)
    assert len(result["token_ids"]) == 12
    assert_greedy_under(load(long_phi), result)


def test_calibrated_weights_follow_the_rope_and_not_the_limit(long_phi, tmp_path):
    common = {"prompt_ids": prompt_ids(4), "weights": "q4", "temperature": 0, "max_tokens": 4}
    short = generate(long_phi, weight_cache=tmp_path, **common)
    assert generate(long_phi, max_context=10, **common) == short
    long = generate(long_phi, max_context=200, **common)
    assert generate(long_phi, max_context=200, weight_cache=tmp_path, **common) == long != short
