"""Gemma 4's options, and what its published files have that an export lacks."""

import shutil

import gguf
import numpy
import pytest
import torch

from gguf_models import export, rewrite, save, tensors_of
from program import flags, generate, report, run
from test_gguf_layouts import IDS, assert_both_run_as
from test_gguf_refusals import refusal
from test_reference import load, logits_of
from tiny_models import edit_json

OPTIONS = {"prompt_ids": IDS, "temperature": 1, "seed": 5, "ignore_eos": True, "max_tokens": 6}
LOCAL, GLOBAL = "sliding_attention", "full_attention"


def ropes(local_factor=1.0):
    whole = {"rope_theta": 500.0, "partial_rotary_factor": 0.6, "factor": 2.0}
    return {
        GLOBAL: whole | {"rope_type": "proportional"},
        LOCAL: {"rope_type": "linear", "rope_theta": 900.0, "factor": local_factor},
    }


def ones(*shape):
    return numpy.ones(shape, numpy.float32)


def test_other_ropes_an_own_head_and_no_cap_run_in_both_programs(tmp_path):
    changes = {"final_logit_softcapping": None, "tie_word_embeddings": False}
    folder = save("gemma4", tmp_path / "model", rope_parameters=ropes(), **changes)
    assert_both_run_as(folder, export(tmp_path / "m.gguf", model=folder, type="f32"), tmp_path)


def test_global_layers_may_have_fewer_heads_and_values_of_their_own(gguf_model, tmp_path):
    file = gguf_model("gemma4").file
    values = {"blk.2.attn_v.weight": tensors_of(file)["blk.2.attn_k.weight"]}
    other = rewrite(file, tmp_path / "m.gguf", values)
    assert generate(other, **OPTIONS) == generate(file, **OPTIONS)


@pytest.mark.parametrize("joins", [False, True])
def test_keys_in_a_layer_that_reads_anothers_are_left_alone(joins, gguf_model, tmp_path):
    file = gguf_model("gemma4_small").file
    stored = tensors_of(file)
    unused = {
        f"blk.4.{name}.weight": stored[f"blk.0.{name}.weight"]
        for name in ("attn_k", "attn_v", "attn_k_norm")
    }
    if joins:
        parts = [f"blk.4.attn_{each}.weight" for each in "qkv"]
        joined = numpy.concatenate([(stored | unused)[name] for name in parts])
        unused |= dict.fromkeys(parts) | {"blk.4.attn_qkv.weight": joined}
    other = rewrite(file, tmp_path / "m.gguf", unused)
    assert generate(other, **OPTIONS) == generate(file, **OPTIONS)


def test_ollamas_file_runs_without_its_towers(gguf_model, tmp_path):
    file = gguf_model("gemma4_moe").file
    towers = ["v.patch_embd.weight", "model.vision_tower.std_bias", "mm.a.fc.bias", "a.blk.0.ln1"]
    changes = dict.fromkeys(towers, ones(4))
    for name, tensor in tensors_of(file).items():
        if "gate_up" in name:
            gate, up = (half.copy() for half in numpy.split(tensor, 2, axis=1))
            changes |= {name: None, name.replace("_up", ""): gate, name.replace("gate_", ""): up}
        elif name.endswith("down_exps.scale"):
            changes |= {name: None, name.replace("down_exps.", "gate_inp.per_expert_"): tensor}
    assert len(changes) == len(towers) + 3 * 5
    other = rewrite(file, tmp_path / "m.gguf", changes, gemma4__vision__block_count=1)
    assert generate(other, ranks=2, **OPTIONS) == generate(file, **OPTIONS)
    notes = run("generate", *flags(model=other, **OPTIONS)).stderr
    assert "audio projector, audio tower, vision tower" in notes


def test_a_large_table_does_not_name_the_files_type_and_a_plan_needs_no_rope(gguf_model, tmp_path):
    file = gguf_model("gemma4_small").quantized("Q8_0")
    rows = 8192
    tables = {
        "token_embd.weight": (numpy.zeros(rows * 8 * 34, numpy.uint8), (rows, 256), 8),
        "per_layer_token_embd.weight": numpy.zeros((rows, 768), numpy.float16),
    }
    other = rewrite(file, tmp_path / "m.gguf", tables)
    (tmp_path / "header").write_bytes(other.read_bytes()[: gguf.GGUFReader(other).data_offset])
    assert report("plan", model=tmp_path / "header")["weights"] == "q8_0"


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_small"])
def test_training_from_a_file_saves_a_folder_that_transformers_runs(name, gguf_model, tmp_path):
    model = gguf_model(name)
    (tmp_path / "data.txt").write_text("The ranks add their rows in one order.")
    options = {"data": tmp_path / "data.txt", "steps": 1, "lr": 1e-9}
    result = run("train", *flags(model=model.file, output=tmp_path / "tuned", **options))
    assert result.returncode == 0, result.stderr
    tuned, base = (logits_of(load(each), IDS) for each in (tmp_path / "tuned", model.folder))
    torch.testing.assert_close(tuned, base, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general__architecture": "gemma4-assistant"}, '"gemma4-assistant", but the supported'),
        ({"gemma4__attention__head_count_kv": [2, 2]}, "each layer needs one entry"),
        ({"gemma4__attention__head_count_kv": [2, 1, 2, 2, 2, 2]}, "one positive size"),
        ({"gemma4__feed_forward_length": [96] * 3 + [288] * 3}, "only be twice as wide"),
        ({"gemma4__attention__shared_kv_layers": 6}, "shared_kv_layers"),
        ({"gemma4__rope__dimension_count_swa": 32}, "only 64 is implemented"),
        ({"tensors": {"rope_freqs.weight": None}}, "rope_freqs.weight does not fit"),
        ({"tensors": {"rope_freqs.weight": 2 * ones(64)}}, "a 1 for each pair"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks blk.1.attn_v.weight"),
        ({"tensors": {"blk.0.attn_output.bias": ones(256)}}, "holds blk.0.attn_output.bias"),
    ],
)
def test_a_file_that_is_not_implemented_is_refused_by_name(changes, words, gguf_model, tmp_path):
    file = rewrite(gguf_model("gemma4_small").file, tmp_path / "m.gguf", **changes)
    assert words in refusal(file)


def refused_export(folder):
    result = run("export", *flags(model=folder, output=folder / "m.gguf"))
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_activation": "silu"}, "activation function"),
        ({"rope_parameters": ropes(local_factor=2.0)}, "scaling of rope"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_not_exported(changes, words, gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("gemma4_moe").folder, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert words in refused_export(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": [GLOBAL] * 6}, "no sliding window"),
        ({"layer_types": [GLOBAL, *[LOCAL] * 4, GLOBAL]}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 420}, "vocab_size_per_layer_input"),
    ],
)
def test_a_shape_that_llama_cpp_lacks_is_not_exported(changes, words, tmp_path):
    assert words in refused_export(save("gemma4_small", tmp_path / "model", **changes))
