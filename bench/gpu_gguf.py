"""Times shardlm on one GPU with GGUF files of random blocks, and prints a table.

It writes the files itself, as a GPU host has neither llama.cpp nor its package.
"""

import argparse
import json
import math
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import engines
import numpy as np
from shapes import SHAPES, Config, sizes_of

# For each device: the shape, the prompt's length and the batch sizes. A CPU only tries the script.
PLANS = {
    "cuda": (SHAPES["Llama-3.1-8B"], 512, [1, 4, 16]),
    "cpu": (SHAPES["Llama-3.2-1B"] | {"num_hidden_layers": 2, "vocab_size": 1024}, 8, [1]),
}
ALIGNMENT = 32
POOL_BLOCKS = 65521


class Type(NamedTuple):
    number: int
    block_values: int
    block_bytes: int
    # By their offsets, the f16 scales that give random codes a deviation near 0.02.
    scales: dict[int, float]


F32 = Type(0, 1, 4, {})
Q6_K = Type(14, 256, 210, {208: 1.5e-5})
TYPES = {
    "Q4_K_M": Type(12, 256, 144, {0: 8e-5, 2: 6e-4}),
    "Q6_K": Q6_K,
    "Q8_0": Type(8, 32, 34, {0: 2.7e-4}),
    "Q4_0": Type(2, 32, 18, {0: 4.3e-3}),
}


def list_tensors(config: Config, name: str) -> dict[str, tuple[tuple[int, ...], Type]]:
    """A head has at least six bits. In Q4_K_M, so do half of the value and down projections."""
    sizes, usual = sizes_of(config), TYPES[name]
    hidden = sizes.hidden
    tensors: dict[str, tuple[tuple[int, ...], Type]] = {
        "token_embd": ((sizes.vocabulary, hidden), usual),
        "output_norm": ((hidden,), F32),
        "output": ((sizes.vocabulary, hidden), usual if name == "Q8_0" else Q6_K),
    }
    for layer in range(sizes.layers):
        finer = Q6_K if name == "Q4_K_M" and layer % 2 == 0 else usual
        tensors |= {
            f"blk.{layer}.attn_norm": ((hidden,), F32),
            f"blk.{layer}.attn_q": ((sizes.query_width, hidden), usual),
            f"blk.{layer}.attn_k": ((sizes.kv_width, hidden), usual),
            f"blk.{layer}.attn_v": ((sizes.kv_width, hidden), finer),
            f"blk.{layer}.attn_output": ((hidden, sizes.query_width), usual),
            f"blk.{layer}.ffn_norm": ((hidden,), F32),
            f"blk.{layer}.ffn_gate": ((sizes.mlp, hidden), usual),
            f"blk.{layer}.ffn_up": ((sizes.mlp, hidden), usual),
            f"blk.{layer}.ffn_down": ((hidden, sizes.mlp), finer),
        }
    return tensors


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def entry(key: str, value: str | float) -> bytes:
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    if isinstance(value, int):
        return text(key) + struct.pack("<II", 4, value)
    return text(key) + struct.pack("<If", 6, value)


def pool_of(kind: Type) -> bytes:
    """The blocks that a tensor repeats."""
    if kind == F32:
        return np.ones(POOL_BLOCKS, np.float32).tobytes()
    blocks = np.random.default_rng(0).integers(0, 256, (POOL_BLOCKS, kind.block_bytes), np.uint8)
    for offset, scale in kind.scales.items():
        blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks.tobytes()


def write_file(path: Path, config: Config, name: str) -> None:
    sizes, tensors = sizes_of(config), list_tensors(config, name)
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "no_vocab",
        "llama.context_length": sizes.context,
        "llama.embedding_length": sizes.hidden,
        "llama.feed_forward_length": sizes.mlp,
        "llama.block_count": sizes.layers,
        "llama.attention.head_count": sizes.heads,
        "llama.attention.head_count_kv": sizes.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": config["rope_theta"],
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(entry(key, value) for key, value in metadata.items())
    # Each is a multiple of the alignment.
    lengths: list[int] = []
    for key, (shape, kind) in tensors.items():
        header += text(f"{key}.weight") + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        header += struct.pack("<IQ", kind.number, sum(lengths))
        lengths.append(math.prod(shape) // kind.block_values * kind.block_bytes)

    pools = {kind.number: memoryview(pool_of(kind)) for kind in (F32, Q6_K, TYPES[name])}
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for length, (_, kind) in zip(lengths, tensors.values(), strict=True):
            pool = pools[kind.number]
            file.writelines(pool[: length - done] for done in range(0, length, len(pool)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/cuda/bin/shardlm"))
    parser.add_argument("--device", choices=PLANS, default="cuda")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["Q4_K_M"])
    given = parser.parse_args()
    config, length, batch_sizes = PLANS[given.device]
    workload = engines.Workload(length, output_length=32, warm_up=1, iterations=3)

    print("Rates are tokens/s.\n")
    engines.print_header("Type", "File, GB", "Batch x prompt", "Prompt", "Generation")
    with tempfile.TemporaryDirectory() as directory:
        file, settings = Path(directory) / "model.gguf", Path(directory) / "input.json"
        settings.write_text(json.dumps(vars(workload) | {"batch_sizes": batch_sizes}))
        command = [given.program, "bench", "--json", "--device", given.device]
        command += ["--model", file, "--input-config", settings]
        for name in given.types:
            write_file(file, config, name)
            report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            for batch_size, result in zip(batch_sizes, report["results"], strict=True):
                engines.print_row(
                    name,
                    f"{file.stat().st_size / 1e9:.2f}",
                    f"{batch_size} x {length}",
                    f"{result['context_tokens_per_s']:,.0f}",
                    f"{result['generate_tokens_per_s']:,.0f}",
                )


if __name__ == "__main__":
    main()
