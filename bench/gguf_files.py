"""GGUF files for the peers, kept in a cache folder: a shape with random weights, or a real model.

As a program, it converts a Hugging Face folder and prints the file's path.
"""

import argparse
import math
import sys
from pathlib import Path

import gguf
import numpy as np
from engines import appearing_whole, output_of
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from shapes import Config, Sizes, sizes_of

# What stands against each of shardlm's formats.
TYPES = {"f32": Type.F32, "bf16": Type.BF16, "q8": Type.Q8_0, "q4": Type.Q4_0}

# Where a block keeps its scale, and the scale that gives random integers a deviation near 0.02.
SCALES = {Type.Q8_0: (0, 2.7e-4), Type.Q4_0: (0, 4.3e-3), Type.Q6_K: (208, 1.5e-5)}

Shape = tuple[int, ...]


def layer_tensors(family: str, sizes: Sizes) -> dict[str, Shape]:
    hidden = sizes.hidden
    tensors: dict[str, Shape] = {
        "attn_norm": (hidden,),
        "attn_output": (hidden, sizes.query_width),
        "ffn_norm": (hidden,),
        "ffn_up": (sizes.mlp, hidden),
        "ffn_down": (hidden, sizes.mlp),
    }
    if family == "gpt2":
        return tensors | {"attn_qkv": (3 * hidden, hidden)}
    if family == "qwen3":
        tensors |= {"attn_q_norm": (sizes.head_size,), "attn_k_norm": (sizes.head_size,)}
    return tensors | {
        "attn_q": (sizes.query_width, hidden),
        "attn_k": (sizes.kv_width, hidden),
        "attn_v": (sizes.kv_width, hidden),
        "ffn_gate": (sizes.mlp, hidden),
    }


def list_tensors(config: Config, matrix_type: Type) -> dict[str, tuple[Shape, Type]]:
    """Each tensor with the type that llama-quantize would give it."""
    family, sizes = config["model_type"], sizes_of(config)
    table = (sizes.vocabulary, sizes.hidden)
    shapes: dict[str, Shape] = {"output_norm": (sizes.hidden,)}
    for layer in range(sizes.layers):
        shapes |= {
            f"blk.{layer}.{name}": each for name, each in layer_tensors(family, sizes).items()
        }

    head_type = matrix_type
    if matrix_type == Type.Q4_0:
        head_type = Type.Q6_K if sizes.hidden % gguf.QK_K == 0 else Type.Q8_0
    tensors: dict[str, tuple[Shape, Type]] = {
        "token_embd.weight": (table, head_type if sizes.is_tied else matrix_type)
    }
    if family == "gpt2":
        tensors["position_embd.weight"] = ((sizes.context, sizes.hidden), Type.F32)
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = (shape, matrix_type if len(shape) == 2 else Type.F32)
        if family == "gpt2":
            tensors[f"{name}.bias"] = (shape[:1], Type.F32)
    if not sizes.is_tied:
        tensors["output.weight"] = (table, head_type)
    return tensors


def random_bytes(random: np.random.Generator, count: int, kind: Type) -> NDArray[np.uint8]:
    """Valid values of that type. Drawing the bits is far quicker than quantizing."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if kind == Type.F32:
        return random.uniform(-1, 1, count).astype(np.float32).view(np.uint8)
    if kind == Type.BF16:
        # Either sign, from 2^-7 to 2^-5.
        return (random.integers(2**16, size=count, dtype=np.uint16) & 0x80FF | 0x3C00).view(
            np.uint8
        )
    blocks = random.integers(256, size=(count // block_values, block_bytes), dtype=np.uint8)
    if kind == Type.Q8_0:
        blocks[blocks == 0x80] = 0  # The format never holds -128.
    place, scale = SCALES[kind]
    scales = (scale * random.uniform(0.8, 1.2, (len(blocks), 1))).astype(np.float16)
    blocks[:, place : place + 2] = scales.view(np.uint8)
    return blocks


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    sizes = sizes_of(config)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.mlp)
    writer.add_block_count(sizes.layers)
    writer.add_head_count(sizes.heads)
    if config["model_type"] == "gpt2":
        writer.add_layer_norm_eps(1e-5)
        return
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    writer.add_rope_dimension_count(sizes.head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-5)


def random_file(cache: Path, name: str, config: Config, weights: str) -> Path:
    path = cache / f"random-{name}-{TYPES[weights].name}.gguf"
    if path.exists():
        return path
    tensors = list_tensors(config, TYPES[weights])
    with appearing_whole(path) as partial:
        writer = gguf.GGUFWriter(partial, config["model_type"])
        describe(writer, config)
        for key, (shape, kind) in tensors.items():
            in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(key, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        random = np.random.default_rng(0)
        for shape, kind in tensors.values():
            writer.write_tensor_data(random_bytes(random, math.prod(shape), kind))
        writer.close()
    return path


def model_name(folder: Path) -> str:
    """A folder in the hub's cache is named after its commit, and the model is further up."""
    folder = folder.resolve()
    is_snapshot = folder.parent.name == "snapshots"
    return folder.parents[1].name.split("--")[-1] if is_snapshot else folder.name


def converted_file(
    cache: Path, folder: Path, weights: str, converter: Path, programs: Path
) -> Path:
    """By llama.cpp's own convert_hf_to_gguf.py, and the llama-quantize among its programs."""
    path = cache / f"{model_name(folder)}-{TYPES[weights].name}.gguf"
    if path.exists():
        return path
    with appearing_whole(path) as partial:
        if weights in ("f32", "bf16"):
            output_of(sys.executable, converter, folder, "--outtype", weights, "--outfile", partial)
        else:
            exact = converted_file(cache, folder, "f32", converter, programs)
            output_of(programs / "llama-quantize", exact, partial, TYPES[weights].name)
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
    print(converted_file(given.cache, given.model, given.weights, given.converter, given.llama))


if __name__ == "__main__":
    main()
