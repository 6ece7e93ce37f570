"""Seeded random models of each family, small enough to save and run in milliseconds.

They have no tokenizer, and no EOS token unless they hash it. Their sizes are awkward on purpose:
few are multiples of a vector's width, or of any rank count.
"""

import json
import random
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 211
CONTEXT = 512
# Most prompts of some hundred tokens have it.
NGRAM_EOS = 26


@dataclass(frozen=True)
class Variant:
    config: dict
    dtype: torch.dtype = torch.float32
    # Keeps config.json as it is written here, in place of transformers' present spelling of it.
    verbatim: bool = False
    sharded: bool = False
    # Rewrites the saved tensors, as a dictionary by name.
    edit_tensors: object = None


def gpt2(**changes):
    return {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_positions": CONTEXT,
        "n_embd": 96,
        "n_head": 12,
        "n_layer": 2,
        "bos_token_id": None,
        "eos_token_id": None,
    } | changes


def llama(model_type="llama", **changes):
    return {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "hidden_size": 64,
        "intermediate_size": 100,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "bos_token_id": None,
        "eos_token_id": None,
    } | changes


def gemma3(**changes):
    """A global layer between two local ones. The root of the hidden size is not a whole number."""
    own = {
        "hidden_size": 72,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "num_hidden_layers": 3,
        "sliding_window": 23,
        "sliding_window_pattern": 2,
    }
    return llama("gemma3_text", **own | changes)


def gemma4(model_type="gemma4_text", **changes):
    """As the large models are: two local layers, then a global one whose values are its keys."""
    own = {
        "hidden_size": 72,
        "head_dim": 24,
        "global_head_dim": 40,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_hidden_layers": 3,
        "sliding_window": 23,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 4.0,
    }
    return llama(model_type, **own | changes)


def gemma4_moe(**changes):
    experts = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
    return gemma4(enable_moe_block=True, **experts | changes)


def gemma4_small(**changes):
    """Each layer has an input of its own, and the last three read the keys of the two before."""
    local, whole = "sliding_attention", "full_attention"
    own = {
        "attention_k_eq_v": False,
        "num_hidden_layers": 6,
        "layer_types": [local, local, whole, local, local, whole],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 20,
        "vocab_size_per_layer_input": VOCABULARY,
    }
    return gemma4(**own | changes)


def with_unused_keys(tensors):
    """The published small Gemma 4s have them in the layers that read another's."""
    for name in ("k_proj", "v_proj", "k_norm"):
        own = tensors[f"model.layers.1.self_attn.{name}.weight"]
        tensors[f"model.layers.4.self_attn.{name}.weight"] = own.flip(0)
    return tensors


def gpt_oss(**changes):
    """A global layer between two local ones, and the family's own YaRN."""
    own = {
        "head_dim": 24,
        "num_attention_heads": 6,
        "num_hidden_layers": 3,
        "sliding_window": 23,
        "intermediate_size": 56,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    }
    return llama("gpt_oss", **own | changes)


def past_the_clamp(tensors):
    """Gates and values large enough to be cut off, and sinks that take a good share."""
    gains = {"gate_up_proj": 4, "down_proj": 1 / 32, "sinks": 8}
    return {name: each * gains.get(name.split(".")[-1], 1) for name, each in tensors.items()}


def qwen3_moe(**changes):
    experts = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 56}
    return llama("qwen3_moe", **experts | changes)


def qwen3_5(model_type="qwen3_5_text", **changes):
    """Two recurrent layers around one of attention. Three value heads share each key head."""
    hybrid = {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
    }
    return llama(model_type, **hybrid | changes)


def qwen3_5_moe(**changes):
    experts = {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 40,
    }
    return qwen3_5("qwen3_5_moe_text", **experts | changes)


def qwen4(**changes):
    """Three streams. The indexer's budget takes in the whole context."""
    own = {
        "hc_count": 3,
        "hc_lowrank": 20,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 24,
        "indexer_budget": CONTEXT,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
    }
    return qwen3_5_moe(**own | changes) | {"model_type": "qwen4_exp_text"}


