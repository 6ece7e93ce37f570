"""Tiny models of each family, with a tokenizer and rows of whole blocks, and their GGUF files."""

import functools
import json

import gguf
import numpy
import torch
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM

import llama_cpp
import text_support
import tiny_models
from program import flags, run
from tiny_models import LLAMA3_SCALING, YARN_SCALING, Variant

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 416}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 3, "num_experts_per_tok": 2}
# llama.cpp needs keys and values of one width.
HYBRID = {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
MODELS = {
    "gpt2": tiny_models.gpt2(n_embd=256, n_head=4, n_inner=256, vocab_size=416),
    "gpt_oss": tiny_models.gpt_oss(
        **WIDE, num_local_experts=3, rope_scaling=YARN_SCALING | {"rope_type": "yarn"}
    ),
    "llama": tiny_models.llama(**WIDE, attention_bias=True, tie_word_embeddings=True),
    "llama3": tiny_models.llama(**WIDE, rope_parameters=LLAMA3_SCALING | {"rope_theta": 500.0}),
    "mistral": tiny_models.llama("mistral", **WIDE, sliding_window=None),
    "qwen2": tiny_models.llama("qwen2", **WIDE, rope_scaling=YARN_SCALING | {"type": "yarn"}),
    "qwen3": tiny_models.llama("qwen3", **WIDE),
    "gemma3": tiny_models.gemma3(
        **WIDE,
        query_pre_attn_scalar=64,
        rope_local_base_freq=200.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "qwen3_moe": tiny_models.qwen3_moe(**WIDE, **EXPERTS, norm_topk_prob=True),
    "qwen3_5": tiny_models.qwen3_5(**WIDE, **HYBRID),
    "qwen3_5_moe": tiny_models.qwen3_5_moe(
        **WIDE, **HYBRID, **EXPERTS, shared_expert_intermediate_size=256
    ),
    "granite": tiny_models.granite(**WIDE),
    "ministral3": tiny_models.ministral3(**WIDE),
    "mixtral": tiny_models.mixtral(**WIDE, num_local_experts=3),
    "olmo2": tiny_models.llama("olmo2", **WIDE),
    "olmo3": tiny_models.olmo3(**WIDE),
    "phi3": tiny_models.phi3(
        **WIDE,
        **tiny_models.longrope(pairs=24, original=512),
        max_position_embeddings=2048,
        partial_rotary_factor=0.75,
    ),
    "qwen2_moe": tiny_models.qwen2_moe(**WIDE, **EXPERTS, shared_expert_intermediate_size=512),
    "qwen3_next": tiny_models.qwen3_next(
        **WIDE, **HYBRID, **EXPERTS, shared_expert_intermediate_size=256
    ),
    "smollm3": tiny_models.llama("smollm3", **WIDE, num_hidden_layers=4, pad_token_id=None),
}

TEXTS = [
    *text_support.CORPUS,
    " two  spaces,\ttabs\r\nand line ends \n",
    "I'M here; we'VE 3.14159 ÷ 1,000,000 = ½",
    "🙂👩‍👩‍👧 ไทย हिन्दी",
]

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def cutting_by(tokenizer, pattern):
    """With the published models' own way of cutting words, which a GGUF file can name."""
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_step])
    return tokenizer


def tokenizer_for(name):
    """And its EOS token."""
    if name in ("llama", "mistral"):
        return text_support.sentencepiece_style(old_layout=name == "llama"), "</s>"
    if name == "gemma3":
        return text_support.gemma_style(), "<eos>"
    if name == "llama3":
        return cutting_by(text_support.llama3_style(), WORDS % r"\p{N}{1,3}"), "<|eot_id|>"
    pattern = None if name == "gpt2" else WORDS % r"\p{N}"
    return cutting_by(text_support.qwen_style(), pattern), "<|im_end|>"


def save(name, folder, **changes):
    tiny_models.save(Variant(MODELS[name] | changes), folder)
    tokenizer, eos = tokenizer_for(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def export(output, **values):
    result = run("export", *flags(output=output, **values))
    assert result.returncode == 0, result.stderr
    return output


def tensors_of(file):
    """Float tensors, or the bytes of quantized ones."""
    return {tensor.name: numpy.array(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


def dequantized(file):
    """By llama.cpp, which leaves some tensors unchanged."""
    return tensors_of(llama_cpp.quantize(file, f"{file}.f32", "F32", "--allow-requantize"))


def rewrite(source, target, tensors=None, **changes):
    """Copies a file. `tensors` maps names to an array, to (bytes, shape, type), or to None for
    none. A key of `changes` has __ for each dot, and is dropped if its value is None."""
    reader = gguf.GGUFReader(source)
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    kept = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(target, "")
    writer.kv_data[0].clear()
    for key, field in kept.items():
        if key not in changes:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" else kind
            )
    own = {each.name: (each.data, each.shape[::-1], each.tensor_type) for each in reader.tensors}
    for name, tensor in (own | (tensors or {})).items():
        if isinstance(tensor, tuple):
            data, shape, kind = tensor
            writer.add_tensor(name, data.view(numpy.int8), [int(each) for each in shape], kind)
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


class Exported:
    """A folder, and its export in f32."""

    def __init__(self, name, place):
        self.folder = save(name, place / "model")
        self.file = export(place / "model.gguf", model=self.folder, type="f32")
        self.quantized = functools.cache(self._quantized)

    def _quantized(self, kind, *options):
        """By llama-quantize."""
        target = self.file.with_name(f"model-{abs(hash(options))}-{kind}.gguf")
        return llama_cpp.quantize(self.file, target, kind, *options)

    def with_values_of(self, file):
        """transformers' model with that file's weights. Each is found by its value in the f32 file,
        so that this knows nothing of the tensors' names and orders."""
        rounded = dequantized(file)
        by_values = {}
        for name, tensor in tensors_of(self.file).items():
            if tensor.ndim == 1:
                continue
            width = tensor.shape[-1]
            for row, new in zip(
                *(each.reshape(-1, width) for each in (tensor, rounded[name])), strict=True
            ):
                by_values[numpy.sort(row).tobytes()] = new[row.argsort(kind="stable")]

        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("_bias"):
                continue
            rows = parameter.data.numpy()
            if model.config.model_type == "gpt_oss" and rows.ndim == 3:
                rows = [row for expert in rows for row in expert.T]
            else:
                rows = rows.T if ".c_" in name else rows.reshape(-1, rows.shape[-1])
            for row in rows:
                row[row.argsort(kind="stable")] = by_values[numpy.sort(row).tobytes()]
        return model
