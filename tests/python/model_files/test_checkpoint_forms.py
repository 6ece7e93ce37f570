"""The forms that checkpoints come in: stacked experts, multimodal, FP8, and the unusable."""

import itertools
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

import tiny_configs
import tiny_models
from program import flags, generate, run, without_counts, write_json_lines
from tiny_models import edit_json, edit_tensors, prompt_ids
from training_reference import (
    ADAMW,
    assert_same_metrics,
    train_with_pytorch,
    train_with_shardlm,
    unequal_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = prompt_ids(20)
OPTIONS = {"prompt_ids": PROMPT, "max_tokens": 5, "temperature": 0}
WEIGHTS = "model.safetensors"


def load(folder, kind=AutoModelForCausalLM):
    model, faults = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not faults["missing_keys"]
    return model


def assert_runs_like(reference, folder, **values):
    [reply] = generate(folder, weights="f32", **OPTIONS | values)
    tokens = reply["token_ids"]
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([PROMPT + tokens]), use_cache=False).logits
    expected = logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
    assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)


def refusal(model):
    result = run("generate", *flags(model=model, **OPTIONS))
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = result.stderr.splitlines()
    return message.replace(str(model), "")


@pytest.fixture
def copy_of(tiny_model, tmp_path):
    return lambda name: shutil.copytree(tiny_model(name), tmp_path / name)


def stack_experts(folder):
    """transformers holds them stacked, and takes them apart as it saves."""
    tensors = load(folder).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    edit_tensors(folder, lambda _: {name: each.clone() for name, each in tensors.items()})


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_stacked_experts_give_the_bits_of_separate_ones(name, tiny_model, copy_of):
    assert any(".experts.1.up_proj" in key for key in load_file(tiny_model(name) / WEIGHTS))
    folder = copy_of(name)
    stack_experts(folder)
    expected = generate(tiny_model(name), weights="q4", **OPTIONS)
    assert generate(folder, weights="q4", ranks=3, **OPTIONS) == expected

    edit_json(folder / "config.json", moe_intermediate_size=48)
    assert "experts.gate_up_proj has shape" in refusal(folder)


def test_mixtral_loads_under_the_names_that_transformers_has_in_memory(tiny_model, copy_of):
    folder = copy_of("mixtral")
    stack_experts(folder)
    assert generate(folder, **OPTIONS) == generate(tiny_model("mixtral"), **OPTIONS)


def test_an_adapter_under_mixtrals_published_names_applies(tiny_model, copy_of, tmp_path):
    merged, factors = copy_of("mixtral"), {}
    tensors = load_file(merged / WEIGHTS)
    for name, weight in tensors.items():
        if name.endswith(("moe.gate.weight", "w1.weight")):
            a, b = torch.randn(2, weight.shape[1]) / 8, torch.randn(weight.shape[0], 2) / 2
            module = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            tensors[name] = weight + b @ a
    edit_tensors(merged, lambda _: {name: each.clone() for name, each in tensors.items()})
    LoraConfig(r=2, lora_alpha=2, target_modules=["gate", "w1"]).save_pretrained(tmp_path / "lora")
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors")
    assert_runs_like(load(merged), tiny_model("mixtral"), adapter=tmp_path / "lora")


QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
GEMMA_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "image_size": 28,
    "patch_size": 14,
}
# Like Google's, the text config leaves the heads, the rope's base and the tying to the defaults.
GEMMA_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 6,
    "vocab_size": tiny_configs.VOCABULARY,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 8,
}
QWEN_VL_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
QWEN_VL_TEXT = {"head_dim": 16, "rope_scaling": QWEN_VL_ROPE}
MULTIMODAL = {
    "mistral3": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": tiny_configs.ministral3(),
        "vision_config": GEMMA_VISION,
    },
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": tiny_configs.llama("qwen3_vl_text", **QWEN_VL_TEXT),
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_vl_moe": {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "text_config": tiny_configs.qwen3_moe(**QWEN_VL_TEXT) | {"model_type": "qwen3_vl_moe_text"},
        "vision_config": QWEN_VISION,
    },
    "gemma3": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": GEMMA_TEXT,
        "vision_config": GEMMA_VISION,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": tiny_configs.gemma4_small(),
        "vision_config": GEMMA_VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "gemma4_unified": {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "text_config": tiny_configs.gemma4("gemma4_unified_text"),
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
        "audio_config": {},
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": tiny_configs.qwen3_5(),
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": tiny_configs.qwen3_5_moe(),
        "vision_config": QWEN_VISION,
    },
}


