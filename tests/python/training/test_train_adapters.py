"""Adapters of every kind train as in PEFT, from the start or from an adapter that PEFT saved."""

import json
import shutil

import peft as older_peft
import pytest
import torch
from safetensors.torch import load_file

import tiny_configs
import tiny_models
import tiny_variants
from peft_versions import STACKS, TABLES, load_base, save_tuned
from program import flags, report, run, write_json_lines
from small_runs import contents_of
from test_adapter import WEIGHTS
from test_adapter_files import CUE, END, ids_by, pair  # noqa: F401
from test_adapter_kinds import assert_runs_as, save_kind
from test_checkpoint_forms import assert_runs_like, save_multimodal
from test_train_export import assert_same_distribution
from training_reference import (
    ADAMW,
    SGD,
    Recipe,
    assert_same_metrics,
    load_model,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
    update_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ROWS = unequal_rows(longest=30)
IDLE = Recipe(lr=0, steps=1)
CUTS = [{}, {"ranks": 3, "strategy": "fsdp"}]
SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"

NEW = {
    "experts": ("qwen3_moe", {}),
    "experts, routers and dense layers": ("qwen3_moe-options", {"lora_targets": SEVEN + ",gate"}),
    "shared expert and DeltaNet": ("qwen3_5_moe", {}),
    "gates and ups": ("qwen3_5_moe", {"lora_targets": "gate_up_proj"}),
    "fused projections": ("phi3", {}),
    "fused DeltaNet": ("qwen3_next", {}),
    "renamed experts and routers": ("mixtral", {"lora_targets": SEVEN + ",gate"}),
    "norms across heads": ("olmo2", {}),
    "interleaved experts": ("gpt_oss", {"lora_targets": SEVEN + ",router"}),
    "saved interleaved experts": ("gpt_oss", {"lora_save_modules": "mlp"}),
    "layer inputs and shared keys": ("gemma4_small", {}),
    "experts beside an MLP": ("gemma4_moe", {}),
    "routers that are modules": ("gemma4_moe", {"lora_targets": "proj,q_proj"}),
    "streams": ("qwen4", {}),
    "n-grams": ("qwen4-ngrams", {}),
    "tied tables": ("gemma3", {"lora_targets": "embed_tokens,lm_head"}),
    "own tables": ("mistral", {"lora_targets": "embed_tokens,lm_head,v_proj"}),
    "saved tables": ("llama", {"lora_save_modules": "embed_tokens,lm_head,norm"}),
    "saved head": ("gpt2", {"lora_targets": "wte,c_fc", "lora_save_modules": "lm_head,c_attn"}),
    "saved projection": ("qwen2", {"lora_save_modules": "k_proj,input_layernorm"}),
    "saved experts": ("qwen3_moe", {"lora_targets": "q_proj", "lora_save_modules": "mlp"}),
}
CONTINUED = [
    "experts and routers",
    "downs of rank one",
    "interleaved experts",
    "tied tables",
    "saved embedding",
    "saved and tied",
    "more saved tokens",
    "more adapted tokens",
]


@pytest.fixture
def data(tmp_path):
    return write_json_lines(tmp_path / "rows.jsonl", ROWS)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def assert_trains_as_in_peft(peft, model, start, train, recipe, vocabulary=None):
    """`train(name, **cut)` trains from what `start` holds, and returns its folder and outcome."""

    def load(folder):
        base = load_base(model, vocabulary)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()

    def trained_weights(tuned):
        return {name: p.detach().clone() for name, p in tuned.named_parameters() if p.requires_grad}

    reference = load(start)
    before = trained_weights(reference)
    theirs = train_with_pytorch(reference, ROWS, recipe)
    for index, cut in enumerate(CUTS):
        output, ours = train(f"out-{index}", **cut)
        assert_same_metrics(ours, theirs)
        loaded = load(output)
        assert update_error(before, trained_weights(loaded), trained_weights(reference)) < 1e-3
    assert_runs_as(loaded, model, adapter=output)
    return output


@pytest.mark.parametrize("kind", NEW)
def test_a_new_adapter_follows_peft(current_peft, tiny_model, data, tmp_path, kind):
    variant, values = NEW[kind]
    model = tiny_model(variant)

    # The gradient of GPT-2's keys' bias is zero but for rounding, which Adam would magnify.
    usual = SGD if variant == "gpt2" else ADAMW

    def train(name, recipe=usual, **cut):
        options = values | cut | {"lora_rank": 3, "lora_alpha": 5}
        return tmp_path / name, train_with_shardlm(model, data, tmp_path / name, recipe, **options)

    start, _ = train("start", IDLE)
    assert_runs_as(load_model(model), model, adapter=start)
    assert_trains_as_in_peft(current_peft, model, start, train, usual)


@pytest.mark.parametrize("kind", CONTINUED)
def test_an_adapter_of_pefts_goes_on_as_in_peft(current_peft, tiny_model, data, tmp_path, kind):
    start = tmp_path / "start"
    model, tuned = save_kind(current_peft, tiny_model, kind, start)

    def train(name, **cut):
        output = tmp_path / name
        return output, train_with_shardlm(None, data, output, SGD, adapter=start, **cut)

    vocabulary = tuned.config.vocab_size
    output = assert_trains_as_in_peft(current_peft, model, start, train, SGD, vocabulary)
    kept = {key: value for key, value in config_of(start).items() if key != "revision"}
    assert config_of(output) | {"peft_version": kept["peft_version"]} == kept


def test_an_older_pefts_experts_are_saved_for_the_current_one(request, data, tmp_path):
    square = tiny_variants.Variant(tiny_configs.qwen3_moe(moe_intermediate_size=32))
    model, start = tiny_models.save(square, tmp_path / "model"), tmp_path / "start"
    older = save_tuned(older_peft, load_model(model), start, target_parameters=STACKS[:1])
    output, ids = tmp_path / "out", torch.tensor([tiny_models.prompt_ids(9)])
    expected = older(ids).logits
    train_with_shardlm(model, data, output, IDLE, adapter=start)
    current = request.getfixturevalue("current_peft").PeftModel.from_pretrained
    torch.testing.assert_close(current(load_model(model), output)(ids).logits, expected)
    assert_runs_as(older, model, adapter=output)


def test_factors_start_as_in_peft(current_peft, tiny_model, data, tmp_path):
    model, values = tiny_model("qwen3_moe"), {"lora_targets": "embed_tokens,gate_up_proj,down_proj"}
    ours = train_with_shardlm(model, data, tmp_path / "out", IDLE, lora_rank=16, **values).weights
    config = current_peft.LoraConfig(r=16, target_modules=TABLES[:1], target_parameters=STACKS)
    tuned = current_peft.get_peft_model(load_model(model), config)
    theirs = current_peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert_same_distribution(ours[name], theirs[name])


def test_the_adapters_tokenizer_reads_the_rows_and_is_kept(pair, tmp_path):  # noqa: F811
    adapter, output = pair[1], tmp_path / "out"
    data = write_json_lines(tmp_path / "rows.jsonl", [{"text": "a" + CUE}])
    options = {"adapter": adapter, "data": data, "raw_text": True}
    [step] = map(
        json.loads, run("train", *flags(output=output, json=True, **options)).stdout.splitlines()
    )
    ids = ids_by(adapter, "a" + CUE + END)
    assert step["tokens"] == len(ids)
    assert report("train", dry_run=True, **options)["tokens"] == len(ids)
    assert ids_by(output, "a" + CUE + END) == ids
    assert json.loads((output / "tokenizer_config.json").read_text())["eos_token"] == END
    assert (output / "chat_template.jinja").read_text() == (
        pair[0] / "chat_template.jinja"
    ).read_text()


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_moe"])
def test_peft_loads_what_is_trained_on_a_multimodal_model(current_peft, data, tmp_path, model_type):
    base, output = tmp_path / "base", tmp_path / "out"
    save_multimodal(base, model_type)
    options = {"lora_rank": 2, "lora_save_modules": "lm_head,norm"}
    train_with_shardlm(base, data, output, Recipe(lr=1e-2, steps=4), **options)
    tuned = current_peft.AutoPeftModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    assert_runs_like(tuned, base, adapter=output)


@pytest.mark.parametrize("base", ["q4", "Q4_K_M"])
def test_a_quantized_base_has_the_loss_that_it_has_in_inference(gguf_model, tmp_path, base):
    model, start = gguf_model("llama"), tmp_path / "start"
    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    save_tuned(older_peft, load_model(model.folder), start, lora_alpha=30, **options)
    chosen = (
        {"model": model.folder, "weights": base}
        if base == "q4"
        else {"model": model.quantized(base)}
    )
    (tmp_path / "text").write_text("The ranks add their rows in one order.")
    ids = ids_by(model.folder, (tmp_path / "text").read_text())
    data = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": ids}])
    job = flags(
        adapter=start, data=data, output=tmp_path / "out", steps=3, lr=1e-3, json=True, **chosen
    )
    steps = [json.loads(line) for line in run("train", *job).stdout.splitlines()]
    plain, before, after = (
        report("perplexity", adapter=each, text=tmp_path / "text", **chosen)["loss"]
        for each in (None, start, tmp_path / "out")
    )
    assert abs(steps[0]["loss"] - before) < abs(plain - before) / 5
    assert after < steps[-1]["loss"] < before


def refusal(**values):
    result = run("train", *flags(**values))
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_a_resume_knows_its_starting_adapter_by_its_contents(tiny_model, data, tmp_path):
    model, start = tiny_model("llama"), tmp_path / "start"
    save_tuned(older_peft, load_model(model), start, lora_dropout=0.1)
    options = {"data": data, "schedule": "constant", "lr": 1e-2, "adapter": start}
    whole = run("train", *flags(output=tmp_path / "whole", steps=2, **options))
    assert "without dropout" in whole.stderr
    options["output"] = tmp_path / "out"
    assert run("train", *flags(steps=1, **options)).returncode == 0

    options |= {"steps": 2, "resume": True}
    other = shutil.copytree(start, tmp_path / "other")
    tiny_models.edit_json(other / "adapter_config.json", alpha_pattern={"1.self_attn.q_proj": 1})
    assert "--adapter was (checksum" in refusal(**options | {"adapter": other})
    anew = {"adapter": None, "model": model, "lora_rank": 3, "lora_alpha": 5}
    assert "and is now (none)" in refusal(lora_targets="q_proj", **options | anew)

    moved = start.rename(tmp_path / "moved")
    assert run("train", *flags(**options | {"adapter": moved})).returncode == 0
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


@pytest.mark.parametrize("way", ["overwrite", "resume"])
def test_the_adapters_own_folder_is_no_output(tiny_model, data, tmp_path, way):
    adapter = tmp_path / "adapter"
    train_with_shardlm(tiny_model("llama"), data, adapter, IDLE, lora_rank=2)
    before = contents_of(adapter)
    assert "is an input" in refusal(adapter=adapter, output=adapter, data=data, **{way: True})
    assert contents_of(adapter) == before


@pytest.mark.parametrize(
    ("kind", "values", "words"),
    [
        ("DoRA fused", {}, "cannot be trained: use_dora is set"),
        ("positions", {}, "cannot be trained: it adapts the position embedding"),
        ("tied factors", {}, "cannot be trained: with ensure_weight_tying"),
        ("own head", {"lora_rank": 2}, "--adapter has its own ranks"),
        ("own head", {"from_scratch": True}, "--adapter adapts trained weights"),
    ],
)
def test_what_cannot_go_on_is_refused(
    current_peft, tiny_model, data, tmp_path, kind, values, words
):
    save_kind(current_peft, tiny_model, kind, tmp_path / "start")
    assert words in refusal(
        adapter=tmp_path / "start", data=data, output=tmp_path / "out", **values
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"lora_targets": "up_proj"}, "gate_proj and up_proj share an adapter"),
        ({"lora_save_modules": "head"}, 'no module "head"'),
        ({"lora_targets": "q_proj", "lora_save_modules": "self_attn"}, "leaves none to adapt"),
        ({"lora_rank": None, "lora_save_modules": "norm"}, "--lora-save-modules needs --lora-rank"),
    ],
)
def test_modules_that_cannot_be_chosen_are_named(tiny_model, data, values, words):
    options = {"model": tiny_model("qwen3_moe"), "data": data, "dry_run": True, "lora_rank": 2}
    assert words in refusal(**options | values)


def test_plan_counts_the_adapter(current_peft, tiny_model, tmp_path):
    model, tuned = save_kind(current_peft, tiny_model, "more saved tokens", tmp_path)
    planned = report("plan", adapter=tmp_path, strategy="ddp")
    assert planned["trained_parameters"] == tuned.get_nb_trainable_parameters()[0]
    [adapted], [plain] = (report("plan", model=model, adapter=a)["ranks"] for a in (tmp_path, None))
    head_mb = load_file(tmp_path / WEIGHTS)["base_model.model.lm_head.weight"].nbytes / 2**20
    assert adapted["weights_mb"] - plain["weights_mb"] == pytest.approx(head_mb, abs=0.1)
