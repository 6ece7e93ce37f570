"""Gemma 4's drafter, which reads its model's cache."""

import json

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

from program import BIN, flags, generate_with_counts, run, without_counts, write_json_lines
from test_speculation import SAMPLED
from tiny_configs import VOCABULARY, gemma4
from tiny_models import edit_tensors, prompt_ids, save
from tiny_variants import VARIANTS, Variant

WINDOW = 23


def save_assistant(model_name, folder, **changes):
    """It has half the query heads of its model."""
    model = VARIANTS[model_name].config
    text = gemma4(
        hidden_size=40,
        num_attention_heads=2,
        attention_k_eq_v=model["attention_k_eq_v"],
        vocab_size_per_layer_input=0,
        final_logit_softcapping=None,
    )
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": model["hidden_size"]}
    return save(Variant(config | {"text_config": text | changes}, verbatim=True), folder)


@pytest.mark.parametrize(("name", "length"), [("gemma4_moe", 10), ("gemma4_small", 86)])
@torch.inference_mode()
def test_its_logits_are_those_of_transformers(tiny_model, tmp_path, name, length):
    folder = save_assistant(name, tmp_path / "assistant")
    model = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    assistant = AutoModelForCausalLM.from_pretrained(folder)
    prompt, following = prompt_ids(length), prompt_ids(4)
    read = model.model(torch.tensor([prompt]), return_shared_kv_states=True)
    cache, hidden = dict(read.shared_kv_states), read.last_hidden_state[:, -1:]
    # The window is that of the token after the prompt.
    cache["sliding_attention"] = [each[:, :, 1 - WINDOW :] for each in cache["sliding_attention"]]
    expected = []
    for token in following:
        joined = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
        guess = assistant(
            inputs_embeds=joined, position_ids=torch.tensor([[length]]), shared_kv_states=cache
        )
        hidden = guess.last_hidden_state
        expected.append(guess.logits[0, 0])

    lists = [",".join(map(str, ids)) for ids in (prompt, following)]
    arguments = [tiny_model(name), "f32", lists[0], tmp_path / "logits", folder, f"head={lists[1]}"]
    result = run(*arguments, program=BIN / "infer_tool")
    assert result.returncode == 0, result.stderr
    logits = numpy.fromfile(tmp_path / "logits", numpy.float32).reshape(4, VOCABULARY)
    torch.testing.assert_close(torch.from_numpy(logits), torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "weights"), [("gemma4", "f32"), ("gemma4_small", "q4")])
def test_its_drafts_change_nothing_on_any_ranks(tiny_model, tmp_path, name, weights):
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 30, 70)]
    options = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "weights": weights}
    options |= SAMPLED | {"max_tokens": 80}
    draft = save_assistant(name, tmp_path / "assistant")
    plain = list(
        map(without_counts, generate_with_counts(tiny_model(name), draft="off", **options))
    )
    # Of three ranks, one has none of its heads.
    for cut in ({}, {"ranks": 3}, {"split": [3, 1], "weight_cache": tmp_path / "cache"}):
        results = generate_with_counts(tiny_model(name), draft=draft, **options, **cut)
        assert list(map(without_counts, results)) == plain
        assert sum(each["drafted"] for each in results) > 0


def test_in_stages_it_gives_way_to_lookup(tiny_model, tmp_path):
    draft = save_assistant("gemma4", tmp_path / "assistant")
    values = flags(model=tiny_model("gemma4"), prompt_ids=[1, 2], max_tokens=4, ranks=2, stages=2)
    result = run("generate", *values, "--draft", draft)
    assert result.returncode == 0, result.stderr
    assert "the assistant will not draft" in result.stderr


def test_its_clusters_of_tokens_may_be_there(tiny_model, tmp_path):
    draft = save_assistant("gemma4", tmp_path / "assistant")
    clusters = {
        "masked_embedding.centroids.weight": torch.zeros(1, 40),
        "masked_embedding.token_ordering": torch.arange(VOCABULARY),
    }
    edit_tensors(draft, lambda tensors: tensors | clusters)
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"use_ordered_embeddings": True}))
    [result] = generate_with_counts(
        tiny_model("gemma4"), draft=draft, prompt_ids=prompt_ids(9), max_tokens=20
    )
    assert result["drafted"] > 0


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        ("gemma3", {}, "drafts only for Gemma 4"),
        ("gemma4-defaults", {}, "backbone_hidden_size is 72"),
        ("gemma4", {"global_head_dim": 48}, "other heads or ropes"),
        (None, {}, "Give it as --draft"),
    ],
)
def test_it_is_refused_beside_another_model_or_alone(tiny_model, tmp_path, model, changes, words):
    draft = save_assistant("gemma4", tmp_path / "assistant", **changes)
    values = {"model": tiny_model(model), "draft": draft} if model else {"model": draft}
    result = run("generate", *flags(prompt_ids=[1], **values))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
