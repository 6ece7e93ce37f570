"""Adapters on experts, on the embedding and the head, with whole modules, and DoRA's."""

import shutil

import peft as older_peft
import pytest
import torch
from safetensors.torch import load_file

import tiny_configs
import tiny_models
import tiny_variants
from gguf_folders import export
from peft_versions import STACKS, TABLES, edit_adapter, load_base, save_tuned
from program import generate, write_json_lines
from test_adapter import PROMPT, WEIGHTS, logprobs_of, merge, refusal, reply
from tiny_models import edit_json, prompt_ids
from training_reference import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

TIED = {"ensure_weight_tying": True}
DORA = {"use_dora": True, "target_modules": "all-linear"}
MORE, FEWER = tiny_configs.VOCABULARY + 9, tiny_configs.VOCABULARY - 1

KINDS = {
    "experts and routers": ("qwen3_moe", {"target_modules": "all-linear"}),
    "experts beside dense layers": ("qwen3_moe-options", {"target_modules": "all-linear"}),
    "experts and DeltaNet": (
        "qwen3_5_moe",
        {"target_modules": "all-linear", "target_parameters": STACKS, "use_rslora": True},
    ),
    "gates and ups": ("qwen3_5_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "downs of rank one": (
        "qwen3_moe",
        {"target_parameters": STACKS[1:], "rank_pattern": {"experts.down_proj": 1}},
    ),
    "interleaved experts": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "saved interleaved experts": ("gpt_oss", {"modules_to_save": ["mlp"]}),
    "layer inputs": ("gemma4_small", {"target_modules": "all-linear"}),
    "experts beside an MLP": (
        "gemma4_moe",
        {"target_modules": "all-linear", "target_parameters": ["experts.gate_up_proj"]},
    ),
    "tied tables": ("llama", {"target_modules": TABLES}),
    "tied factors": ("llama", {"target_modules": ["embed_tokens"]} | TIED),
    "scaled embedding": ("gemma3", {"target_modules": ["embed_tokens", "q_proj"]}),
    "own head": ("mistral", {"target_modules": ["lm_head"]}),
    "positions": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "saved tables": ("llama", {"modules_to_save": TABLES}),
    "saved embedding": ("gemma3", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved head": ("llama", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "saved and tied": ("llama", {"modules_to_save": ["embed_tokens"]} | TIED),
    "saved fused": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["attn", "wpe"]}),
    "saved mixture": ("qwen3_5_moe", {"modules_to_save": ["mlp", "linear_attn"]}),
    "more tokens": ("llama", {"vocabulary": MORE}),
    "more saved tokens": ("llama", {"vocabulary": MORE, "modules_to_save": ["lm_head"]}),
    "more adapted tokens": ("mistral", {"vocabulary": MORE, "target_modules": TABLES}),
    "fewer tokens": ("mistral", {"vocabulary": FEWER, "target_modules": ["embed_tokens"]}),
    "DoRA with biases": ("llama-biases", DORA),
    "DoRA fused": ("gpt2", DORA),
    "DoRA hybrid": ("qwen3_5_moe", DORA),
    "DoRA tables": ("gemma3", DORA | {"target_modules": TABLES}),
}


def save_kind(peft, tiny_model, kind, folder):
    """Returns the base's folder, and PEFT's model."""
    variant, options = KINDS[kind]
    options, model = dict(options), tiny_model(variant)
    base = load_base(model, options.pop("vocabulary", None))
    return model, save_tuned(peft, base, folder, **options)


def assert_runs_as(reference, model, **values):
    ours = reply(model, **values)
    assert ours["logprobs"] == pytest.approx(logprobs_of(reference, ours["token_ids"]), abs=1e-4)
    return ours


@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_and_merges_as_in_peft(current_peft, tiny_model, tmp_path, kind):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    model, reference = save_kind(current_peft, tiny_model, kind, adapter)
    ours = assert_runs_as(reference, model, adapter=adapter)
    assert ours["logprobs"] != pytest.approx(reply(model)["logprobs"], abs=1e-3)

    assert merge(model=model, adapter=adapter, output=merged).returncode == 0
    ids = torch.tensor([[*PROMPT, reference.config.vocab_size - 1]])
    torch.testing.assert_close(
        load_model(merged)(ids).logits, reference(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["experts and DeltaNet", "downs of rank one", "DoRA tables"])
def test_an_older_pefts_files_are_read_too(tiny_model, tmp_path, kind):
    model, reference = save_kind(older_peft, tiny_model, kind, tmp_path)
    assert_runs_as(reference, model, adapter=tmp_path)


def test_an_older_peft_saves_every_module_whose_name_ends_so(tiny_model, tmp_path):
    model = tiny_model("llama")
    reference = save_tuned(older_peft, load_model(model), tmp_path, modules_to_save=["norm"])
    assert any("input_layernorm" in name for name in load_file(tmp_path / WEIGHTS))
    assert_runs_as(reference, model, adapter=tmp_path)


@pytest.mark.parametrize("is_current", [False, True])
def test_the_version_tells_the_factors_of_square_stacks_apart(request, tmp_path, is_current):
    peft = request.getfixturevalue("current_peft") if is_current else older_peft
    square = tiny_variants.Variant(tiny_configs.qwen3_moe(moe_intermediate_size=32))
    model, adapter = tiny_models.save(square, tmp_path / "model"), tmp_path / "adapter"
    reference = save_tuned(peft, load_model(model), adapter, target_parameters=STACKS[:1])
    assert_runs_as(reference, model, adapter=adapter)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("experts and DeltaNet", "q4"),
        ("tied tables", "q8"),
        ("more saved tokens", "bf16"),
        ("DoRA tables", "bf16"),
        ("DoRA fused", "q6"),
    ],
)
def test_no_cut_or_cache_changes_a_bit(current_peft, tiny_model, tmp_path, kind, weights):
    model, _ = save_kind(current_peft, tiny_model, kind, tmp_path / "adapter")
    rows = [{"prompt_ids": ids} for ids in (PROMPT, prompt_ids(300))]
    batch = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "max_tokens": 6}
    common = {"adapter": tmp_path / "adapter", "weights": weights}
    expected = generate(model, threads=1, **batch, **common)
    assert generate(model, split=[3, 0.001, 2], **batch, **common) == expected
    assert generate(model, ranks=3, stages=2, **batch, **common) == expected
    for _ in range(2):
        assert reply(model, weight_cache=tmp_path / "cache", **common) == expected[0]