def sparse_qwen4(**changes):
    """A token sees 5 groups. With so many heads hardly any scores zero, and so none tie at the
    edge, where torch.topk may take either."""
    return qwen4(**{"indexer_budget": 20, "indexer_n_heads": 11} | changes)


# Both recurrent layers have a table, whose last shard is short. The gate takes a score's root, so
# one that is next to zero magnifies rounding in the gradient, in PyTorch too. The EOS and the seeds
# are such that the tests' training meets none.
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 54,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 89,
    "split_ngram_parts": 11,
    "eos_token_id": NGRAM_EOS,
}


def ngram_qwen4(**changes):
    return qwen4(**NGRAMS | changes)


def qwen2_moe(**changes):
    experts = {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 70,
    }
    return llama("qwen2_moe", **experts | changes)


def qwen3_next(**changes):
    return qwen3_5_moe(**changes) | {"model_type": "qwen3_next"}


def mixtral(**changes):
    return llama("mixtral", **{"num_local_experts": 5, "intermediate_size": 40} | changes)


def granite(**changes):
    factors = {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    }
    return llama("granite", **factors | changes)


def ministral3(**changes):
    """Its queries grow every 32 positions."""
    rope = {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    }
    return llama("ministral3", **{"head_dim": 24, "rope_parameters": rope} | changes)


def olmo3(**changes):
    """In the published models' spelling. Only its last layer is global, and has YaRN."""
    own = {
        "num_hidden_layers": 4,
        "sliding_window": 23,
        "rope_theta": 500000,
        "rope_scaling": YARN_SCALING | {"rope_type": "yarn"},
    }
    return llama("olmo3", **own | changes)


def phi3(**changes):
    return llama("phi3", pad_token_id=None, **changes)


def longrope(pairs, original):
    """The keys of a Phi-3 whose rope has other factors past `original` tokens."""
    scaling = {
        "type": "longrope",
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [1.5 + 2 * pair for pair in range(pairs)],
    }
    return {"original_max_position_embeddings": original, "rope_scaling": scaling}


def as_first_published(tensors):
    """GPT-2 without the prefix, and with the attention masks that used to be saved."""
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    for layer in range(2):
        bare[f"h.{layer}.attn.bias"] = torch.ones(1, 1, CONTEXT, CONTEXT).tril().bool()
        bare[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    return bare


def with_rope_buffers(tensors):
    buffers = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(8) for n in range(2)}
    return tensors | buffers


