"""Qwen4's files. The llama.cpp of env/llama.txt lacks it, so transformers is the reference."""

import gguf
import numpy
import pytest
import torch
from safetensors.numpy import load_file

import tiny_configs
from gguf_folders import EXPERTS, HYBRID, WIDE
from gguf_models import export, rewrite, save, tensors_of
from program import flags, generate, report, run, write_json_lines
from test_reference import load, logits_of, mean_divergence, our_logits
from tiny_models import prompt_ids

IDS = [*prompt_ids(60), tiny_configs.NGRAM_EOS, *prompt_ids(60, seed=1)]
TABLE = "per_layer_token_embd.weight"
CONFIG = tiny_configs.ngram_qwen4(
    **WIDE,
    **HYBRID,
    **EXPERTS,
    shared_expert_intermediate_size=256,
    hc_lowrank=32,
    indexer_budget=20,
    indexer_n_heads=11,
    rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.25},
    ple_layer_ids=[3],
    ple_embed_dim=256,
    heads_per_ngram=4,
    seed=5,
)


def save_qwen4(folder, **changes):
    return save("qwen3_5_moe", folder, **CONFIG | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_qwen4(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    return export(tmp_path_factory.mktemp("file") / "model.gguf", model=folder, type="f32")


def assert_runs_as(model, file, tmp_path):
    ours = our_logits(file, "own", IDS, tmp_path)
    torch.testing.assert_close(ours, logits_of(model, IDS), atol=1e-3, rtol=0)


def test_an_export_runs_as_the_folder_does(folder, file, tmp_path):
    assert_runs_as(load(folder), file, tmp_path)


def test_an_export_has_the_names_and_values_of_llama_cpps_converter(folder, file):
    ours, theirs = tensors_of(file), load(folder).model.state_dict()
    projection = theirs["layers.1.self_attn.indexer.index_qk_proj.weight"]
    expected = {
        "blk.1.indexer.q_proj": projection[:-24],
        "blk.1.indexer.k_proj": projection[-24:],
        "blk.1.indexer.k_norm": theirs["layers.1.self_attn.indexer.k_layernorm.weight"] + 1,
        "blk.0.hc_attn_inject": theirs["layers.0.attn_hyper_connection.block_inject_weight.weight"],
        "blk.0.hc_ffn_up": theirs["layers.0.mlp_hyper_connection.input_mix_weight_up.weight"],
        "output_hc_norm": theirs["hyper_connection_mixer.hc_norm.weight"] + 1,
        "blk.2.ple_norm_conv": theirs["layers.2.ple.norm_conv.weight"] + 1,
        "blk.2.ple_conv1d": theirs["layers.2.ple.conv1d.weight"][:, 0],
        "per_layer_token_embd": theirs["layers.2.ple.ple_embedding.ngram_embedding.weight"],
    }
    for name, values in expected.items():
        assert numpy.array_equal(ours[f"{name}.weight"], values), name
    fields = gguf.GGUFReader(file).fields
    multipliers = theirs["layers.2.ple.ple_embedding.layer_multipliers"].tolist()
    # A double would round one of them.
    assert any(int(float(each)) != each for each in multipliers)
    assert fields["qwen4exp.ple.layer_multipliers"].contents() == multipliers
    assert fields["qwen4exp.ple.layers"].contents() == [2]
    assert fields["qwen4exp.attention.compress_ratios"].contents() == [0, 4, 0]


def test_the_matrices_that_read_the_streams_may_be_joined(folder, file, tmp_path):
    own, changed = tensors_of(file), {}
    for inject in (name for name in own if name.endswith("_inject.weight")):
        down, joined = (inject.replace("inject", part) for part in ("down", "down_inject"))
        changed |= {inject: None, down: None, joined: numpy.concatenate([own[down], own[inject]])}
    assert len(changed) == 18
    assert_runs_as(load(folder), rewrite(file, tmp_path / "joined.gguf", changed), tmp_path)


def test_a_quantized_table_is_looked_up_and_saved_as_its_values(folder, file, tmp_path):
    kind, table = gguf.GGMLQuantizationType.Q4_0, tensors_of(file)[TABLE]
    blocks = gguf.quants.quantize(table, kind)
    rounded = rewrite(file, tmp_path / "rounded.gguf", {TABLE: (blocks, table.shape, kind)})
    values = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
    model = load(folder)
    model.model.layers[2].ple.ple_embedding.ngram_embedding.weight.data = values
    assert_runs_as(model, rounded, tmp_path)
    planned_mb = report("plan", model=rounded)["ngram_tables_mb"]
    assert planned_mb == pytest.approx(blocks.nbytes / 2**20, abs=1e-3)
    again = tensors_of(export(tmp_path / "again.gguf", model=rounded, type="f32"))
    assert numpy.array_equal(again[TABLE], values.bfloat16().float())


def test_a_quantized_export_stays_close_and_has_the_same_bits_on_any_cut(folder, tmp_path):
    file = export(tmp_path / "model.gguf", model=folder, type="q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (types[TABLE], types["blk.1.indexer.k_proj.weight"]) == ("Q8_0", "F32")
    exact = logits_of(load(folder), IDS)
    bf16_loss = mean_divergence(exact, logits_of(load(folder, torch.bfloat16), IDS))
    assert mean_divergence(exact, our_logits(file, "own", IDS, tmp_path)) < 3 * bf16_loss
    settings = {"prompt_ids": IDS, "max_tokens": 8, "temperature": 1, "seed": 3}
    assert generate(file, **settings, ranks=3) == generate(file, **settings)


def test_training_a_file_saves_a_folder_that_transformers_loads(folder, file, tmp_path):
    data, output = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": IDS}]), tmp_path / "out"
    result = run("train", *flags(model=file, data=data, output=output, lr=0, precision="f32"))
    assert result.returncode == 0, result.stderr
    assert "model.layers.1.self_attn.indexer.index_qk_proj.weight" in load_file(
        output / "model.safetensors"
    )
    torch.testing.assert_close(
        logits_of(load(output), IDS), logits_of(load(folder), IDS), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("tensors", "changes", "words"),
    [
        ({TABLE: None}, {}, f"lacks {TABLE}"),
        ({TABLE: numpy.zeros((5, 32), numpy.float32)}, {}, f"{TABLE} has shape [5, 32]"),
        ({"blk.1.indexer.k_proj.weight": None}, {}, "lacks blk.1.indexer.k_proj"),
        ({"blk.1.indexer.k_proj.weight": numpy.zeros((24, 256), "f2")}, {}, "different types"),
        ({}, {"qwen4exp.attention.compress_ratios": [0, 0, 0]}, "one positive ratio"),
        ({}, {"qwen4exp.ple.layers": [0, 2]}, "must name one of the layers"),
        ({}, {"qwen4exp.ple.layer_multipliers": [3]}, "needs 3 entries"),
        ({}, {"qwen4exp.ple.head_offsets": [0] * 8}, "consecutive primes"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(file, tensors, changes, words, tmp_path):
    changed = rewrite(file, tmp_path / "changed.gguf", tensors, **changes)
    result = run("generate", *flags(model=changed, prompt_ids=[1], max_tokens=1))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"output_gate_type": "silu"}, "output_gate_type"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"indexer_compress_ratio": 1}, "indexer_compress_ratio above 1"),
        ({"ple_layer_ids": [1, 3]}, "one layer in ple_layer_ids"),
        ({"ple_embed_dim": 128}, "ple_embed_dim of the hidden size"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_not_exported(changes, words, tmp_path):
    model = save_qwen4(tmp_path / "model", **changes)
    result = run("export", *flags(model=model, output=tmp_path / "model.gguf"))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "model.gguf").exists()
