"""The model types that only the transformers of env/transformers.txt has, against that version."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny_configs
import tiny_models
import tiny_variants
from program import write_json_lines
from references import with_newer_transformers
from test_checkpoint_forms import QWEN_VISION, load
from test_reference import assert_greedy_under, generate_greedily
from training_reference import (
    SGD,
    assert_same_metrics,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
    weights_of,
)


def without(config, *words):
    return {key: value for key, value in config.items() if not any(w in key for w in words)}


SPARSE = tiny_configs.sparse_qwen4()
TEXT_CONFIGS = {
    # With its default number of heads in the indexer, which is not that of the other.
    "qwen4": without(SPARSE, "expert", "moe", "indexer_n_heads") | {"model_type": "qwen4_text"},
    "qwen4_moe": SPARSE | tiny_configs.NGRAMS | {"model_type": "qwen4_moe_text", "seed": 1},
}


def check_generation(reference, folder, scratch):
    rows = [{"prompt_ids": tiny_models.prompt_ids(length)} for length in (1, 20, 58, 300)]
    for result in generate_greedily(folder, rows, scratch, 12):
        assert_greedy_under(reference, result)


def check_training(folder, output):
    rows = unequal_rows(longest=60)
    data = write_json_lines(output.with_suffix(".jsonl"), rows)
    ours = train_with_shardlm(folder, data, output, SGD, ranks=2, strategy="fsdp")
    theirs = train_with_pytorch(load_model(folder), rows, SGD)
    assert_same_metrics(ours, theirs)
    assert update_error(weights_of(load_model(folder)), ours.weights, theirs.weights) < 1e-3


def check_type(model_type, scratch):
    """Returns the class of each model that it has compared."""
    scratch, config = Path(scratch), TEXT_CONFIGS[model_type]
    text = tiny_models.save(tiny_variants.Variant(config, verbatim=True), scratch / "text")
    check_generation(load(text), text, scratch)
    check_training(text, scratch / "trained-text")

    # This one's config is as transformers writes it, with every key.
    whole = scratch / "whole"
    whole.mkdir()
    outer = {"model_type": model_type, "text_config": config, "vision_config": QWEN_VISION}
    (whole / "config.json").write_text(json.dumps(outer))
    wrapper = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(whole))
    tiny_models.randomize(wrapper)
    for is_original in (False, True):
        wrapper.save_pretrained(whole, save_original_format=is_original)
        check_generation(wrapper.eval(), whole, scratch)
    check_training(whole, scratch / "trained-whole")
    return [
        type(model).__name__ for model in (load(text), wrapper, load(scratch / "trained-whole"))
    ]


@pytest.mark.parametrize(("model_type", "name"), [("qwen4", "Qwen4"), ("qwen4_moe", "Qwen4Moe")])
def test_a_type_generates_and_trains_alone_and_inside_its_wrapper(model_type, name, tmp_path):
    classes = [f"{name}ForCausalLM", f"{name}ForConditionalGeneration", f"{name}ForCausalLM"]
    assert with_newer_transformers(check_type, model_type, tmp_path) == classes
