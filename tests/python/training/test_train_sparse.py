"""Training through sparse attention, whose indexer has no gradient and so never changes."""

import pytest
import torch
from safetensors.torch import load_file

from peft_versions import edit_adapter, save_tuned
from program import flags, run, write_json_lines
from test_adapter_kinds import assert_runs_as
from training_reference import (
    ADAMW,
    SGD,
    assert_same_metrics,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ROWS = unequal_rows(longest=60)


@pytest.fixture
def model(tiny_model):
    return tiny_model("qwen4-sparse")


@pytest.fixture
def data(tmp_path):
    return write_json_lines(tmp_path / "rows.jsonl", ROWS)


def assert_same_indexer(ours, theirs, count):
    names = [name for name in theirs if ".indexer." in name]
    assert len(names) == count
    for name in names:
        assert torch.equal(ours[name], theirs[name]), name


@pytest.mark.parametrize("recipe", [ADAMW, SGD], ids=["adamw", "sgd"])
def test_ten_steps_match_and_leave_the_indexer_alone(model, data, tmp_path, recipe):
    start = weights_of(load_model(model))
    theirs = train_with_pytorch(load_model(model), ROWS, recipe)
    for index, cut in enumerate([{}, {"ranks": 3, "strategy": "fsdp", "recompute": True}]):
        ours = train_with_shardlm(model, data, tmp_path / str(index), recipe, **cut)
        assert_same_metrics(ours, theirs)
        assert_same_indexer(ours.weights, start, count=3)
        if recipe is SGD:
            assert update_error(start, ours.weights, theirs.weights) < 1e-3


def refusal(**values):
    result = run("train", *flags(**values))
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_a_new_adapter_cannot_target_the_indexer(model, data, tmp_path):
    values = {"lora_rank": 3, "lora_targets": "q_proj,index_qk_proj", "output": tmp_path / "out"}
    assert '"index_qk_proj" gets no gradient' in refusal(model=model, data=data, **values)


def test_an_adapter_that_saves_attention_has_the_indexer_as_it_was(
    current_peft, model, data, tmp_path
):
    values = {"lora_rank": 3, "lora_targets": "in_proj_z", "lora_save_modules": "self_attn"}
    ours = train_with_shardlm(model, data, tmp_path / "out", SGD, **values).weights
    ours = {name.removeprefix("base_model.model."): tensor for name, tensor in ours.items()}
    assert_same_indexer(ours, weights_of(load_model(model)), count=3)
    tuned = current_peft.PeftModel.from_pretrained(load_model(model), tmp_path / "out")
    assert_runs_as(tuned, model, adapter=tmp_path / "out")


def test_an_adapter_of_pefts_on_the_indexer_runs_and_trains_only_while_it_adds_nothing(
    current_peft, model, data, tmp_path
):
    start, output = tmp_path / "start", tmp_path / "out"
    targets = ["q_proj", "index_qk_proj"]
    tuned = save_tuned(current_peft, load_model(model), start, target_modules=targets)
    assert_runs_as(tuned, model, adapter=start, ranks=2)
    assert "index_qk_proj, which gets no gradient" in refusal(
        model=model, adapter=start, data=data, output=output
    )

    # As PEFT's own training leaves it.
    edit_adapter(
        start, lambda saved: {k: v * ("index_qk_proj.lora_B" not in k) for k, v in saved.items()}
    )
    tuned = current_peft.PeftModel.from_pretrained(load_model(model), start, is_trainable=True)
    ours = train_with_shardlm(model, data, output, SGD, adapter=start)
    assert_same_metrics(ours, train_with_pytorch(tuned.eval(), ROWS, SGD))
    assert_same_indexer(ours.weights, load_file(start / "adapter_model.safetensors"), count=2)
