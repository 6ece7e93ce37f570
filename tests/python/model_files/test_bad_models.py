"""A damaged or unsupported model ends the program with exit code 2 and one message."""

import json
import shutil
import struct

import pytest
import torch

from program import flags, generate, run
from tiny_models import edit_json, edit_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def remove(name):
    return lambda folder: next(folder.glob(name)).unlink()


def rename(name, new_name):
    return lambda folder: (folder / name).rename(folder / new_name)


def rewrite(name, edit):
    def damage(folder):
        path = next(folder.glob(name))
        path.write_bytes(edit(path.read_bytes()))

    return damage


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def header_entry(**changes):
    def edit(data):
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        header[NORM] |= changes
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return rewrite(WEIGHTS, edit)


def index_entry(name, shard=None):
    def damage(folder):
        weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
        edit_json(folder / INDEX, weight_map=weight_map | {name: shard or weight_map[NORM]})

    return damage


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"

# The damage, and what the message must hold.
ONE_FILE = {
    "no config": (remove("config.json"), ["config.json"]),
    "cut config": (rewrite("config.json", lambda data: data[:90]), ["config.json", "line"]),
    "unknown family": (config(model_type="mamba"), ["mamba", "gpt2", "qwen3"]),
    "unknown rope": (config(rope_parameters={"rope_type": "dynamic"}), ["rope_type", "dynamic"]),
    "unknown activation": (config(hidden_act="mish"), ["hidden_act", "mish"]),
    "quantized": (config(quantization_config={"quant_method": "awq"}), ["quantization_config"]),
    "classifier": (config(architectures=["LlamaForSequenceClassification"]), ["causal"]),
    "absurd size": (config(num_hidden_layers=10**9), ["num_hidden_layers", "1000000000"]),
    "size as text": (config(hidden_size="144"), ["hidden_size", "integer"]),
    "too few layers": (config(num_hidden_layers=1), ["model.layers.1.", "config.json"]),
    "too many layers": (config(num_hidden_layers=3), ["model.layers.2.", "config.json"]),
    "other width": (config(intermediate_size=101), ["[100, 144]", "[101, 144]"]),
    "no head": (config(tie_word_embeddings=False), ["lm_head.weight", "tie_word_embeddings"]),
    "bad generation config": (
        rewrite("generation_config.json", lambda _: b'{"top_p": 7}'),
        ["generation_config.json", "top_p"],
    ),
    "no weights": (remove(WEIGHTS), [WEIGHTS]),
    "pickle only": (rename(WEIGHTS, "pytorch_model.bin"), ["pytorch_model.bin", "save_pretrained"]),
    "gguf only": (rename(WEIGHTS, "model-q4.gguf"), ["GGUF"]),
    "lfs pointer": (rewrite(WEIGHTS, lambda _: LFS_POINTER), [WEIGHTS, "git lfs pull"]),
    "cut weights": (rewrite(WEIGHTS, lambda data: data[:-1]), [WEIGHTS, "truncated"]),
    "trailing bytes": (rewrite(WEIGHTS, lambda data: data + b"xy"), [WEIGHTS, "2 bytes follow"]),
    "overflowing shape": (header_entry(shape=[2**62, 4]), [WEIGHTS, NORM, "overflows"]),
    "overlapping tensors": (header_entry(data_offsets=[0, 576]), [WEIGHTS, "overlaps"]),
    "integer weights": (
        tensors(lambda saved: saved | {NORM: saved[NORM].to(torch.int8)}),
        [NORM, "I8"],
    ),
    "unexpected bias": (
        tensors(lambda saved: saved | {"model.layers.0.mlp.up_proj.bias": torch.ones(100)}),
        ["up_proj.bias", "config.json"],
    ),
}
SHARDED = {
    "no index": (remove(INDEX), [INDEX, "shard"]),
    "missing shard": (remove("model-00002-*"), ["model-00002-", "missing"]),
    "cut shard": (rewrite("model-00002-*", lambda data: data[:-9]), ["model-00002-", "truncated"]),
    "not in its shard": (index_entry("model.other.weight"), [INDEX, "no such tensor"]),
    "shard elsewhere": (index_entry(NORM, "../other.safetensors"), [INDEX, "same folder"]),
}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("case", ONE_FILE | SHARDED)
def test_a_bad_model_gets_one_message_that_names_the_cause(case, ranks, tiny_model, tmp_path):
    damage, expected = (ONE_FILE | SHARDED)[case]
    original = tiny_model("llama-sharded" if case in SHARDED else "llama")
    folder = shutil.copytree(original, tmp_path / "model")
    damage(folder)

    arguments = flags(model=folder, ranks=ranks, prompt_ids=[1, 2], max_tokens=1, json=True)
    result = run("generate", *arguments, timeout_s=30)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert str(folder) in result.stderr
    for words in expected:
        assert words in result.stderr.replace(str(folder), "")


def test_files_saved_on_windows_read_like_clean_ones(tiny_model, tmp_path):
    original = tiny_model("llama-sharded")
    folder = shutil.copytree(original, tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    options = {"prompt_ids": [1, 2], "max_tokens": 4}
    assert generate(folder, **options) == generate(original, **options)
