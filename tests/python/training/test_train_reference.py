"""Training agrees with single-process PyTorch, however the work is cut."""

import functools
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file

import tiny_configs
import tiny_models
import tiny_variants
from program import write_json_lines
from training_reference import (
    ADAMW,
    IGNORED,
    SGD,
    Recipe,
    assert_same_metrics,
    load_model,
    mean_loss,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
    weights_of,
)

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
# With five to a batch, each epoch ends in a batch of one row.
ROWS = unequal_rows()
each_optimizer = pytest.mark.parametrize("recipe", [ADAMW, SGD], ids=["adamw", "sgd"])


@functools.cache
def pytorch_outcome(folder, recipe):
    return train_with_pytorch(load_model(folder), ROWS, recipe)


@pytest.fixture
def train(tmp_path):
    def outcome(folder, recipe, rows=ROWS, output="out", **values):
        data = write_json_lines(tmp_path / "rows.jsonl", rows)
        return train_with_shardlm(folder, data, tmp_path / output, recipe, **values)

    return outcome


def assert_matches(folder, recipe, ours, theirs=None):
    theirs = theirs or pytorch_outcome(folder, recipe)
    assert_same_metrics(ours, theirs)
    if recipe.optimizer == "sgd":
        assert update_error(weights_of(load_model(folder)), ours.weights, theirs.weights) < 1e-3


@each_optimizer
@pytest.mark.parametrize("family", tiny_variants.FAMILIES + tiny_variants.NEWER_FAMILIES)
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_family_matches(tiny_model, train, family, recipe, ranks):
    folder = tiny_model(family)
    assert_matches(folder, recipe, train(folder, recipe, strategy="fsdp", ranks=ranks))


@pytest.mark.parametrize("family", tiny_variants.DERIVED_FAMILIES)
def test_each_derived_family_matches_and_keeps_its_tensors_names(
    tiny_model, train, tmp_path, family
):
    folder = tiny_model(family)
    assert_matches(folder, SGD, train(folder, SGD, strategy="fsdp", ranks=2))
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "out", folder))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("family", ["gemma4_moe", "granite", "olmo2", "qwen4", "qwen4-ngrams"])
def test_branches_other_than_llamas_train_in_bf16(tiny_model, train, family):
    folder, recipe = tiny_model(family), replace(SGD, steps=3)
    ours = train(folder, recipe, precision="bf16")
    theirs = train_with_pytorch(load_model(folder), ROWS, recipe)
    assert_same_metrics(ours, theirs, loss=0.01, grad_norm=0.05)


def test_rows_past_longropes_original_context_train_with_its_long_factors(train, tmp_path):
    config = tiny_configs.phi3(**tiny_configs.longrope(pairs=8, original=20))
    folder = tiny_models.save(tiny_variants.Variant(config, verbatim=True), tmp_path / "model")
    rows = [{"input_ids": tiny_models.prompt_ids(length)} for length in (25, 40)]
    recipe = replace(SGD, steps=3)
    theirs = train_with_pytorch(load_model(folder), rows, recipe)
    assert_matches(folder, recipe, train(folder, recipe, rows, max_length=40), theirs)


@pytest.mark.parametrize(
    "variant",
    [
        "gemma3-old-keys",
        "gemma4-defaults",
        "gemma4-options",
        "qwen4-ngrams-options",
        "qwen4-options",
        "qwen4-sparse-options",
        "gemma3-options",
        "gpt2-options",
        "gpt2-unscaled",
        "llama-biases",
        "llama-f16",
        "qwen3-window",
        "qwen3-yarn",
        "qwen3_moe-options",
        "qwen3_5-options",
        "qwen3_5-yarn",
        "qwen3_5_moe-wide-shared",
    ],
)
def test_each_option_of_a_family_matches(tiny_model, train, variant):
    folder, recipe = tiny_model(variant), replace(SGD, steps=4)
    assert_matches(folder, recipe, train(folder, recipe, threads=2))


@each_optimizer
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_matches_on_any_ranks(tiny_model, train, strategy, ranks, recipe):
    folder = tiny_model("llama")
    assert_matches(folder, recipe, train(folder, recipe, strategy=strategy, ranks=ranks))


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4_small", "qwen3_5_moe"])
def test_each_strategy_matches_with_other_kinds_of_layer(tiny_model, train, family, strategy):
    folder = tiny_model(family)
    values = {"ranks": 3, "micro_batch_size": 1, "recompute": strategy.endswith(("1", "3"))}
    assert_matches(folder, SGD, train(folder, SGD, strategy=strategy, **values))