def with_head_alone(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    return tensors


def with_distinct_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_SCALING = {"factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "gemma3": Variant(gemma3()),
    # In the published models' spelling, and with their heads of 256.
    "gemma3-old-keys": Variant(
        gemma3(
            head_dim=256,
            num_attention_heads=2,
            num_key_value_heads=1,
            query_pre_attn_scalar=168,
            sliding_window=70,
            rope_theta=3000.0,
            rope_local_base_freq=200.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            hidden_activation="gelu_pytorch_tanh",
            attn_logit_softcapping=None,
            final_logit_softcapping=None,
        ),
        verbatim=True,
    ),
    "gemma3-options": Variant(
        gemma3(
            layer_types=["full_attention", "sliding_attention", "sliding_attention"],
            rope_parameters={
                "full_attention": {"rope_type": "default", "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "linear", "factor": 2.5},
            },
            attention_bias=True,
            hidden_activation="silu",
            rms_norm_eps=0.01,
            tie_word_embeddings=False,
        ),
        verbatim=True,
    ),
    # All that the larger published models leave unsaid has its default.
    "gemma3-defaults": Variant(
        llama("gemma3_text", hidden_size=24, num_hidden_layers=7, sliding_window=40), verbatim=True
    ),
    "gemma4": Variant(gemma4()),
    # The published heads of 256 and 512.
    "gemma4-defaults": Variant(
        llama(
            "gemma4_unified_text",
            hidden_size=24,
            num_attention_heads=2,
            num_key_value_heads=1,
            num_hidden_layers=7,
            sliding_window=70,
        ),
        verbatim=True,
    ),
    "gemma4-options": Variant(
        gemma4(
            layer_types=["full_attention", "sliding_attention", "full_attention"],
            rope_parameters={
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 500.0,
                    "partial_rotary_factor": 0.6,
                    "factor": 2.0,
                },
                "sliding_attention": {"rope_type": "linear", "factor": 2.5, "rope_theta": 900.0},
            },
            num_kv_shared_layers=1,
            attention_bias=True,
            hidden_activation="silu",
            rms_norm_eps=0.01,
            tie_word_embeddings=False,
        ),
        verbatim=True,
    ),
    "gemma4_moe": Variant(gemma4_moe(), verbatim=True),
    "gemma4_small": Variant(gemma4_small(rms_norm_eps=0.01), edit_tensors=with_unused_keys),
    # 12 heads.
    "gpt2": Variant(gpt2()),
    "gpt2-bare": Variant(gpt2(), edit_tensors=as_first_published),
    "gpt2-options": Variant(
        gpt2(
            n_inner=70,
            activation_function="gelu",
            layer_norm_epsilon=0.01,
            scale_attn_by_inverse_layer_idx=True,
            tie_word_embeddings=False,
        ),
        dtype=torch.float16,
    ),
    "gpt2-unscaled": Variant(gpt2(scale_attn_weights=False, activation_function="relu")),
    "gpt_oss": Variant(gpt_oss(), verbatim=True, edit_tensors=past_the_clamp),
    # With the keys that the published models have beside transformers' own.
    "gpt_oss-options": Variant(
        gpt_oss(
            layer_types=["full_attention", "sliding_attention", "sliding_attention"],
            attention_bias=False,
            rms_norm_eps=0.01,
            rope_theta=500.0,
            rope_scaling=YARN_SCALING | {"rope_type": "yarn", "truncate": False},
            experts_per_token=2,
            initial_context_length=128,
            swiglu_limit=7.0,
        ),
        verbatim=True,
        edit_tensors=past_the_clamp,
    ),
    "granite": Variant(granite(tie_word_embeddings=True)),
    "granite-biases": Variant(llama("granite", attention_bias=True, mlp_bias=True), verbatim=True),
    # 9 heads with 3 KV heads.
    "llama": Variant(
        llama(
            hidden_size=144,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            rope_theta=500.0,
        )
    ),
    # Enough layers for stages, and enough ids for each of several ranks to keep its own logits.
    "llama-deep": Variant(llama(num_hidden_layers=5, vocab_size=1801)),
    "llama-two-heads": Variant(llama(num_attention_heads=2, num_key_value_heads=1)),
    "llama-wide-heads": Variant(llama(hidden_size=48, head_dim=32, num_key_value_heads=4)),
    "llama-biases": Variant(llama(attention_bias=True, mlp_bias=True, rms_norm_eps=0.01)),
    "llama-f16": Variant(llama(hidden_act="gelu_pytorch_tanh"), dtype=torch.float16),
    "llama-bf16": Variant(llama(), dtype=torch.bfloat16),
    "llama-sharded": Variant(llama(), sharded=True),
    "llama-head-alone": Variant(llama(tie_word_embeddings=True), edit_tensors=with_head_alone),
    "llama-distinct-head": Variant(
        llama(tie_word_embeddings=True), edit_tensors=with_distinct_head
    ),
    "llama-linear": Variant(
        llama(rope_scaling={"type": "linear", "factor": 2.5}),
        verbatim=True,
        edit_tensors=with_rope_buffers,
    ),
    "llama3": Variant(llama(rope_parameters=LLAMA3_SCALING | {"rope_theta": 500.0})),
    "llama3-old-keys": Variant(
        llama(rope_scaling=LLAMA3_SCALING, rope_theta=500.0, torch_dtype="float32"), verbatim=True
    ),
    "ministral3": Variant(ministral3()),
    "ministral3-defaults": Variant(llama("ministral3", sliding_window=40), verbatim=True),
    "mistral": Variant(llama("mistral", sliding_window=23)),
    "mistral-no-window": Variant(llama("mistral", sliding_window=None, head_dim=20)),
    "mistral-layer-types": Variant(
        llama(
            "mistral",
            head_dim=16,
            sliding_window=70,
            layer_types=["sliding_attention", "full_attention"],
        ),
        verbatim=True,
    ),
    "mixtral": Variant(mixtral(), verbatim=True),
    "mixtral-window": Variant(mixtral(sliding_window=23, num_experts_per_tok=3)),
    # On two ranks, both need the second of its KV heads.
    "olmo2": Variant(
        llama("olmo2", hidden_size=144, num_attention_heads=9, num_key_value_heads=3), verbatim=True
    ),
    "olmo3": Variant(olmo3(), verbatim=True),
    "olmo3-options": Variant(
        llama(
            "olmo3",
            attention_bias=True,
            sliding_window=70,
            layer_types=["full_attention", "sliding_attention"],
            rope_parameters={
                "full_attention": {"rope_type": "default", "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "linear", "factor": 2.5, "rope_theta": 900.0},
            },
        )
    ),
    "phi3": Variant(phi3(sliding_window=70), verbatim=True),
    # As Phi-4-mini is. Sequences within CONTEXT have the short factors.
    "phi3-longrope": Variant(
        phi3(
            **longrope(pairs=6, original=CONTEXT),
            max_position_embeddings=4 * CONTEXT,
            partial_rotary_factor=0.75,
            sliding_window=8 * CONTEXT,
            tie_word_embeddings=True,
        ),
        verbatim=True,
    ),
    # The window is there, but turned off, as in the published models.
    "qwen2": Variant(llama("qwen2", sliding_window=8, max_window_layers=0), verbatim=True),
    "qwen2-window": Variant(
        llama("qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=1),
        verbatim=True,
    ),
    "qwen2-yarn": Variant(
        llama("qwen2", rope_scaling=YARN_SCALING | {"type": "yarn"}), verbatim=True
    ),
    "qwen2_moe": Variant(qwen2_moe()),
    "qwen2_moe-options": Variant(
        qwen2_moe(
            num_hidden_layers=3,
            mlp_only_layers=[1],
            norm_topk_prob=True,
            qkv_bias=False,
            use_sliding_window=True,
            sliding_window=40,
            max_window_layers=2,
        ),
        verbatim=True,
    ),
    "qwen3": Variant(llama("qwen3", head_dim=32, tie_word_embeddings=True)),
    # With the default head_dim of 128.
    "qwen3-window": Variant(
        llama(
            "qwen3",
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=5,
            layer_types=["sliding_attention", "full_attention"],
        ),
        verbatim=True,
    ),
    "qwen3-yarn": Variant(
        llama(
            "qwen3",
            head_dim=32,
            rope_parameters=YARN_SCALING
            | {
                "rope_type": "yarn",
                "beta_fast": 8,
                "beta_slow": 2,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
                "truncate": False,
            },
        )
    ),
    "qwen3-yarn-factor": Variant(
        llama(
            "qwen3",
            head_dim=32,
            rope_parameters=YARN_SCALING | {"rope_type": "yarn", "attention_factor": 0.8},
        )
    ),
    "qwen3_moe": Variant(qwen3_moe(head_dim=32, norm_topk_prob=True)),
    # Only the second of four layers has experts.
    "qwen3_moe-options": Variant(
        qwen3_moe(
            num_hidden_layers=4,
            decoder_sparse_step=2,
            mlp_only_layers=[3],
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=40,
        ),
        verbatim=True,
    ),
    "qwen3_5": Variant(qwen3_5(tie_word_embeddings=True)),
    # With the published models' rope, and more of each head turned.
    "qwen3_5-options": Variant(
        qwen3_5(
            layer_types=["full_attention", "linear_attention", "full_attention"],
            attention_bias=True,
            hidden_act="gelu_pytorch_tanh",
            linear_conv_kernel_dim=3,
            linear_num_key_heads=6,
            rms_norm_eps=0.01,
            rope_parameters={
                "rope_type": "default",
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.5,
                "mrope_interleaved": True,
                "mrope_section": [2, 2, 2],
            },
        ),
        verbatim=True,
    ),
    "qwen3_5-yarn": Variant(qwen3_5(rope_parameters=YARN_SCALING | {"rope_type": "yarn"})),
    "qwen3_5_moe": Variant(qwen3_5_moe()),
    "qwen3_5_moe-wide-shared": Variant(qwen3_5_moe(shared_expert_intermediate_size=70)),
    "qwen3_next": Variant(qwen3_next()),
    "qwen3_next-options": Variant(
        qwen3_next(decoder_sparse_step=2, norm_topk_prob=False, linear_num_key_heads=6),
        verbatim=True,
    ),
    "qwen4": Variant(qwen4()),
    "qwen4-ngrams": Variant(ngram_qwen4()),
    "qwen4-ngrams-options": Variant(
        ngram_qwen4(
            ple_layer_ids=[3, 1, 3],
            ple_embed_dim=None,
            ngram_size=5,
            heads_per_ngram=2,
            ple_conv_kernel_size=3,
            make_ngram_vocab_size_divisible_by=5,
            split_ngram_parts=2,
            seed=7,
            eos_token_id=[NGRAM_EOS, 9],
        ),
        verbatim=True,
    ),
    "qwen4-options": Variant(
        qwen4(
            layer_types=["full_attention", "linear_attention", "full_attention"],
            output_gate_type=None,
            norm_topk_prob=False,
            rms_norm_eps=0.01,
            rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.5},
            tie_word_embeddings=True,
        ),
        verbatim=True,
    ),
    "qwen4-sparse": Variant(sparse_qwen4()),
    # The last layer is sparse too, and rope turns only a part of the indexer's heads.
    "qwen4-sparse-options": Variant(
        sparse_qwen4(
            layer_types=["full_attention", "linear_attention", "full_attention"],
            indexer_budget=50,
            indexer_compress_ratio=2,
            indexer_head_dim=18,
            rms_norm_eps=0.01,
            rope_parameters=YARN_SCALING | {"rope_type": "yarn", "partial_rotary_factor": 0.5},
        ),
        verbatim=True,
    ),
    "smollm3": Variant(llama("smollm3", num_hidden_layers=4, pad_token_id=None), verbatim=True),
    "smollm3-window": Variant(
        llama(
            "smollm3",
            no_rope_layers=[0, 1],
            use_sliding_window=True,
            sliding_window=23,
            pad_token_id=5,
        ),
        verbatim=True,
    ),
}

# Each is also the name of the family's plainest variant.
FAMILIES = ["gemma3", "gpt2", "llama", "mistral", "qwen2", "qwen3"]
# Those with experts, recurrent layers, or more than a residual between their blocks.
NEWER_FAMILIES = [
    "gemma4_moe",
    "gemma4_small",
    "gpt_oss",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4-ngrams",
]
# Those that are made of the same layers with other options, and so need fewer tests.
DERIVED_FAMILIES = [
    "granite",
    "ministral3",
    "mixtral",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen2_moe",
    "qwen3_next",
    "smollm3",
]


def randomize(model):
    """Unlike transformers' own initial values, these make every part of the model matter."""
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.25, generator=generator)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("router.scale", "per_expert_scale")):
            parameter.data = (1 + 0.3 * noise) * (1 if "expert" in name else len(noise) ** 0.5)
        elif name.endswith("q_norm.weight") and type(model).__name__.startswith("Gemma4"):
            # Nothing else scales its scores.
            parameter.data = (1 + 0.3 * noise) / len(noise) ** 0.5
        elif name.endswith("A_log"):
            # Some heads remember a few tokens, and some hundreds.
            parameter.data = 1.5 * noise - 3
        elif parameter.ndim == 1:
            # transformers starts a norm's weight at one, or at zero if it counts from one.
            parameter.data = 0.3 * noise + (name.endswith("weight") and parameter.any().item())
        else:
            is_transposed = ".c_" in name
            parameter.data = 1.5 * noise / parameter.shape[0 if is_transposed else -1] ** 0.5


def save(variant, folder):
    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / "config.json"
    config_text = json.dumps(variant.config, indent=2)
    config_file.write_text(config_text)

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    randomize(model)
    model.to(variant.dtype).save_pretrained(
        folder, max_shard_size="100KB" if variant.sharded else "1GB"
    )
    if variant.verbatim:
        config_file.write_text(config_text)
    if variant.edit_tensors:
        edit_tensors(folder, variant.edit_tensors)
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def prompt_ids(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(VOCABULARY), k=length)
