"""Drafts change no reply and no log-probability on a GPU. The GPU bundle's `check` runs these."""

import shutil

import pytest

import served_models
from program import generate_with_counts, without_counts, write_json_lines
from server import serve
from test_gpu import DEVICE, needs_gpu
from test_speculation import add_head
from tiny_configs import CONTEXT
from tiny_models import edit_json, edit_tensors, prompt_ids

pytestmark = needs_gpu

# From the best candidate, from the best few, and from the whole row.
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1, "top_k": 20, "seed": 1},
    {"temperature": 1, "frequency_penalty": 0.1, "seed": 2},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


def spell(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else value


def served(folder, **flags):
    """The replies to requests that come one after another, and how many guesses were right."""
    asked = {"prompt": prompt_ids(100), "max_tokens": 100, "logprobs": 2, "ignore_eos": True}
    with serve(folder, device=DEVICE, threads=1, **flags) as server:
        bodies = [asked | sampling for sampling in SAMPLINGS] * 2
        replies = [server.json("/v1/completions", body) for body in bodies]
        accepted = server.metrics()["shardlm_accepted_tokens_total"]
    return [(reply["choices"], reply["usage"]) for reply in replies], accepted


# The second time, lookup knows each reply.
@pytest.mark.parametrize(
    "flags",
    [
        {"weights": "f32"},
        {"weights": "bf16"},
        {"weights": "q4"},
        {"weights": "bf16", "ranks": 3, "stages": 2},
    ],
    ids=spell,
)
def test_lookup_drafts_by_default_and_changes_nothing(flags, folder):
    expected, none = served(folder, draft="off", **flags)
    replies, accepted = served(folder, **flags)
    assert replies == expected
    assert none == 0
    assert accepted > 0


def assert_a_batch_is_unchanged(model, tmp_path, **flags):
    """The context ends the first reply after 10 tokens, and the second goes on alone."""
    rows = [{"prompt_ids": ids} for ids in (prompt_ids(CONTEXT - 10), prompt_ids(45) * 2)]
    flags |= {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "max_tokens": 300}
    flags |= {"device": DEVICE, "threads": 1, "ignore_eos": True}
    expected = generate_with_counts(model, **flags | {"draft": "off"})
    short, long = generate_with_counts(model, **flags)
    assert [without_counts(short), without_counts(long)] == list(map(without_counts, expected))
    assert long["drafted"] > 0
    assert short["drafted"] == 0 or DEVICE == "cpu"
    return long


# Both have windows, and the first has heads of 256.
@pytest.mark.parametrize("name", ["gemma3-old-keys", "qwen3-window"])
def test_the_last_reply_of_a_batch_is_drafted_and_unchanged(name, tiny_model, tmp_path):
    folder = tiny_model(name)
    assert_a_batch_is_unchanged(folder, tmp_path, weights="bf16", temperature=0, draft=folder)


def deepen(source, folder, layers):
    """Adds layers that take time and change little, so that the source is a draft that pays."""
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", num_hidden_layers=layers)

    def add_layers(tensors):
        first = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
        added = {
            name.replace(".0.", f".{layer}."): tensor * 0.1
            for name, tensor in first.items()
            for layer in range(layers)
        }
        return added | tensors

    edit_tensors(folder, add_layers)
    return folder


def test_a_draft_model_is_mostly_right_and_changes_nothing(tiny_model, tmp_path):
    deep = deepen(tiny_model("llama"), tmp_path / "deep", layers=40)
    # Lookup finds next to nothing in such a reply.
    flags = {"weights": "bf16", "temperature": 2, "top_k": 20, "seed": 1}
    long = assert_a_batch_is_unchanged(deep, tmp_path, draft=tiny_model("llama"), **flags)
    # The draft model is asked only if it pays, so this needs a GPU that nothing else is using.
    assert long["accepted"] > long["drafted"] / 2


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_5", {"weights": "f32"}),
        ("qwen3_5", {"weights": "bf16", "ranks": 3, "stages": 2}),
        ("qwen3_5_moe", {"weights": "bf16"}),
        ("qwen3_5_moe", {"weights": "q4"}),
    ],
    ids=spell,
)
def test_a_prediction_head_changes_nothing(name, flags, tiny_model, tmp_path):
    add_head(tiny_model(name), tmp_path / "model")
    assert_a_batch_is_unchanged(tmp_path / "model", tmp_path, temperature=2, seed=1, **flags)
