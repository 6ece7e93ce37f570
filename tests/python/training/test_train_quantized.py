"""LoRA on a quantized base follows PEFT on the same base dequantized."""

import statistics
from dataclasses import replace

import pytest

from program import BIN, flags, run, write_json_lines
from training_reference import (
    SGD,
    Recipe,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
)

ROWS = [
    {key: [each if each < 0 else each % 400 for each in ids] for key, ids in row.items()}
    for row in unequal_rows(10, longest=60)
]
RECIPE = replace(SGD, lr=0.005)
# At a row's first token a random recurrent head puts out next to zero. With the usual epsilon its
# norm magnifies 8-bit rounding into nats of loss, in PyTorch too, and luck would decide the test.
CONFIG_CHANGES = {"qwen3_5": {"rms_norm_eps": 0.01}}


def assert_close_metrics(ours, theirs):
    def errors(key):
        steps = zip(ours.metrics, theirs.metrics, strict=True)
        return [abs(our[key] / their[key] - 1) for our, their in steps]

    assert max(errors("loss")) < 5e-3
    assert statistics.median(errors("grad_norm")) < 1e-2


@pytest.fixture
def distance_from_peft(tmp_path, current_peft):
    """Trains on `model`, and gives the distance of the update from PEFT's on each reference."""
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)

    def distances(model, references, **values):
        def train(output, recipe):
            return train_with_shardlm(model, data, tmp_path / output, recipe, lora_rank=4, **values)

        start = train("start", Recipe(lr=0, steps=1)).weights
        ours = train("out", RECIPE)
        errors = []
        for reference in references:
            tuned = current_peft.PeftModel.from_pretrained(
                reference, tmp_path / "start", is_trainable=True
            )
            theirs = train_with_pytorch(tuned.eval(), ROWS, RECIPE)
            if not errors:
                assert_close_metrics(ours, theirs)
            trained = current_peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
            errors.append(update_error(start, ours.weights, trained))
        return errors

    return distances


@pytest.mark.parametrize(
    ("variant", "weights", "values"),
    [
        ("llama", "q4", {}),
        ("llama", "q4", {"strategy": "fsdp", "ranks": 3, "precision": "bf16"}),
        ("gpt2", "q6", {"strategy": "fsdp", "ranks": 2, "recompute": True}),
        ("gemma3", "q8", {"strategy": "zero2", "ranks": 3}),
        ("gemma4_small", "q4", {"strategy": "fsdp", "ranks": 2}),
        ("gpt_oss-options", "q4", {"strategy": "fsdp", "ranks": 2}),
        ("qwen3_5", "q4", {"strategy": "fsdp", "ranks": 3}),
        ("qwen3_moe", "q4", {"strategy": "fsdp", "ranks": 3}),
    ],
)
def test_the_base_is_the_one_that_inference_runs(
    tiny_model, tmp_path, distance_from_peft, variant, weights, values
):
    folder, rounded = tiny_model(variant, **CONFIG_CHANGES.get(variant, {})), tmp_path / "rounded"
    result = run(folder, weights, rounded, program=BIN / "train_tool")
    assert result.returncode == 0, result.stderr
    references = [load_model(rounded), load_model(folder)]
    own, unrounded = distance_from_peft(folder, references, weights=weights, **values)
    # q8 rounds the weights hardly more than it does the activations.
    assert own < unrounded / (1.5 if weights == "q8" else 2.5)


@pytest.mark.parametrize(
    ("name", "kind", "ranks"),
    [
        ("llama", "Q4_K_M", 1),
        ("qwen3_5", "Q4_K_M", 3),
        ("gpt2", "Q4_0", 2),
        ("qwen3_moe", "Q5_1", 3),
    ],
)
def test_a_gguf_base_keeps_its_own_values(gguf_model, distance_from_peft, name, kind, ranks):
    model = gguf_model(name, **CONFIG_CHANGES.get(name, {}))
    file = model.quantized(kind)
    references = [model.with_values_of(file), load_model(model.folder)]
    own, unrounded = distance_from_peft(file, references, strategy="fsdp", ranks=ranks)
    assert own < unrounded / 2.5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"weights": "q4"}, "--weights needs --lora-rank"),
        ({"weights": "bf16", "precision": "f32", "lora_rank": 2}, "give only one of them"),
        ({"router_aux_loss_coef": 1}, "needs a model with experts"),
    ],
)
def test_flags_without_effect_are_refused(tiny_model, tmp_path, values, message):
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)
    result = run(
        "train", *flags(model=tiny_model("llama"), data=data, output=tmp_path / "out", **values)
    )
    assert result.returncode == 2
    assert message in result.stderr


def test_a_run_does_not_resume_on_another_rounding(tiny_model, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)
    values = {
        "model": tiny_model("llama"),
        "data": data,
        "output": tmp_path / "out",
        "lora_rank": 2,
    }
    assert run("train", *flags(steps=1, weights="q4", **values)).returncode == 0
    result = run("train", *flags(steps=2, resume=True, **values))
    assert result.returncode == 2
    assert "--weights was (q4) and is now (as stored)" in result.stderr


def test_a_resumed_run_says_if_its_gguf_base_is_held_otherwise(gguf_model, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", ROWS)
    file = gguf_model("llama").quantized("Q4_K_M")
    values = {"model": file, "data": data, "output": tmp_path / "out", "lora_rank": 2}
    assert run("train", *flags(steps=1, weights="bf16", **values)).returncode == 0
    result = run("train", *flags(steps=2, resume=True, **values))
    assert result.returncode == 0
    assert "a GGUF base was (widened) and is now (in its own types)" in result.stderr
