"""The samplers and generation_config.json, against transformers."""

import collections
import json
import shutil

import pytest
import torch
import transformers

from program import flags, generate, run, write_json_lines
from tiny_models import prompt_ids

PROMPT = prompt_ids(30)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def reference_generate(folder, **settings):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return reference.generate(
        torch.tensor([PROMPT]),
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
        **settings,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.3},
        {"temperature": 0.8, "top_k": 0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 100, "top_p": 0.6, "min_p": 0.4, "repetition_penalty": 3.0},
    ],
)
def test_samples_follow_transformers_distribution(model, tmp_path, settings):
    reference = reference_generate(model, do_sample=True, max_new_tokens=1, **settings)
    expected = reference.scores[0][0].softmax(-1)
    unmodified = reference.logits[0][0].log_softmax(-1)

    draws = 4000
    path = write_json_lines(tmp_path / "same.jsonl", [{"prompt_ids": PROMPT}] * draws)
    results = generate(model, input=path, max_tokens=1, **settings)
    counts = collections.Counter(result["token_ids"][0] for result in results)

    # With no seed each line draws afresh. The bounds fail by chance less than once in 10^7 runs.
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    for token, count in counts.items():
        share = expected[token].item()
        assert abs(count - draws * share) < 7 * (draws * share * (1 - share)) ** 0.5
    for result in results:
        assert result["logprobs"][0] == pytest.approx(unmodified[result["token_ids"][0]], abs=1e-4)


def test_a_model_that_sets_no_top_k_is_sampled_whole(model):
    common = {"prompt_ids": PROMPT, "max_tokens": 20, "seed": 3, "temperature": 50}
    unset = generate(model, **common)
    assert unset == generate(model, **common, top_k=0) != generate(model, **common, top_k=50)


def test_repetition_penalty_gives_transformers_tokens(model):
    configure(model, repetition_penalty=1.8, max_new_tokens=40)
    expected = reference_generate(model).sequences[0, len(PROMPT) :].tolist()
    assert generate(model, prompt_ids=PROMPT)[0]["token_ids"] == expected
    assert generate(model, prompt_ids=PROMPT, repetition_penalty=1)[0]["token_ids"] != expected


def test_unset_flags_come_from_the_generation_config(model):
    settings = {"temperature": 1.7, "top_k": 9, "top_p": 0.9}
    common = {"prompt_ids": PROMPT, "max_tokens": 20, "seed": 3}
    greedy = generate(model, **common)
    by_flags = generate(model, **common, **settings)
    assert by_flags != greedy

    configure(model, do_sample=True, **settings)
    assert generate(model, **common) == by_flags
    assert generate(model, **common, temperature=0) == greedy
    assert generate(model, **common | {"seed": 4}) != by_flags


def test_any_eos_in_a_list_stops_and_ignore_eos_disables_all(model):
    tokens = generate(model, prompt_ids=PROMPT, max_tokens=12)[0]["token_ids"]
    unused = next(token for token in range(100) if token not in tokens)
    configure(model, eos_token_id=[unused, tokens[5]])

    [stopped] = generate(model, prompt_ids=PROMPT, max_tokens=12)
    assert stopped["token_ids"] == tokens[: tokens.index(tokens[5]) + 1]
    assert stopped["finish_reason"] == "stop"
    [ignored] = generate(model, prompt_ids=PROMPT, max_tokens=12, ignore_eos=True)
    assert (ignored["token_ids"], ignored["finish_reason"]) == (tokens, "length")


def test_settings_with_no_effect_get_a_notice(model):
    configure(model, num_beams=4)
    result = run("generate", *flags(model=model, prompt_ids=PROMPT, max_tokens=1, top_p=0.5))
    assert result.returncode == 0
    assert "num_beams" in result.stderr
    assert "--temperature" in result.stderr