@pytest.mark.parametrize("overlap", ["on", "off"])
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "fsdp"])
def test_accumulation_matches(deep_model, train, strategy, overlap):
    ours = train(
        deep_model, SGD, strategy=strategy, split=[2, 1], micro_batch_size=1, overlap=overlap
    )
    assert_matches(deep_model, SGD, ours)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """It has more layers than there are slots to gather them in."""
    variant = tiny_variants.Variant(tiny_configs.llama("qwen2", num_hidden_layers=5))
    return tiny_models.save(variant, tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_ways_to_save_memory_or_time_change_no_bit(deep_model, train, precision):
    ways = [
        {"strategy": "ddp"},
        {"strategy": "zero1", "threads": 2},
        {"strategy": "zero2", "recompute": True},
        {"strategy": "fsdp", "keep_gathered": True},
        {"strategy": "fsdp", "recompute": True, "overlap": "on"},
    ]
    first, *others = [
        train(deep_model, ADAMW, output=str(index), ranks=3, precision=precision, **way)
        for index, way in enumerate(ways)
    ]
    for other in others:
        assert_same_metrics(other, first, loss=0, grad_norm=0)
        assert all(torch.equal(other.weights[name], first.weights[name]) for name in first.weights)


def test_every_target_weighs_the_same_and_rows_may_have_none(tiny_model, train):
    lengths = [3, 15, 8, 1]
    rows = [{"input_ids": tiny_models.prompt_ids(length)} for length in lengths]
    rows[2]["labels"] = [IGNORED] * 8
    folder, recipe = tiny_model("llama"), replace(SGD, batch_size=2, steps=1, warmup_steps=0)
    theirs = train_with_pytorch(load_model(folder), rows[:2], recipe)
    ours = train(folder, replace(recipe, batch_size=4), rows, strategy="fsdp", ranks=3)
    assert_matches(folder, recipe, ours, theirs)


def test_no_update_is_made_of_a_row_with_no_target(tiny_model, train):
    folder, recipe = tiny_model("llama"), replace(SGD, batch_size=1, steps=2)
    rows = [{"input_ids": [5, 6], "labels": [IGNORED] * 2}, ROWS[1], {"input_ids": [7]}, ROWS[2]]
    theirs = train_with_pytorch(load_model(folder), rows[1::2], recipe)
    assert_matches(folder, recipe, train(folder, recipe, rows, ranks=2), theirs)


def test_packed_rows_do_not_see_each_other(tiny_model, train):
    folder, recipe = tiny_model("gpt2"), replace(SGD, batch_size=len(ROWS), steps=3)
    ours = train(folder, recipe, pack=True, max_length=400, ranks=2)
    assert_matches(folder, recipe, ours)


def test_logits_in_several_chunks_match(tiny_model, train):
    rows = [{"input_ids": tiny_models.prompt_ids(length)} for length in (500, 411, 300)]
    folder, recipe = tiny_model("llama"), replace(SGD, steps=2, warmup_steps=0)
    theirs = train_with_pytorch(load_model(folder), rows, recipe)
    assert_matches(folder, recipe, train(folder, recipe, rows, micro_batch_size=3), theirs)


def balanced_loss(model, rows):
    """transformers' own loss of the padded batch."""
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = pad([torch.tensor(row["labels"]) for row in rows], padding_value=IGNORED)
    mask = pad([torch.ones_like(row) for row in ids])
    return model(pad(ids), attention_mask=mask, labels=labels, use_cache=False).loss


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "qwen3_moe-options", "qwen3_5_moe"])
def test_the_routers_balancing_loss_is_that_of_the_whole_batch(tiny_model, train, tmp_path, family):
    folder = shutil.copytree(tiny_model(family), tmp_path / "balanced")
    tiny_models.edit_json(
        folder / "config.json", output_router_logits=True, router_aux_loss_coef=0.3
    )
    theirs = train_with_pytorch(load_model(folder), ROWS, SGD, find_loss=balanced_loss)
    alone = train(folder, SGD)
    assert_matches(folder, SGD, alone, theirs)
    plain = mean_loss(load_model(folder), ROWS[:5]).item()
    first = alone.metrics[0]
    assert first["loss"] - 0.3 * first["aux_loss"] == pytest.approx(plain, rel=1e-5)

    cut = {"strategy": "fsdp", "ranks": 3, "micro_batch_size": 1, "recompute": True}
    by_flag = train(tiny_model(family), SGD, output="cut", router_aux_loss_coef=0.3, **cut)
    assert_matches(folder, SGD, by_flag, theirs)


def test_the_padding_row_is_not_looked_up_into_a_gradient(tiny_model, train, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "padded")
    tiny_models.edit_json(folder / "config.json", pad_token_id=7)
    rows = [{"input_ids": [7, 1, 7, 7, 2, 7]}]
    theirs = train_with_pytorch(load_model(folder), rows, SGD)
    assert_matches(folder, SGD, train(folder, SGD, rows), theirs)


