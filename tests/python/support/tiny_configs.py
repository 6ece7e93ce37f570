"""A tiny config of each family.

Their sizes are awkward on purpose: few are multiples of a vector's width, or of any rank count.
"""

VOCABULARY = 211
CONTEXT = 512
# Most prompts of some hundred tokens have it.
NGRAM_EOS = 26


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


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_SCALING = {"factor": 4.0, "original_max_position_embeddings": 128}
