"""The tiny models that tests ask for by name: each family, and each of its options."""

from dataclasses import dataclass

import torch

from tiny_configs import (
    CONTEXT,
    LLAMA3_SCALING,
    NGRAM_EOS,
    YARN_SCALING,
    gemma3,
    gemma4,
    gemma4_moe,
    gemma4_small,
    gpt2,
    gpt_oss,
    granite,
    llama,
    longrope,
    ministral3,
    mixtral,
    ngram_qwen4,
    olmo3,
    phi3,
    qwen2_moe,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen4,
    sparse_qwen4,
)


@dataclass(frozen=True)
class Variant:
    config: dict
    dtype: torch.dtype = torch.float32
    # Keeps config.json as it is written here, in place of transformers' present spelling of it.
    verbatim: bool = False
    sharded: bool = False
    # Rewrites the saved tensors, as a dictionary by name.
    edit_tensors: object = None


def with_unused_keys(tensors):
    """The published small Gemma 4s have them in the layers that read another's."""
    for name in ("k_proj", "v_proj", "k_norm"):
        own = tensors[f"model.layers.1.self_attn.{name}.weight"]
        tensors[f"model.layers.4.self_attn.{name}.weight"] = own.flip(0)
    return tensors


def past_the_clamp(tensors):
    """Gates and values large enough to be cut off, and sinks that take a good share."""
    gains = {"gate_up_proj": 4, "down_proj": 1 / 32, "sinks": 8}
    return {name: each * gains.get(name.split(".")[-1], 1) for name, each in tensors.items()}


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
