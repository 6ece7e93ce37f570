"""A GGUF file that is damaged, hostile or of a kind that we lack gets one line that says why."""

import struct

import numpy
import pytest

from gguf_models import rewrite
from program import flags, run


def refusal(model, **values):
    result = run("generate", *flags(model=model, prompt="a", **values), timeout_s=20)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = result.stderr.splitlines()
    assert str(model) in message
    return message


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(*entries, keys=0, tensors=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(entries)


def tensor(name, *shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def value(key, kind, layout, *numbers):
    return text(key) + struct.pack("<I" + layout, kind, *numbers)


HOSTILE = {
    "empty": (b"", "not a GGUF file"),
    "a web page": (b"<!DOCTYPE html>", "not a GGUF file"),
    "first version": (header(version=1), "version 1"),
    "big-endian": (header(version=3 << 24), "big-endian"),
    "endless keys": (header(keys=2**63), "the number of keys"),
    "endless tensors": (header(tensors=2**64 - 1), "the number of tensors"),
    "endless key": (header(struct.pack("<Q", 2**64 - 1), keys=1), "a key's length"),
    "endless string": (header(value(b"a", 8, "Q", 2**63), keys=1), "a string's length"),
    "endless list": (header(value(b"a", 9, "IQ", 10, 2**61), keys=1), "a list's length"),
    "list past the end": (header(value(b"a", 9, "IQ", 8, 2**24), keys=1), "truncated"),
    "nested lists": (header(value(b"a", 9, "IQ", 9, 1), keys=1), "holds lists"),
    "unknown value": (header(value(b"a", 13, "I", 0), keys=1), "a value's type"),
    "repeated key": (header(value(b"a", 0, "B", 0) * 2, keys=2), "a is there twice"),
    "no alignment": (header(value(b"general.alignment", 4, "I", 0), keys=1), "general.alignment"),
    "many dimensions": (header(tensor(b"w", 1, 1, 1, 1, 1), tensors=1), "number of dimensions"),
    "overflowing shape": (header(tensor(b"w", 2**32, 2**32), tensors=1), "extent"),
    "empty tensor": (header(tensor(b"w", 0, 4), tensors=1), "w is empty"),
    "part of a block": (header(tensor(b"w", 100, kind=12), tensors=1), "not whole Q4_K blocks"),
    "wrapping offset": (header(tensor(b"w", 8, offset=2**64 - 32), tensors=1), "offset"),
    "overlap": (header(tensor(b"v", 16), tensor(b"w", 8, offset=32), tensors=2), "overlap"),
    "one bit": (header(tensor(b"w", 256, kind=19), tensors=1), "w has the type IQ1_S"),
    "unknown type": (header(tensor(b"w", 256, kind=200), tensors=1), "the type number 200"),
    "no model": (header(), "general.architecture is missing"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_header_is_refused(name, tmp_path):
    content, words = HOSTILE[name]
    (tmp_path / "model.gguf").write_bytes(content)
    assert words in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize("kept", [30, 2000, 100_000, -1])
def test_a_truncated_file_is_refused(kept, gguf_model, tmp_path):
    (tmp_path / "model.gguf").write_bytes(gguf_model("qwen3").file.read_bytes()[:kept])
    assert "is truncated" in refusal(tmp_path / "model.gguf", ranks=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general__architecture": "mamba"}, '"mamba", but the supported ones are gemma3, gemma4,'),
        ({"general__type": "adapter"}, "only a language model"),
        ({"qwen3__block_count": 3}, "lacks blk.2.attn_norm.weight"),
        ({"qwen3__block_count": 1}, "holds blk.1."),
        ({"qwen3__block_count": 2**31}, "qwen3.block_count"),
        ({"qwen3__embedding_length": 128}, "token_embd.weight has shape [416, 256]"),
        ({"qwen3__attention__head_count_kv": [2, 1]}, "head_count_kv is [2,1]"),
        ({"qwen3__attention__causal": False}, "only causal"),
        ({"qwen3__rope__freq_base": None}, "rope.freq_base is missing"),
        ({"qwen3__rope__freq_base": float("nan")}, "must be a number"),
        ({"qwen3__rope__dimension_count": 32}, "only 64 is implemented"),
        ({"qwen3__rope__scaling__type": "longrope"}, "only linear and yarn"),
        ({"qwen3__final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"qwen3__expert_count": 8}, "expert_count"),
        ({"tensors": {"blk.0.attn_q.scale": numpy.ones(1, numpy.float32)}}, "attn_q.scale"),
        ({"tensors": {"v.post_ln.weight": numpy.ones(1, numpy.float32)}}, "Ollama's own layout"),
        ({"qwen3__feed_forward_length": None}, "feed_forward_length is missing"),
        ({"tokenizer__ggml__pre": "falcon"}, '"falcon", but that way of cutting'),
        ({"tokenizer__ggml__pre": None}, "convert the model again"),
        ({"tokenizer__ggml__model": "t5"}, "tokenizer.ggml.model"),
        ({"tokenizer__ggml__token_type": [1, 1]}, "an entry for each token"),
        ({"tokenizer__ggml__merges": ["ab"]}, "not a pair"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, words, gguf_model, tmp_path):
    file = rewrite(gguf_model("qwen3").file, tmp_path / "model.gguf", **changes)
    assert words in refusal(file)
