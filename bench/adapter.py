"""Times generation with a LoRA adapter on every projection against that without one, in turn.

The adapter is random, as its values do not change the speed. The rates are those that `shardlm
generate` reports for the tokens after the first.
"""

import argparse
import functools
import json
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import ratios
import torch
from engines import output_of, print_header, print_row, real_model_parser
from first_token import PROMPT_IDS
from safetensors import safe_open
from safetensors.torch import save_file
from trials import take_turns


def projections_in(model: Path) -> dict[str, list[int]]:
    """The outputs and inputs of each, in a model with Llama's names."""
    shapes = {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(lambda name: name.endswith("_proj.weight"), file.keys()):
                shapes[name.removesuffix(".weight")] = file.get_slice(name).get_shape()
    return shapes


def save_random_adapter(model: Path, rank: int, folder: Path) -> None:
    torch.manual_seed(0)
    tensors = {}
    for module, (outputs, inputs) in projections_in(model).items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = 0.01 * torch.randn(rank, inputs)
        tensors[f"base_model.model.{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def tokens_per_s(*command: object) -> float:
    output = output_of(*command)
    rate = re.search(r"more at ([\d.]+) tokens/s", output)
    if rate is None:
        raise SystemExit(f"{output[-2000:]}\nshardlm reported no rate")
    return float(rate[1])


def parse_arguments() -> argparse.Namespace:
    parser = real_model_parser(__doc__)
    add = parser.add_argument
    add("--lora-rank", type=int, default=16)
    add("--threads", type=int, default=2)
    add("--tokens", type=int, default=128, help="in each reply")
    add("--rounds", type=int, default=5)
    given = parser.parse_args()
    if min(given.lora_rank, given.rounds, given.tokens - 1) < 1:
        parser.error("--lora-rank and --rounds must be at least 1, and --tokens at least 2")
    return given


def main() -> None:
    given = parse_arguments()
    model = Path(output_of(given.program, "download", given.model).splitlines()[-1])
    command = [given.program, "generate", "--model", model, "--weights", given.weights]
    command += ["--prompt-ids", ",".join(map(str, PROMPT_IDS)), "--threads", given.threads]
    command += ["--max-tokens", given.tokens, "--ignore-eos", "--temperature", 0]
    with tempfile.TemporaryDirectory() as adapter:
        save_random_adapter(model, given.lora_rank, Path(adapter))
        turns: dict[str, Callable[[], float]] = {
            "without": functools.partial(tokens_per_s, *command),
            "with": functools.partial(tokens_per_s, *command, "--adapter", adapter),
        }
        rounds = [take_turns(turns, backwards=index % 2 == 1) for index in range(given.rounds)]

    plain, adapted = (statistics.median(each[name] for each in rounds) for name in turns)
    spread = [each["with"] / each["without"] for each in rounds]
    print(f"{given.model} in {given.weights}, {given.threads} threads, {given.rounds} rounds\n")
    print_header("LoRA rank", "Without, tokens/s", "With, tokens/s", "Ratio (least to most)")
    ratio = ratios.with_spread(adapted / plain, spread, ".2f")
    print_row(str(given.lora_rank), f"{plain:.1f}", f"{adapted:.1f}", ratio)


if __name__ == "__main__":
    main()
