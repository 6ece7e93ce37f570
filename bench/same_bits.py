"""Times training with --same-bits on and off, in turns, on two ranks with a core each."""

import argparse
import tempfile
from pathlib import Path

import engines
import torch
import torch_engine
import trainers
import transformers
from fine_tuning import MIXTURE
from shapes import SHAPES

WARM_UP = 2
TOKENS = 1024
LORA = ("--lora-rank", "16")
# A shape, the length of its rows, and flags.
CASES = [
    ("SmolLM2-135M", 256, ("--strategy", "ddp")),
    ("SmolLM2-135M", 256, ("--strategy", "zero1")),
    ("SmolLM2-135M", 256, ("--strategy", "fsdp")),
    ("SmolLM2-135M", 32, ("--strategy", "zero1")),
    ("SmolLM2-135M", 256, LORA),
    ("SmolLM2-135M", 32, LORA),
    ("mixture", 256, LORA),
    ("mixture", 32, LORA),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/shardlm"))
    parser.add_argument("--steps", type=int, default=3, help="timed, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    engines.print_header("Shape", "Rows", "Flags", "Tokens/s off", "On", "Time (least to most)")
    with tempfile.TemporaryDirectory() as scratch:
        for name, length, flags in CASES:
            shape, model = (SHAPES | {"mixture": MIXTURE})[name], Path(scratch, name)
            if not model.exists():
                torch_engine.build_transformers(shape, "bf16", "cpu").save_pretrained(model)
            batch = torch.randint(shape["vocab_size"], (TOKENS // length, length))
            rates: dict[str, list[float]] = {"off": [], "on": []}
            for way in [*rates] * arguments.rounds:
                steps = trainers.train_shardlm(
                    arguments.program,
                    model,
                    batch,
                    WARM_UP + arguments.steps,
                    *("--ranks", "2", "--threads", "1", "--same-bits", way, *flags),
                )
                rates[way].append(trainers.tokens_per_s(batch, steps[WARM_UP:]))
            rows = f"{len(batch)} x {length}"
            engines.print_row(name, rows, " ".join(flags), *engines.compare(*rates.values()))


if __name__ == "__main__":
    main()