@pytest.mark.parametrize(("ranks", "count"), [(2, 5), (3, 1)])
def test_evaluation_takes_each_row_once(tiny_model, train, tmp_path, ranks, count):
    rows = unequal_rows(count, longest=200, seed=1)
    held_out = write_json_lines(tmp_path / "eval.jsonl", rows)
    folder = tiny_model("qwen3")
    ours = train(folder, ADAMW, strategy="fsdp", ranks=ranks, eval_data=held_out, eval_every=4)
    assert [step["step"] for step in ours.metrics if "eval_loss" in step] == [4, 8, 10]
    expected = mean_loss(load_model(tmp_path / "out"), rows).item()
    assert ours.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert_matches(folder, ADAMW, ours)


@pytest.mark.parametrize(
    ("family", "recipe", "values"),
    [
        ("llama", ADAMW, {"strategy": "zero3", "ranks": 3}),
        ("gemma3", SGD, {"strategy": "fsdp", "ranks": 2}),
        ("gpt2", SGD, {"strategy": "fsdp", "ranks": 2, "recompute": True}),
        ("qwen3", SGD, {"strategy": "zero2", "ranks": 5, "lora_targets": "v_proj,up_proj"}),
        ("qwen2", SGD, {"strategy": "ddp", "ranks": 2, "micro_batch_size": 1}),
    ],
)
def test_lora_matches_peft(tiny_model, train, tmp_path, family, recipe, values):
    folder, values = tiny_model(family), values | {"lora_rank": 3, "lora_alpha": 5}
    start = train(folder, Recipe(lr=0, steps=1), output="start", **values).weights
    model = peft.PeftModel.from_pretrained(
        load_model(folder), tmp_path / "start", is_trainable=True
    )
    theirs = train_with_pytorch(model.eval(), ROWS, recipe)
    ours = train(folder, recipe, **values)
    assert_same_metrics(ours, theirs)
    assert update_error(start, ours.weights, peft.get_peft_model_state_dict(model)) < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "gemma4_small", "gpt2", "qwen3", "qwen3_5"])
def test_bf16_is_about_as_close_to_f32_as_autocast(tiny_model, train, family):
    folder = tiny_model(family)
    exact = pytorch_outcome(folder, SGD)
    theirs = train_with_pytorch(load_model(folder), ROWS, SGD, autocast=True)
    ours = train(folder, SGD, precision="bf16", strategy="fsdp", ranks=2)
    # These two magnify rounding, so that autocast's own norms are up to 9% off.
    is_touchy = family in ("gemma4_small", "qwen3_5")
    assert_same_metrics(ours, exact, loss=5e-3, grad_norm=0.1 if is_touchy else 3e-2)
    start = weights_of(load_model(folder))
    rounded = {name: weight.bfloat16().float() for name, weight in theirs.weights.items()}
    their_error = update_error(start, rounded, exact.weights)
    assert update_error(start, ours.weights, exact.weights) < 1.5 * their_error


def test_updates_too_small_for_bf16_add_up(tiny_model, train, tmp_path):
    # bf16's spacing is 1/256 or more from 0.5 on, and Adam moves a weight by about lr.
    folder, name = tiny_model("llama-bf16"), "model.norm.weight"
    recipe = Recipe(lr=2e-4, steps=40, schedule="constant", warmup_steps=0)
    ours = train(folder, recipe, ROWS[:1], precision="bf16")
    start = load_file(folder / "model.safetensors")[name].float()
    assert (ours.weights[name] != start)[start > 0.5].float().mean() > 0.5


def test_training_from_scratch_needs_only_a_config(tiny_model, train, tmp_path):
    (tmp_path / "config").mkdir()
    shutil.copy(tiny_model("llama") / "config.json", tmp_path / "config")
    recipe = Recipe(lr=3e-3, steps=30, batch_size=2)
    alone, cut = [
        train(tmp_path / "config", recipe, ROWS[:2], str(ranks), from_scratch=True, ranks=ranks)
        for ranks in (1, 3)
    ]
    assert_same_metrics(cut, alone, loss=1e-3, grad_norm=1e-2)
    assert alone.metrics[-1]["loss"] < alone.metrics[0]["loss"] / 2


def test_the_default_model_matches(smollm2, train):
    tokenizer = tiny_models.transformers.AutoTokenizer.from_pretrained(smollm2)
    exchanges = [("Name a colour.", "Green."), ("What is 2 + 3?", "It is 5, as you know.")]
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        for question, reply in exchanges
    ]
    rows = [{"input_ids": tokenizer.apply_chat_template(chat)["input_ids"]} for chat in chats]
    recipe = Recipe("sgd", lr=0.01, steps=2, warmup_steps=0)
    theirs = train_with_pytorch(load_model(smollm2), rows, recipe)
    assert_matches(smollm2, recipe, train(smollm2, recipe, rows, strategy="fsdp", ranks=2), theirs)
