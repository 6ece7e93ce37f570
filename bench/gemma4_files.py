"""The tensors and keys of a Gemma 4's GGUF file, as llama.cpp's converter writes them."""

import gguf
import numpy as np
from numpy.typing import NDArray
from shapes import Gemma4Sizes

ROPE_DIVISORS = "rope_freqs.weight"

Shapes = dict[str, tuple[int, ...]]


def rope_divisors(pairs: int) -> NDArray[np.float32]:
    """A global layer turns a quarter of each head."""
    return np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)


def outer_tensors(sizes: Gemma4Sizes) -> Shapes:
    tensors: Shapes = {ROPE_DIVISORS: (sizes.global_head_size // 2,)}
    if width := sizes.layers * sizes.input_width:
        tensors["per_layer_token_embd.weight"] = (sizes.vocabulary, width)
        tensors["per_layer_model_proj.weight"] = (width, sizes.hidden)
        tensors["per_layer_proj_norm.weight"] = (sizes.input_width,)
    return tensors


def layer_tensors(sizes: Gemma4Sizes, layer: int) -> Shapes:
    hidden, head_size = sizes.hidden, sizes.head_size_of(layer)
    norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    weights: Shapes = {
        "attn_q": (sizes.heads * head_size, hidden),
        "attn_q_norm": (head_size,),
        "attn_output": (hidden, sizes.heads * head_size),
        "ffn_gate": (sizes.dense_mlp, hidden),
        "ffn_up": (sizes.dense_mlp, hidden),
        "ffn_down": (hidden, sizes.dense_mlp),
        "layer_output_scale": (1,),
    }
    for name in ["attn_k", "attn_v"][: sizes.kv_matrices(layer)]:
        weights[name] = (sizes.kv_heads_of(layer) * head_size, hidden)
    if sizes.kv_matrices(layer):
        weights["attn_k_norm"] = (head_size,)
    if sizes.input_width:
        norms.append("post_norm")
        weights |= {"inp_gate": (sizes.input_width, hidden), "proj": (hidden, sizes.input_width)}
    scales: Shapes = {}
    if sizes.experts:
        norms += ["post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"]
        weights["ffn_gate_inp"] = (sizes.experts, hidden)
        weights["ffn_gate_up_exps"] = (sizes.experts, 2 * sizes.mlp, hidden)
        weights["ffn_down_exps"] = (sizes.experts, hidden, sizes.mlp)
        scales = {"ffn_gate_inp.scale": (hidden,), "ffn_down_exps.scale": (sizes.experts,)}
    weights |= dict.fromkeys(norms, (hidden,))
    return {f"{name}.weight": shape for name, shape in weights.items()} | scales


def describe(writer: gguf.GGUFWriter, sizes: Gemma4Sizes, logit_cap: float) -> None:
    layers = range(sizes.layers)
    writer.add_feed_forward_length(sizes.dense_mlp)
    writer.add_head_count_kv([sizes.kv_heads_of(layer) for layer in layers])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(sizes.window)
    writer.add_final_logit_softcapping(logit_cap)
    pattern = [sizes.is_local(layer) for layer in layers]
    writer.add_array("gemma4.attention.sliding_window_pattern", pattern)
    writer.add_uint32("gemma4.attention.shared_kv_layers", sizes.shared_layers)
    writer.add_uint32("gemma4.embedding_length_per_layer_input", sizes.input_width)
    for suffix, size, theta in [("", sizes.global_head_size, 1e6), ("_swa", sizes.head_size, 1e4)]:
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"gemma4.{key}{suffix}", size)
        writer.add_float32(f"gemma4.rope.freq_base{suffix}", theta)
