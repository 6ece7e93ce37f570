"""Times shardlm and transformers on one GPU, in bf16 with random weights, and prints a table."""

import argparse
from pathlib import Path
from typing import Any

import engines
import torch
import torch_engine
import transformers
from shapes import SHAPES

OUTPUT_LENGTH = 32
BF16_BYTES = 2

# For each device, the shapes, and the batch sizes by prompt length. A CPU only tries the script.
PLANS = {
    "cuda": (["Llama-3.1-8B", "Llama-3.2-1B"], {512: [1, 4, 16], 2048: [1], 16384: [1]}),
    "cpu": (["SmolLM2-135M"], {8: [1]}),
}


def memory_bandwidth(device: str) -> float:
    """Bytes read and written each second by a copy much larger than the caches."""
    size = 2**32 if device == "cuda" else 2**27
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    copies = 10

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)

    return 2 * size * copies / min(torch_engine.seconds_for(copy, device) for _ in range(5))


def bytes_per_step(model: Any, batch_size: int, input_length: int) -> float:
    """What an average generation step has to read: the layers, the head, and the KV cache."""
    config = model.config
    layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    per_position = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = batch_size * (input_length + OUTPUT_LENGTH / 2) * per_position
    return float(BF16_BYTES * (layers + model.lm_head.weight.numel() + cache))


def compare(
    name: str, cases: dict[int, list[int]], program: Path, device: str, bandwidth: float
) -> None:
    model = torch_engine.build_transformers(SHAPES[name], "bf16", device)
    for length, batch_sizes in cases.items():
        workload = engines.Workload(length, OUTPUT_LENGTH, warm_up=1, iterations=3)
        torch.cuda.empty_cache()
        flags = ("--device", device, "--weights", "bf16")
        all_ours = engines.time_shardlm(program, SHAPES[name], workload, batch_sizes, *flags)
        for batch_size, ours in zip(batch_sizes, all_ours, strict=True):
            theirs = torch_engine.time_transformers(model, workload, batch_size)
            read_rate = bytes_per_step(model, batch_size, length) * ours.generation / batch_size
            engines.print_row(
                name,
                f"{batch_size} x {length}",
                f"{ours.prompt:,.0f}",
                f"{theirs.prompt:,.0f}",
                f"{ours.prompt / theirs.prompt:.2f}",
                f"{ours.generation:,.0f}",
                f"{theirs.generation:,.0f}",
                f"{ours.generation / theirs.generation:.1f}",
                f"{read_rate / bandwidth:.0%}",
            )


def parse_arguments(description: str) -> tuple[Path, str]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--program", type=Path, default=Path("build/cuda/bin/shardlm"))
    parser.add_argument("--device", choices=PLANS, default="cuda")
    arguments = parser.parse_args()
    return arguments.program, arguments.device


def main() -> None:
    program, device = parse_arguments(__doc__)
    bandwidth = memory_bandwidth(device)
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, copying at "
        f"{bandwidth / 1e9:,.0f} GB/s; PyTorch {torch.__version__}, transformers "
        f"{transformers.__version__}. Rates are tokens/s.\n"
    )
    versus = ("transformers", "Ratio")
    engines.print_header(
        "Shape", "Batch x prompt", "Prompt", *versus, "Generation", *versus, "Of bandwidth"
    )
    names, cases = PLANS[device]
    for name in names:
        compare(name, cases, program, device, bandwidth)


if __name__ == "__main__":
    main()