def save_multimodal(folder, model_type, as_in_memory=False, **changes):
    folder.mkdir(exist_ok=True)
    config_text = json.dumps({"model_type": model_type} | MULTIMODAL[model_type] | changes)
    (folder / "config.json").write_text(config_text)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    tiny_models.randomize(model)
    model.save_pretrained(folder, save_original_format=not as_in_memory)
    (folder / "config.json").write_text(config_text)
    (folder / "generation_config.json").unlink()
    return load(folder, AutoModelForImageTextToText)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3", {}),
        ("gemma3", {"tie_word_embeddings": False}),
        ("gemma3", {"as_in_memory": True}),
        ("gemma4", {}),
        ("gemma4_unified", {}),
        ("gemma4_unified", {"as_in_memory": True}),
        ("mistral3", {}),
        ("mistral3", {"text_config": tiny_configs.llama("mistral"), "tie_word_embeddings": False}),
        ("qwen3_vl", {}),
        ("qwen3_vl_moe", {}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
        ("qwen3_5_moe", {"as_in_memory": True}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_runs(model_type, changes, tmp_path):
    assert_runs_like(save_multimodal(tmp_path, model_type, **changes), tmp_path)


def test_stacks_of_experts_may_be_transposed_as_qwen3_vl_was_published(tmp_path):
    reference = save_multimodal(tmp_path, "qwen3_vl_moe", as_in_memory=True)
    edit_tensors(
        tmp_path,
        lambda saved: saved | {k: v.mT.contiguous() for k, v in saved.items() if ".experts." in k},
    )
    assert_runs_like(reference, tmp_path, ranks=2)


def test_skipped_parts_get_one_notice_and_need_no_shard(tmp_path):
    save_multimodal(tmp_path, "qwen3_5")
    expected = generate(tmp_path, **OPTIONS)
    weight_map = dict.fromkeys(load_file(tmp_path / WEIGHTS), "rest.safetensors")
    (tmp_path / WEIGHTS).rename(tmp_path / "rest.safetensors")
    index = {"weight_map": weight_map | {"mtp.fc.weight": "absent.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    result = run("generate", *flags(model=tmp_path, ranks=2, json=True, **OPTIONS))
    assert [without_counts(json.loads(result.stdout))] == expected
    [notice] = [line for line in result.stderr.splitlines() if "skip" in line]
    assert "prediction head" in notice
    assert "vision tower" in notice


def test_a_layer_too_many_in_the_nested_model_is_refused(tmp_path):
    save_multimodal(tmp_path, "gemma3")
    edit_json(tmp_path / "config.json", text_config=GEMMA_TEXT | {"num_hidden_layers": 5})
    assert "holds language_model.model.layers.5." in refusal(tmp_path)


def test_the_outer_eos_wins_over_the_text_models(tmp_path):
    save_multimodal(tmp_path, "qwen3_5")
    tokens = generate(tmp_path, **OPTIONS)[0]["token_ids"]
    text_config = tiny_configs.qwen3_5(eos_token_id=tokens[0])
    for outer in (None, [tokens[2]]):
        edit_json(tmp_path / "config.json", text_config=text_config, eos_token_id=outer)
        config = json.loads((tmp_path / "config.json").read_text())
        eos = GenerationConfig.from_model_config(config).eos_token_id
        [last] = eos if isinstance(eos, list) else [eos]
        assert generate(tmp_path, **OPTIONS)[0]["token_ids"] == tokens[: tokens.index(last) + 1]


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_moe"])
def test_an_adapter_for_the_whole_model_applies_and_merges(model_type, tmp_path):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    targets = ["q_proj", "in_proj_qkv", "linear_fc1", "layers.0.mlp.shared_expert.up_proj"]
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    reference = get_peft_model(save_multimodal(base, model_type), config)
    reference.save_pretrained(adapter)
    assert_runs_like(reference, base, adapter=adapter)

    result = run("merge", *flags(model=base, adapter=adapter, output=merged))
    assert result.returncode == 0, result.stderr
    assert "vision tower" in result.stderr
    assert_runs_like(reference, merged)
    assert_runs_like(load(merged), merged)


@pytest.mark.parametrize(
    ("model_type", "lora_rank"),
    [
        *itertools.product(
            ["gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_vl"], [None, 2]
        ),
        ("qwen3_vl_moe", None),
    ],
)
def test_transformers_loads_what_is_trained_from_a_multimodal_model(
    model_type, lora_rank, tmp_path
):
    base, output = tmp_path / "base", tmp_path / "output"
    whole = save_multimodal(base, model_type)
    data = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPT}])
    job = {"data": data, "output": output, "steps": 2, "lr": 0.01, "lora_rank": lora_rank}
    result = run("train", *flags(model=base, **job))
    assert result.returncode == 0, result.stderr
    assert "only the text model" in result.stderr
    if lora_rank:
        assert_runs_like(PeftModel.from_pretrained(whole, output), base, adapter=output)
    else:
        assert_runs_like(load(output), output)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl", "qwen3_vl_moe"])
def test_ten_steps_on_the_text_model_are_those_of_the_whole(model_type, tmp_path):
    whole, rows = save_multimodal(tmp_path / "base", model_type), unequal_rows()
    data = write_json_lines(tmp_path / "rows.jsonl", rows)
    ours = train_with_shardlm(tmp_path / "base", data, tmp_path / "output", ADAMW, ranks=2)
    assert_same_metrics(ours, train_with_pytorch(whole, rows, ADAMW))


def test_an_adapter_may_have_factors_for_keys_that_a_layer_never_makes(tiny_model, tmp_path):
    """Older versions of transformers had such projections in Gemma 4's last layers."""
    config = LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)
    reference = get_peft_model(load(tiny_model("gemma4_small")), config)
    reference.save_pretrained(tmp_path)
    factors = load_file(tmp_path / "adapter_model.safetensors")
    unused = {name.replace(".1.", ".4."): each.clone() for name, each in factors.items()}
    assert unused.keys() - factors.keys()
    save_file(unused | factors, tmp_path / "copy.safetensors")
    (tmp_path / "copy.safetensors").replace(tmp_path / "adapter_model.safetensors")
    assert_runs_like(reference, tiny_model("gemma4_small"), adapter=tmp_path)


