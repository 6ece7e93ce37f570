"""GGUF files for the peers, kept in a cache folder: a shape with random weights, or a real model.

As a program, it converts a Hugging Face folder and prints the file's path.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import cast

import gemma4_files
import gguf
import numpy as np
from engines import appearing_whole, output_of
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from shapes import Config, Gemma4Sizes, Recurrence, Sizes, sizes_of

# What stands against each of shardlm's formats.
TYPES = {"f32": Type.F32, "bf16": Type.BF16, "q8": Type.Q8_0, "q4": Type.Q4_0}

# Where a block keeps its scale, and the scale that gives random integers a deviation near 0.02.
SCALES: dict[int, tuple[int, float]] = {
    Type.Q8_0: (0, 2.7e-4),
    Type.Q4_0: (0, 4.3e-3),
    Type.Q6_K: (208, 1.5e-5),
}
MXFP4_EXPONENT = 120

# Our version of the gguf package lacks this type.
MXFP4 = 39
# The values and the bytes of each type's block.
BLOCKS: dict[int, tuple[int, int]] = dict([*gguf.GGML_QUANT_SIZES.items(), (MXFP4, (32, 17))])

ARCHITECTURES = {"gpt_oss": "gpt-oss", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "gemma4")

# A tensor repeats this many random blocks. It is a prime, so that few rows are alike.
POOL_BLOCKS = 262139

# Random attention averages its inputs, so after a few layers all tokens would be alike and choose
# the same experts. An embedding this many times as large as other weights keeps them apart.
MIXTURE_EMBEDDING_GAIN = 256

# The f32 tensors that are not from -1 to 1: the router, and the rates at which states decay.
RANGES = {"ffn_gate_inp.weight": (-0.035, 0.035), "ssm_a": (-1.0, -0.01)}
# Larger biases would have every token choose the same experts.
RANGES["ffn_gate_inp.bias"] = (-0.035, 0.035)
# These multiply the whole residual, which must not fade.
RANGES["layer_output_scale.weight"] = (0.95, 1.05)
UNQUANTIZED_MATRICES = ("ffn_gate_inp.weight", "ssm_conv1d.weight", ".bias")

Shape = tuple[int, ...]


def attention_weights(family: str, sizes: Sizes) -> dict[str, Shape]:
    hidden = sizes.hidden
    weights: dict[str, Shape] = {"attn_output": (hidden, sizes.query_width)}
    if family == "gpt2":
        return weights | {"attn_qkv": (3 * hidden, hidden)}
    if family.startswith("qwen3"):
        weights |= {"attn_q_norm": (sizes.head_size,), "attn_k_norm": (sizes.head_size,)}
    return weights | {
        "attn_q": ((2 if sizes.recurrence else 1) * sizes.query_width, hidden),
        "attn_k": (sizes.kv_width, hidden),
        "attn_v": (sizes.kv_width, hidden),
    }


def recurrent_weights(hidden: int, sizes: Recurrence, is_joined: bool) -> dict[str, Shape]:
    weights: dict[str, Shape] = {
        "ssm_conv1d": (sizes.convolved_width, sizes.taps),
        "ssm_norm": (sizes.head_size,),
        "ssm_out": (hidden, sizes.value_width),
    }
    if is_joined:
        return weights | {
            "attn_qkv_gate": (sizes.convolved_width + sizes.value_width, hidden),
            "ssm_beta_alpha": (2 * sizes.value_heads, hidden),
        }
    return weights | {
        "attn_qkv": (sizes.convolved_width, hidden),
        "attn_gate": (sizes.value_width, hidden),
        "ssm_beta": (sizes.value_heads, hidden),
        "ssm_alpha": (sizes.value_heads, hidden),
    }


def mlp_weights(sizes: Sizes) -> dict[str, Shape]:
    weights: dict[str, Shape] = {
        "ffn_up": (sizes.mlp, sizes.hidden),
        "ffn_down": (sizes.hidden, sizes.mlp),
    }
    if sizes.is_gated:
        weights["ffn_gate"] = weights["ffn_up"]
    if sizes.experts:
        weights = {f"{name}_exps": (sizes.experts, *each) for name, each in weights.items()}
        weights["ffn_gate_inp"] = (sizes.experts, sizes.hidden)
    return weights


def layer_tensors(family: str, sizes: Sizes, layer: int, is_joined: bool) -> dict[str, Shape]:
    if isinstance(sizes, Gemma4Sizes):
        return gemma4_files.layer_tensors(sizes, layer)
    mlp_norm = "post_attention_norm" if sizes.recurrence or family == "gpt_oss" else "ffn_norm"
    weights = {"attn_norm": (sizes.hidden,), mlp_norm: (sizes.hidden,), **mlp_weights(sizes)}
    others: dict[str, Shape] = {}
    if sizes.recurrence and sizes.is_recurrent(layer):
        weights |= recurrent_weights(sizes.hidden, sizes.recurrence, is_joined)
        others = dict.fromkeys(["ssm_a", "ssm_dt.bias"], (sizes.recurrence.value_heads,))
    else:
        weights |= attention_weights(family, sizes)
    if family == "gpt_oss":
        others = {f"{name}.bias": shape[:-1] for name, shape in weights.items() if len(shape) > 1}
        weights["attn_sinks"] = (sizes.heads,)
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def keeps_mxfp4(config: Config, matrix_type: Type) -> bool:
    """As shardlm does in a quantized format."""
    return "quantization_config" in config and matrix_type in (Type.Q8_0, Type.Q4_0)


def list_tensors(
    config: Config, matrix_type: Type, is_joined: bool
) -> dict[str, tuple[Shape, int]]:
    """Each tensor with the type that llama-quantize would give it."""
    family, sizes = config["model_type"], sizes_of(config)
    table = (sizes.vocabulary, sizes.hidden)
    shapes: dict[str, Shape] = {"output_norm.weight": (sizes.hidden,)}
    if isinstance(sizes, Gemma4Sizes):
        shapes |= gemma4_files.outer_tensors(sizes)
    for layer in range(sizes.layers):
        for name, shape in layer_tensors(family, sizes, layer, is_joined).items():
            shapes[f"blk.{layer}.{name}"] = shape

    head_type = matrix_type
    if matrix_type == Type.Q4_0:
        head_type = Type.Q6_K if sizes.hidden % gguf.QK_K == 0 else Type.Q8_0
    tensors: dict[str, tuple[Shape, int]] = {
        "token_embd.weight": (table, head_type if sizes.is_tied else matrix_type)
    }
    if family == "gpt2":
        tensors["position_embd.weight"] = ((sizes.context, sizes.hidden), Type.F32)
    for name, shape in shapes.items():
        is_quantized = len(shape) > 1 and not name.endswith(UNQUANTIZED_MATRICES)
        tensors[name] = (shape, matrix_type if is_quantized else Type.F32)
        if name.endswith("_exps.weight") and keeps_mxfp4(config, matrix_type):
            tensors[name] = (shape, MXFP4)
        if family == "gpt2":
            tensors[name.replace(".weight", ".bias")] = (shape[:1], Type.F32)
    for name, kind in {
        "per_layer_token_embd": head_type,
        "per_layer_model_proj": Type.BF16,
    }.items():
        if own := shapes.get(f"{name}.weight"):
            tensors[f"{name}.weight"] = (own, kind)
    if not sizes.is_tied:
        tensors["output.weight"] = (table, head_type)
    return tensors


def random_blocks(
    random: np.random.Generator, count: int, kind: int, gain: int
) -> NDArray[np.uint8]:
    """Valid blocks of that type. Drawing the bits is far quicker than quantizing."""
    if kind == Type.BF16:
        # Either sign, from 2^-7 to 2^-5 times the gain.
        bits = random.integers(2**16, size=(count, 1), dtype=np.uint16) & 0x80FF | 0x3C00
        return (bits + (int(math.log2(gain)) << 7)).view(np.uint8)
    blocks = random.integers(256, size=(count, BLOCKS[kind][1]), dtype=np.uint8)
    if kind == MXFP4:
        blocks[:, 0] = MXFP4_EXPONENT
        return blocks
    if kind == Type.Q8_0:
        blocks[blocks == 0x80] = 0  # The format never holds -128.
    place, scale = SCALES[kind]
    scales = (gain * scale * random.uniform(0.8, 1.2, (count, 1))).astype(np.float16)
    blocks[:, place : place + 2] = scales.view(np.uint8)
    return blocks


def random_bytes(
    random: np.random.Generator, name: str, count: int, kind: int, is_mixture: bool
) -> NDArray[np.uint8]:
    if name == gemma4_files.ROPE_DIVISORS:
        return gemma4_files.rope_divisors(count).view(np.uint8)
    if kind == Type.F32:
        least, most = RANGES.get(name.split(".", 2)[-1], (-1, 1))
        return random.uniform(least, most, count).astype(np.float32).view(np.uint8)
    gain = MIXTURE_EMBEDDING_GAIN if is_mixture and name == "token_embd.weight" else 1
    block_values, block_bytes = BLOCKS[kind]
    blocks = count // block_values
    pool = random_blocks(random, min(blocks, POOL_BLOCKS), kind, gain)
    return np.resize(pool, blocks * block_bytes)


def describe_recurrence(writer: gguf.GGUFWriter, sizes: Recurrence, rotated: int) -> None:
    writer.add_uint32(f"{writer.arch}.full_attention_interval", sizes.interval)
    writer.add_ssm_conv_kernel(sizes.taps)
    writer.add_ssm_state_size(sizes.head_size)
    writer.add_uint32(f"{writer.arch}.ssm.group_count", sizes.key_heads)
    writer.add_ssm_time_step_rank(sizes.value_heads)
    writer.add_ssm_inner_size(sizes.value_width)
    # The rotated pairs are dealt out to time, height and width, which for text are all alike.
    writer.add_rope_dimension_sections([len(range(at, rotated // 2, 3)) for at in range(3)] + [0])


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    sizes = sizes_of(config)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.hidden)
    writer.add_block_count(sizes.layers)
    writer.add_head_count(sizes.heads)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(sizes.chosen_experts)
        writer.add_expert_feed_forward_length(sizes.mlp)
    if isinstance(sizes, Gemma4Sizes):
        gemma4_files.describe(writer, sizes, config["final_logit_softcapping"])
        return
    writer.add_feed_forward_length(sizes.mlp)
    if config["model_type"] == "gpt2":
        writer.add_layer_norm_eps(1e-5)
        return
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    rotated = int(sizes.head_size * config.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-5)
    if config["model_type"] == "gpt_oss":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config["rope_scaling"]["factor"])
        original = config["rope_scaling"]["original_max_position_embeddings"]
        writer.add_rope_scaling_orig_ctx_len(original)
    if sizes.recurrence:
        describe_recurrence(writer, sizes.recurrence, rotated)


def random_file(
    cache: Path, name: str, config: Config, weights: str, may_join: bool = False
) -> Path:
    """llama.cpp's converter joins a recurrent layer's inputs, which ik_llama.cpp cannot read."""
    family, sizes = config["model_type"], sizes_of(config)
    is_joined = may_join and sizes.recurrence is not None
    form = "-joined" * is_joined + "-MXFP4" * keeps_mxfp4(config, TYPES[weights])
    path = cache / f"random-{name}-{TYPES[weights].name}{form}.gguf"
    if path.exists():
        return path
    tensors = list_tensors(config, TYPES[weights], is_joined)
    with appearing_whole(path) as partial:
        writer = gguf.GGUFWriter(partial, ARCHITECTURES.get(family) or family)
        describe(writer, config)
        for key, (shape, kind) in tensors.items():
            size_bytes = math.prod(shape) // BLOCKS[kind][0] * BLOCKS[kind][1]
            # Given unsigned bytes, the writer would look the type up.
            writer.add_tensor_info(key, shape, np.dtype(np.int8), size_bytes, cast("Type", kind))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        random = np.random.default_rng(0)
        for key, (shape, kind) in tensors.items():
            count = math.prod(shape)
            writer.write_tensor_data(random_bytes(random, key, count, kind, sizes.experts > 0))
        writer.close()
    return path


def model_name(folder: Path) -> str:
    """A folder in the hub's cache is named after its commit, and the model is further up."""
    folder = folder.resolve()
    is_snapshot = folder.parent.name == "snapshots"
    return folder.parents[1].name.split("--")[-1] if is_snapshot else folder.name


