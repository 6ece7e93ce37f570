"""Files from llama.cpp's quantizer, against transformers on the same values."""

import gguf
import numpy
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file

import llama_cpp
from gguf_folders import MODELS, export
from gguf_models import dequantized, rewrite, tensors_of
from program import BIN, flags, generate, generate_with_counts, report, run, write_json_lines
from test_reference import load, logits_of, mean_divergence, our_logits
from test_speculation import add_head
from tiny_models import prompt_ids

IDS = prompt_ids(70)
# Each type's number, the columns and bytes of a block, and where its f16 scales are.
BLOCKS = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "IQ2_XXS": (16, 256, 66, [0]),
    "IQ2_XS": (17, 256, 74, [0]),
    "IQ3_XXS": (18, 256, 98, [0]),
    "IQ4_NL": (20, 32, 18, [0]),
    "IQ3_S": (21, 256, 110, [0]),
    "IQ2_S": (22, 256, 82, [0]),
    "IQ4_XS": (23, 256, 136, [0]),
    "MXFP4": (39, 32, 17, []),
}
# Another type for each kind of matrix, so that those which share an input differ.
MIXED = tuple(
    word
    for choice in [
        "attn_q=q5_k",
        "attn_k=iq4_xs",
        "attn_v=q8_0",
        "attn_output=q3_k",
        "attn_gate=q5_1",
        "ssm_out=q4_k",
        "ffn_gate=q4_1",
        "ffn_up=iq4_nl",
        "ffn_down=q6_k",
    ]
    for word in ("--tensor-type", choice)
)
SAMPLING = {"temperature": 1, "top_k": 0, "seed": 11, "ignore_eos": True, "max_tokens": 8}