def quantize(folder, block, scale_dtype=torch.float32):
    """Turns the layers' projections to FP8, and returns all tensors as they then stand in f32."""
    stored, restored = {}, load_file(folder / WEIGHTS)
    for name, tensor in restored.items():
        if "_proj" not in name or tensor.ndim < 2 or "in_proj_a" in name or "in_proj_b" in name:
            stored[name] = tensor
            continue
        largest = torch.nn.functional.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0]
        scales = (largest / 200).to(scale_dtype)
        spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        spread = spread[..., : tensor.shape[-2], : tensor.shape[-1]]
        stored[name] = (tensor / spread).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = scales
        restored[name] = stored[name].float() * spread
    restored = {name: tensor.clone() for name, tensor in restored.items()}
    edit_tensors(folder, lambda _: {name: tensor.clone() for name, tensor in stored.items()})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return restored


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_fp8_weights_are_those_that_transformers_restores(name, copy_of):
    folder = copy_of(name)
    # transformers restores only whole blocks.
    quantize(folder, [4, 4])
    assert_runs_like(load(folder), folder)


@pytest.mark.parametrize(
    ("name", "is_stacked", "scale_dtype"),
    [
        ("qwen3", False, torch.float8_e8m0fnu),
        ("qwen3_moe", True, torch.float32),
        ("qwen3_5_moe", False, torch.bfloat16),
    ],
)
def test_fp8_with_partial_blocks_has_pytorchs_bits(
    name, is_stacked, scale_dtype, copy_of, tmp_path
):
    folder = copy_of(name)
    if is_stacked:
        stack_experts(folder)
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(quantize(folder, [24, 48], scale_dtype), plain / WEIGHTS)
    assert generate(folder, ranks=3, **OPTIONS) == generate(plain, **OPTIONS)