def converted_file(cache: Path, folder: Path, kind: str, converter: Path, programs: Path) -> Path:
    """By llama.cpp's own convert_hf_to_gguf.py, and the llama-quantize among its programs."""
    path = cache / f"{model_name(folder)}-{kind}.gguf"
    if path.exists():
        return path
    with appearing_whole(path) as partial:
        if kind in ("F32", "BF16"):
            flags = ("--outtype", kind.lower(), "--outfile", partial)
            output_of(sys.executable, converter, folder, *flags)
        else:
            exact = converted_file(cache, folder, "F32", converter, programs)
            output_of(programs / "llama-quantize", exact, partial, kind)
    return path


def tensor_bytes(path: Path) -> int:
    """A file's size without its tokenizer."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def add_conversion_flags(parser: argparse.ArgumentParser) -> None:
    for flag, text in {
        "--cache": "a folder to keep GGUF files in",
        "--llama": "the folder of llama.cpp's programs",
        "--converter": "llama.cpp's convert_hf_to_gguf.py, whose requirements must be installed",
    }.items():
        parser.add_argument(flag, type=Path, required=True, help=text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("--weights", choices=TYPES, default="q8")
    add_conversion_flags(parser)
    given = parser.parse_args()
    kind = TYPES[given.weights].name
    print(converted_file(given.cache, given.model, kind, given.converter, given.llama))


if __name__ == "__main__":
    main()
