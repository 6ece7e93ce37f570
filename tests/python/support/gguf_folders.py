"""Tiny models of each family, with a tokenizer and rows of whole blocks, to export as GGUF."""

import json

from tokenizers import Regex, pre_tokenizers

import text_support
import tiny_configs
import tiny_models
from program import flags, run
from tiny_configs import LLAMA3_SCALING, YARN_SCALING
from tiny_variants import Variant

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 416}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 3, "num_experts_per_tok": 2}
# llama.cpp needs keys and values of one width.
HYBRID = {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
# As in the published models, not every row is a multiple of 256.
GEMMA4 = WIDE | {"global_head_dim": 128, "intermediate_size": 96}
MODELS = {
    "gpt2": tiny_configs.gpt2(n_embd=256, n_head=4, n_inner=256, vocab_size=416),
    "gpt_oss": tiny_configs.gpt_oss(
        **WIDE, num_local_experts=3, rope_scaling=YARN_SCALING | {"rope_type": "yarn"}
    ),
    "llama": tiny_configs.llama(**WIDE, attention_bias=True, tie_word_embeddings=True),
    "llama3": tiny_configs.llama(**WIDE, rope_parameters=LLAMA3_SCALING | {"rope_theta": 500.0}),
    "mistral": tiny_configs.llama("mistral", **WIDE, sliding_window=None),
    "qwen2": tiny_configs.llama("qwen2", **WIDE, rope_scaling=YARN_SCALING | {"type": "yarn"}),
    "qwen3": tiny_configs.llama("qwen3", **WIDE),
    "gemma3": tiny_configs.gemma3(
        **WIDE,
        query_pre_attn_scalar=64,
        rope_local_base_freq=200.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4": tiny_configs.gemma4("gemma4_unified_text", **GEMMA4),
    "gemma4_moe": tiny_configs.gemma4_moe(**GEMMA4, num_experts=3, moe_intermediate_size=160),
    "gemma4_small": tiny_configs.gemma4_small(
        **GEMMA4, hidden_size_per_layer_input=128, vocab_size_per_layer_input=416
    ),
    "qwen3_moe": tiny_configs.qwen3_moe(**WIDE, **EXPERTS, norm_topk_prob=True),
    "qwen3_5": tiny_configs.qwen3_5(**WIDE, **HYBRID),
    "qwen3_5_moe": tiny_configs.qwen3_5_moe(
        **WIDE, **HYBRID, **EXPERTS, shared_expert_intermediate_size=256
    ),
    "granite": tiny_configs.granite(**WIDE),
    "ministral3": tiny_configs.ministral3(**WIDE),
    "mixtral": tiny_configs.mixtral(**WIDE, num_local_experts=3),
    "olmo2": tiny_configs.llama("olmo2", **WIDE),
    "olmo3": tiny_configs.olmo3(**WIDE),
    "phi3": tiny_configs.phi3(
        **WIDE,
        **tiny_configs.longrope(pairs=24, original=512),
        max_position_embeddings=2048,
        partial_rotary_factor=0.75,
    ),
    "qwen2_moe": tiny_configs.qwen2_moe(**WIDE, **EXPERTS, shared_expert_intermediate_size=512),
    "qwen3_next": tiny_configs.qwen3_next(
        **WIDE, **HYBRID, **EXPERTS, shared_expert_intermediate_size=256
    ),
    "smollm3": tiny_configs.llama("smollm3", **WIDE, num_hidden_layers=4, pad_token_id=None),
}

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
    if name.startswith("gemma"):
        return text_support.gemma_style(), "<eos>"
    if name == "llama3":
        return cutting_by(text_support.llama3_style(), WORDS % r"\p{N}{1,3}"), "<|eot_id|>"
    pattern = None if name == "gpt2" else WORDS % r"\p{N}"
    return cutting_by(text_support.qwen_style(), pattern), "<|im_end|>"


def save(name, folder, **changes):
    tiny_models.save(Variant(MODELS[name] | changes), folder)
    return add_tokenizer(name, folder)


def add_tokenizer(name, folder):
    tokenizer, eos = tokenizer_for(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def export(output, **values):
    result = run("export", *flags(output=output, **values))
    assert result.returncode == 0, result.stderr
    return output