def test_fp8_may_have_one_scale_for_a_matrix_as_in_ministral3(copy_of, tmp_path):
    folder = copy_of("ministral3")
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(quantize(folder, [128, 128]), plain / WEIGHTS)
    edit_tensors(folder, lambda saved: {name: each.squeeze() for name, each in saved.items()})
    edit_json(
        folder / "config.json", **method("fp8", activation_scheme="static", weight_block_size=None)
    )
    assert generate(folder, ranks=3, **OPTIONS) == generate(plain, **OPTIONS)


def test_a_model_trained_from_fp8_is_saved_unquantized(copy_of, tmp_path):
    folder, output = copy_of("llama"), tmp_path / "output"
    quantize(folder, [24, 48])
    data = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPT}])
    result = run("train", *flags(model=folder, data=data, output=output, steps=1))
    assert result.returncode == 0, result.stderr
    assert "quantization_config" not in (output / "config.json").read_text()
    assert_runs_like(load(output), output)


def test_fp8_weights_without_fitting_scales_are_refused(copy_of):
    folder = copy_of("llama")
    quantize(folder, [24, 48])
    scales = "model.layers.0.self_attn.q_proj.weight_scale_inv"
    edit_tensors(folder, lambda saved: saved | {scales: saved[scales][:2].clone()})
    assert f"{scales} has shape [2, 3], but config.json calls for [6, 3]" in refusal(folder)
    edit_tensors(folder, lambda saved: saved | {scales: saved[scales].int()})
    assert "I32, but scales must be" in refusal(folder)
    edit_tensors(folder, lambda saved: {key: saved[key] for key in saved.keys() - {scales}})
    assert f"lack {scales}" in refusal(folder)
    edit_json(folder / "config.json", quantization_config=None)
    assert "no quantization_config" in refusal(folder)


def method(name, **more):
    return {"quantization_config": {"quant_method": name} | more}


UNUSABLE = {
    "AWQ": method("awq", bits=4),
    "GPTQ": method("gptq", bits=4),
    "bitsandbytes": {"quantization_config": {"load_in_4bit": True}},
    "compressed-tensors": method("compressed-tensors"),
    "MXFP4": method("mxfp4"),
    "per-tensor FP8": method("fp8", activation_scheme="static"),
    "MLX": {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}},
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_other_quantizations_are_named_from_the_config_alone(kind, tmp_path):
    config = {"model_type": "qwen3_5"} | MULTIMODAL["qwen3_5"] | UNUSABLE[kind]
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = refusal(tmp_path)
    assert f"quantized with {kind}," in message
    assert "block-scaled FP8 release; --weights q4" in message


def test_gguf_is_recognized_in_a_folder_and_under_any_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF\x03")
    (tmp_path / "sha256-00").write_bytes(b"GGUF\x03")
    assert "name the file itself" in refusal(tmp_path)
    assert "is truncated, within its header" in refusal(tmp_path / "sha256-00")
