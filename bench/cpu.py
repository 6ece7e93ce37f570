"""Times shardlm and transformers in turn on the same cores, and prints ratios of medians."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

# shardlm does not use AMX, so the comparison is without it. PyTorch reads these as it loads.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_BF16"
os.environ["MKL_ENABLE_INSTRUCTIONS"] = "AVX512_E3"

import engines
import torch
import torch_engine
import transformers
from shapes import SHAPES


def run_shape(name: str, arguments: argparse.Namespace) -> None:
    workload = engines.Workload(arguments.input_length, arguments.output_length, 1, 1)
    flags = ["--weights", arguments.weights, "--threads", str(arguments.threads)]
    model = torch_engine.build_transformers(SHAPES[name], arguments.weights, "cpu")
    ours, theirs = [], []
    for round_index in range(arguments.rounds):
        ours += engines.time_shardlm(arguments.program, SHAPES[name], workload, [1], *flags)
        # shardlm starts afresh in each round, while the model here stays warm.
        warm_up = 1 if round_index == 0 else 0
        theirs.append(torch_engine.time_transformers(model, replace(workload, warm_up=warm_up), 1))
    engines.print_row(
        name,
        *engines.compare([rates.prompt for rates in ours], [rates.prompt for rates in theirs]),
        *engines.compare(
            [rates.generation for rates in ours], [rates.generation for rates in theirs]
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/shardlm"))
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["SmolLM2-135M", "Llama-3.2-1B"]
    )
    parser.add_argument("--weights", choices=torch_engine.DTYPES, default="bf16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--input-length", type=int, default=512)
    parser.add_argument("--output-length", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    print(
        f"{arguments.weights} on {arguments.threads} threads "
        f"({torch.backends.cpu.get_cpu_capability()}); PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}. Rates are tokens/s.\n"
    )
    versus = ("transformers", "Ratio (least to most)")
    engines.print_header("Shape", "Prompt", *versus, "Generation", *versus)
    for name in arguments.shapes:
        run_shape(name, arguments)


if __name__ == "__main__":
    main()
