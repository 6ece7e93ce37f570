"""Times training by shardlm and by eager PyTorch on one GPU, from the same weights and rows.

Both multiply in bf16, keep f32 master weights, clip the gradient and use AdamW.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import engines
import torch
import transformers
from shapes import SHAPES

WARM_UP = 3
STEPS = WARM_UP + 10
LEARNING_RATE = 1e-4

# For each device, the shape, and the rows and tokens a row of each case. A CPU only tries the
# script.
PLANS = {
    "cuda": ("Llama-3.2-1B", [(4, 2048), (4, 512)]),
    "cpu": ("SmolLM2-135M", [(1, 8)]),
}


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float


def train_shardlm(program: Path, model: Path, batch: Any, device: str) -> list[Step]:
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory) / "rows.jsonl"
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batch.tolist()))
        flags = {
            "model": model,
            "data": data,
            "output": Path(directory) / "output",
            "device": device,
            "precision": "bf16",
            "batch-size": len(batch),
            "lr": LEARNING_RATE,
            "schedule": "constant",
            "weight-decay": 0,
            "max-grad-norm": 1,
            # It is killed long before, so that it saves nothing.
            "steps": 1000 * STEPS,
        }
        command = [str(program), "train", "--json"]
        command += [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            lines = list(itertools.islice(process.stdout, STEPS))
            process.kill()
    if len(lines) < STEPS:
        raise SystemExit(f"{program} stopped after {len(lines)} steps")
    return [Step(report["seconds"], report["loss"]) for report in map(json.loads, lines)]


def train_pytorch(folder: Path, batch: Any, device: str) -> list[Step]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    model.to(device).float().train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    batch = batch.to(device)
    losses = []

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return [Step(engines.seconds_for(step, device), losses[-1]) for _ in range(STEPS)]


def compare(program: Path, model: Path, batch: Any, device: str) -> None:
    torch.cuda.empty_cache()
    runs = train_shardlm(program, model, batch, device), train_pytorch(model, batch, device)
    ours, theirs = (
        batch.numel() / statistics.median(step.seconds for step in steps[WARM_UP:])
        for steps in runs
    )
    engines.print_row(
        " x ".join(map(str, batch.shape)),
        f"{ours:,.0f}",
        f"{theirs:,.0f}",
        f"{ours / theirs:.2f}",
        *(f"{steps[0].loss:.3f} to {steps[-1].loss:.3f}" for steps in runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/cuda/bin/shardlm"))
    parser.add_argument("--device", choices=PLANS, default="cuda")
    arguments = parser.parse_args()
    name, cases = PLANS[arguments.device]

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(f"Training the {name} shape on one batch for {STEPS} steps. Rates are tokens/s.\n")
    engines.print_header("Rows x tokens", "shardlm", "PyTorch", "Ratio", "Loss", "PyTorch's loss")
    with tempfile.TemporaryDirectory() as model:
        engines.build_transformers(SHAPES[name], "bf16", arguments.device).save_pretrained(model)
        for case in cases:
            batch = torch.randint(SHAPES[name]["vocab_size"], case)
            compare(arguments.program, Path(model), batch, arguments.device)


if __name__ == "__main__":
    main()