@pytest.mark.parametrize("kind", BLOCKS)
def test_any_bytes_of_a_type_stand_for_what_they_do_in_llama_cpp(kind, gguf_model, tmp_path):
    number, columns, size, scales = BLOCKS[kind]
    random = numpy.random.default_rng(number)
    # So many that every entry of a codebook comes up.
    blocks = random.integers(0, 256, (416 * 256 // columns, size), numpy.uint8)
    for offset in scales:
        blocks[:, offset + 1] &= 0xBF
    if kind == "MXFP4":
        blocks[:, 0] %= 200
    tensors = {"token_embd.weight": (blocks, (416, 256), number)}
    file = rewrite(gguf_model("llama").file, tmp_path / "random.gguf", tensors)
    ours = tensors_of(export(tmp_path / "ours.gguf", model=file, type="f32"))
    assert numpy.array_equal(ours["token_embd.weight"], dequantized(file)["token_embd.weight"])


@pytest.mark.parametrize("name", MODELS)
def test_a_file_of_mixed_types_runs_as_its_values_do_in_transformers(name, gguf_model, tmp_path):
    file = gguf_model(name).quantized("Q4_K_M", *MIXED)
    expected = logits_of(gguf_model(name).with_values_of(file), IDS)
    torch.testing.assert_close(our_logits(file, "f32", IDS, tmp_path), expected, atol=1e-3, rtol=0)
    # Rounded inputs lose far less than the file did.
    files_loss = mean_divergence(logits_of(load(gguf_model(name).folder), IDS), expected)
    assert mean_divergence(expected, our_logits(file, "own", IDS, tmp_path)) < files_loss / 10


def test_f16_weights_are_not_rounded_again(gguf_model, tmp_path):
    file = gguf_model("qwen3_5").quantized("F16")
    expected = logits_of(gguf_model("qwen3_5").with_values_of(file), IDS)
    torch.testing.assert_close(our_logits(file, "own", IDS, tmp_path), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q2_K", "Q6_K", "IQ4_XS"])
def test_weights_take_about_the_files_size_and_a_plan_needs_only_its_header(
    kind, gguf_model, tmp_path
):
    file = gguf_model("llama3").quantized(kind)
    reader = gguf.GGUFReader(file)
    (tmp_path / "header.gguf").write_bytes(file.read_bytes()[: reader.data_offset])
    plan = report("plan", model=tmp_path / "header.gguf")
    assert plan["weights"] == kind.lower()
    stored_mb = sum(tensor.n_bytes for tensor in reader.tensors) / 2**20
    assert plan["ranks"][0]["weights_mb"] == pytest.approx(stored_mb, rel=0.02)
    on_gpu = report("plan", model=tmp_path / "header.gguf", device="cuda")
    assert on_gpu["ranks"][0]["weights_mb"] == plan["ranks"][0]["weights_mb"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3_5_moe"])
def test_the_bits_are_the_same_on_any_cut(name, gguf_model, tmp_path):
    file = gguf_model(name).quantized("Q4_K_M", *MIXED)
    rows = [{"prompt_ids": prompt_ids(length)} for length in (1, 2, 63, 300)]
    options = SAMPLING | {"input": write_json_lines(tmp_path / "prompts.jsonl", rows)}
    expected = generate(file, threads=1, **options)
    cached = {"ranks": 2, "weight_cache": tmp_path / "cache"}
    for cut in ({"threads": 3}, {"split": [0.01, 2, 1]}, {"ranks": 4, "stages": 2}, cached, cached):
        assert generate(file, **options, **cut) == expected, cut
    assert generate(file, prompt_ids=rows[0]["prompt_ids"], **SAMPLING) == expected[:1]


def test_a_model_in_parts_is_the_same_model(gguf_model, tmp_path):
    file = gguf_model("llama3").quantized("Q8_0")
    llama_cpp.call("llama-gguf-split", "--split-max-tensors", 8, file, tmp_path / "part")
    first, second, third = sorted(tmp_path.glob("part-*"))
    options = SAMPLING | {"prompt": "The ranks"}
    assert generate(first, **options) == generate(file, **options)
    assert f"give the first, {first.name}" in run("plan", "--model", second).stderr
    third.unlink()
    assert f"{third}: no such file" in run("plan", "--model", first).stderr


def test_tensors_that_the_converter_joins_are_taken_apart(gguf_model, tmp_path):
    file = gguf_model("qwen3_5_moe").file
    stored, changes = tensors_of(file), {}
    for layer, whole, *parts in (
        (0, "attn_qkv_gate", "attn_qkv", "attn_gate"),
        (0, "ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        (1, "attn_qkv", "attn_q", "attn_k", "attn_v"),
        (2, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ):
        names = [f"blk.{layer}.{part}.weight" for part in parts]
        changes |= dict.fromkeys(names)
        changes[f"blk.{layer}.{whole}.weight"] = numpy.concatenate([stored[n] for n in names], -2)
    joined = rewrite(file, tmp_path / "joined.gguf", changes)
    options = SAMPLING | {"prompt_ids": IDS}
    assert generate(joined, ranks=2, **options) == generate(file, **options)


def test_a_files_prediction_head_drafts_as_the_folders_does(gguf_model, tmp_path):
    add_head(gguf_model("qwen3_5").folder, tmp_path / "model")
    own = load_file(tmp_path / "model/model.safetensors")
    modules = {"fc": "nextn.eh_proj", "norm": "nextn.shared_head_norm"}
    modules |= {"pre_fc_norm_embedding": "nextn.enorm", "pre_fc_norm_hidden": "nextn.hnorm"}
    modules |= {f"layers.0.mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")}
    for each in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm"):
        modules[f"layers.0.self_attn.{each}"] = f"attn_{each.removesuffix('_proj')}"
    modules["layers.0.self_attn.o_proj"] = "attn_output"
    modules["layers.0.input_layernorm"] = "attn_norm"
    modules["layers.0.post_attention_layernorm"] = "post_attention_norm"
    tensors = {
        f"blk.3.{theirs}.weight": own[f"mtp.{ours}.weight"] + ("norm" in ours)
        for ours, theirs in modules.items()
    }
    counts = {"qwen35__block_count": 4, "qwen35__nextn_predict_layers": 1}
    file = rewrite(gguf_model("qwen3_5").file, tmp_path / "head.gguf", tensors, **counts)

    def drafts(model):
        arguments = [model, "f32", ",".join(map(str, IDS)), tmp_path / "logits", "head=5,6"]
        assert run(*arguments, program=BIN / "infer_tool").returncode == 0
        return numpy.fromfile(tmp_path / "logits", numpy.float32)

    assert drafts(file) == pytest.approx(drafts(tmp_path / "model"), abs=1e-3)
    rounded = llama_cpp.quantize(file, tmp_path / "rounded.gguf", "Q8_0")
    options = SAMPLING | {"prompt_ids": IDS}
    assert generate(rounded, **options) == generate(rounded, draft="off", **options)
    assert "prediction head" not in run("generate", *flags(model=rounded, **options)).stderr


def test_a_file_drafts_for_another(gguf_model):
    model = gguf_model("qwen3")
    options = {"prompt_ids": IDS, "max_tokens": 40, "ignore_eos": True}
    [plain] = generate(model.file, draft="off", **options)
    [drafted] = generate_with_counts(model.file, draft=model.quantized("Q8_0"), **options)
    assert drafted["logprobs"] == plain["logprobs"]


def test_an_adapter_runs_beside_a_quantized_file(gguf_model, tmp_path):
    model = gguf_model("qwen3_5")
    file = model.quantized("Q4_K_M", *MIXED)
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(model.with_values_of(file), config)
    tuned.save_pretrained(tmp_path / "adapter")
    options = SAMPLING | {"prompt_ids": IDS, "adapter": tmp_path / "adapter"}
    [result] = generate(file, **options)
    tokens = result["token_ids"]

    def distance():
        expected = logits_of(tuned, IDS + tokens[:-1])[len(IDS) - 1 :].log_softmax(-1)
        return (expected[range(8), tokens] - torch.tensor(result["logprobs"])).abs().mean()

    with tuned.disable_adapter():
        adapters_effect = distance()
    assert distance() < adapters_effect / 10
    assert generate(file, ranks=3, **options) == [result]


def test_training_from_a_file_saves_a_folder_that_transformers_runs(gguf_model, tmp_path):
    model = gguf_model("llama3")
    (tmp_path / "data.txt").write_text("The ranks add their rows in one order.")
    options = {"data": tmp_path / "data.txt", "steps": 1, "lr": 1e-9}
    result = run("train", *flags(model=model.file, output=tmp_path / "tuned", **options))
    assert result.returncode == 0, result.stderr
    expected = logits_of(load(model.folder), IDS)
    torch.testing.assert_close(
        logits_of(load(tmp_path / "tuned"), IDS), expected, atol=1e-3, rtol=0
    )
    options = SAMPLING | {"prompt": "It's 12345 tokens"}
    tuned, base = (generate(each, **options)[0] for each in (tmp_path / "tuned", model.folder))
    assert (tuned["prompt_ids"], tuned["text"]) == (base["prompt_ids"], base["text"])