def test_ranks_that_each_have_part_of_the_vocabulary(current_peft, tiny_model, tmp_path):
    model = tiny_model("llama-deep")
    reference = save_tuned(current_peft, load_model(model), tmp_path, target_modules=TABLES)
    asked = {"adapter": tmp_path, "prompt_ids": [5, 700, 1800, 1200], "max_tokens": 1}
    [ours] = generate(model, ranks=3, temperature=0, **asked)
    assert generate(model, temperature=0, **asked) == [ours]
    logits = reference(torch.tensor([asked["prompt_ids"]])).logits[0, -1]
    assert ours["logprobs"] == pytest.approx([logits.log_softmax(-1).max().item()], abs=1e-4)


@pytest.mark.parametrize("weights", ["bf16", "q4"])
def test_idle_factors_on_the_tables_change_no_bit(tiny_model, tmp_path, weights):
    model = tiny_model("llama")
    save_tuned(older_peft, load_model(model), tmp_path, target_modules=TABLES)
    edit_adapter(tmp_path, lambda old: {n: 0 * t for n, t in old.items() if ".lora_" in n})
    assert reply(model, adapter=tmp_path, weights=weights) == reply(model, weights=weights)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": TABLES, "modules_to_save": ["k_proj"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("qwen3_5", DORA | {"lora_alpha": 50}),
        ("qwen3_moe", {"target_parameters": STACKS, "lora_alpha": 50}),
    ],
)
def test_it_runs_on_a_gguf_file_and_exports_to_one(
    current_peft, gguf_model, tmp_path, name, options
):
    model, adapter = gguf_model(name), tmp_path / "adapter"
    file = model.quantized("Q4_K_M")
    reference = save_tuned(current_peft, model.with_values_of(file), adapter, **options)
    ours = reply(file, adapter=adapter)
    assert reply(file, adapter=adapter, ranks=3) == ours

    def distance():
        expected = torch.tensor(logprobs_of(reference, ours["token_ids"]))
        return (expected - torch.tensor(ours["logprobs"])).abs().mean()

    with reference.disable_adapter():
        adapters_effect = distance()
    assert distance() < adapters_effect / 5
    assert_runs_as(reference, export(tmp_path / "a.gguf", model=file, adapter=adapter, type="f32"))


def test_saved_weights_round_to_bf16_as_a_merge_does(tiny_model, tmp_path):
    model, adapter, merged = tiny_model("llama-bf16"), tmp_path / "adapter", tmp_path / "merged"
    save_tuned(older_peft, load_model(model), adapter, modules_to_save=["lm_head", "mlp"])
    edit_adapter(adapter, lambda old: {n: 0 * t if ".lora_" in n else t for n, t in old.items()})
    assert merge(model=model, adapter=adapter, output=merged, weights="bf16").returncode == 0
    assert reply(model, adapter=adapter) == reply(merged)


def test_new_tokens_without_their_rows_are_refused(tiny_model, tmp_path):
    model = tiny_model("mistral")
    save_tuned(older_peft, load_base(model, MORE), tmp_path, target_modules=["embed_tokens"])
    assert f"has {MORE} tokens and the model's 211, but the adapter lacks the head's rows" in (
        refusal(model, tmp_path)
    )


def test_a_config_and_tensors_that_disagree_are_named(current_peft, tiny_model, tmp_path):
    model, saved = tiny_model("qwen3_moe"), tmp_path / "saved"
    options = {"target_parameters": STACKS, "modules_to_save": ["lm_head"]}
    save_tuned(current_peft, load_model(model), saved, **options)
    for index, (changes, words) in enumerate(
        [
            ({"modules_to_save": ["lm_head", "k_norm"]}, "lacks model.layers.0.self_attn.k_norm"),
            ({"target_parameters": None}, "experts.base_layer.lora_A.weight, but the model has no"),
            ({"use_dora": True}, "lacks model.layers.0.self_attn.q_proj.lora_magnitude_vector"),
            ({"rank_pattern": {"gate_up_proj": 2}}, "has shape [21, 64]"),
            ({"modules_to_save": "lm_head"}, "modules_to_save"),
        ]
    ):
        adapter = shutil.copytree(saved, tmp_path / str(index))
        edit_json(adapter / "adapter_config.json", **changes)
        assert words in refusal(model, adapter)

    edit_adapter(saved, lambda old: {n: t / 0 if "lm_head" in n else t for n, t in old.items()})
    assert "lm_head.weight has values that are not finite" in refusal(model, saved)
