"""Files that llama.cpp's converter lays out otherwise than `export` does, and LongRoPE's."""

import gguf
import numpy
import pytest
import torch

import llama_cpp
from gguf_models import export, rewrite, save, tensors_of
from program import flags, generate, run
from test_reference import assert_greedy_under, load, logits_of, our_logits
from tiny_configs import longrope
from tiny_models import prompt_ids

IDS = prompt_ids(150)


def assert_llama_cpp_runs_as(model, file):
    expected = logits_of(model, IDS)[-1].log_softmax(-1)
    with llama_cpp.serving(file) as server:
        likeliest = server.likeliest_after(IDS, 20)
    assert list(likeliest.values()) == pytest.approx(expected[list(likeliest)].tolist(), abs=0.01)


def assert_both_run_as(folder, file, tmp_path):
    model = load(folder)
    assert_llama_cpp_runs_as(model, file)
    ours = our_logits(file, "own", IDS, tmp_path)
    torch.testing.assert_close(ours, logits_of(model, IDS), atol=1e-3, rtol=0)


def test_qwen3_next_may_have_its_gates_apart(gguf_model, tmp_path):
    model, tensors = gguf_model("qwen3_next"), {}
    for name, fused in tensors_of(model.file).items():
        if name.endswith("ssm_in.weight"):
            # Each of two key heads has a query, a key, four values and four gates.
            parts = numpy.split(fused.reshape(2, -1, 256), [32, 64, 192], axis=1)
            *qkv, gates = (part.reshape(-1, 256) for part in parts)
            tensors[name] = None
            tensors[name.replace("ssm_in", "attn_qkv")] = numpy.concatenate(qkv)
            tensors[name.replace("ssm_in", "attn_gate")] = gates
    assert tensors
    assert_both_run_as(model.folder, rewrite(model.file, tmp_path / "m.gguf", tensors), tmp_path)


@pytest.mark.parametrize(("name", "own"), [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")])
def test_a_file_of_qwen3_vl_runs_as_its_text_model(name, own, gguf_model, tmp_path):
    model = gguf_model(name)
    changes = {"general.architecture": own, f"{own}.rope.dimension_sections": [11, 11, 10, 0]}
    for key, field in gguf.GGUFReader(model.file).fields.items():
        if key.startswith("qwen3"):
            changes |= {key: None, own + key[key.index(".") :]: field.contents()}
    assert_both_run_as(model.folder, rewrite(model.file, tmp_path / "m.gguf", **changes), tmp_path)


def test_a_file_has_longropes_long_factors_too(tmp_path):
    folder = save("phi3", tmp_path / "model", **longrope(pairs=24, original=100))
    file = export(tmp_path / "model.gguf", model=folder, type="f32")
    model = load(folder)
    assert_llama_cpp_runs_as(model, file)
    [result] = generate(file, prompt_ids=IDS, max_context=512, max_tokens=3, ignore_eos=True)
    assert_greedy_under(model, result)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("smollm3", {"no_rope_layer_interval": 2}, "layers without rope"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("olmo2", {"tie_word_embeddings": True}, "cannot tie"),
    ],
)
def test_an_option_that_llama_cpp_lacks_is_not_exported(name, changes, words, tmp_path):
    folder = save(name, tmp_path / "model", **changes)
    result = run("export", *flags(model=folder, output=tmp_path / "model.gguf"))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
