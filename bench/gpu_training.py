"""Times training by shardlm and by eager PyTorch on one GPU, from the same weights and rows."""

import tempfile
from pathlib import Path
from typing import Any

import engines
import torch
import torch_engine
import trainers
from gpu import parse_arguments
from shapes import SHAPES

WARM_UP = 3
STEPS = WARM_UP + 10

# For each device, the shape, and the rows and tokens a row of each case. A CPU only tries the
# script.
PLANS = {
    "cuda": ("Llama-3.2-1B", [(4, 2048), (4, 512)]),
    "cpu": ("SmolLM2-135M", [(1, 8)]),
}


def compare(program: Path, model: Path, batch: Any, device: str) -> None:
    torch.cuda.empty_cache()
    runs = (
        trainers.train_shardlm(program, model, batch, STEPS, "--device", device),
        trainers.train_pytorch(trainers.load_for_training(model, device), batch.to(device), STEPS),
    )
    ours, theirs = (trainers.tokens_per_s(batch, steps[WARM_UP:]) for steps in runs)
    engines.print_row(
        " x ".join(map(str, batch.shape)),
        f"{ours:,.0f}",
        f"{theirs:,.0f}",
        f"{ours / theirs:.2f}",
        *(f"{steps[0].loss:.3f} to {steps[-1].loss:.3f}" for steps in runs),
    )


def main() -> None:
    program, device = parse_arguments(__doc__)
    name, cases = PLANS[device]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as model:
        torch_engine.build_transformers(SHAPES[name], "bf16", device).save_pretrained(model)
        print(f"Training the {name} shape on one batch for {STEPS} steps. Rates are tokens/s.\n")
        engines.print_header(
            "Rows x tokens", "shardlm", "PyTorch", "Ratio", "Loss", "PyTorch's loss"
        )
        for case in cases:
            compare(program, Path(model), torch.randint(SHAPES[name]["vocab_size"], case), device)


if __name__ == "__main__":
    main()
