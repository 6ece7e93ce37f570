"""Trains on one batch, over and over, with shardlm or with PyTorch.

Both multiply in bf16, keep f32 master weights, clip the gradient and use AdamW.
"""

import argparse
import contextlib
import itertools
import json
import resource
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch_engine
import transformers

LEARNING_RATE = 1e-4
# shardlm does not use AMX, so the comparison is without it. PyTorch reads these as it loads.
# They go by shardlm's --isa.
PEER_LIMITS = {
    None: {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16", "MKL_ENABLE_INSTRUCTIONS": "AVX512_E3"},
    "avx2": {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
    },
}
# Left alone, glibc gives each large tensor back to the system, and PyTorch faults it in again at
# every step.
PEER_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def peer_environment(isa: str | None) -> dict[str, str]:
    return PEER_LIMITS[isa] | PEER_ALLOCATOR


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    # The most that any rank has had resident so far.
    peak_mb: float


def add_arithmetic_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--isa", choices=["avx2"], help="holds both sides to it")
    parser.add_argument("--peer-precision", choices=["bf16", "f32"], default="bf16")


def tokens_per_s(batch: Any, steps: list[Step]) -> float:
    return float(batch.numel() / statistics.median(step.seconds for step in steps))


def train_shardlm(program: Path, model: Path, batch: Any, steps: int, *flags: str) -> list[Step]:
    rows = [{"input_ids": row} for row in batch.tolist()]
    return train_on_rows(program, model, rows, len(rows), steps, *flags)


def train_on_rows(
    program: Path, model: Path, rows: list[dict[str, Any]], batch_size: int, steps: int, *flags: str
) -> list[Step]:
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory) / "rows.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        values = {
            "model": model,
            "data": data,
            "output": Path(directory) / "output",
            "precision": "bf16",
            "batch-size": batch_size,
            "lr": LEARNING_RATE,
            "schedule": "constant",
            # It is killed long before, so that it saves nothing.
            "steps": 1000 * steps,
        }
        command = [str(program), "train", "--json", *flags]
        command += [word for name, value in values.items() for word in (f"--{name}", str(value))]
        with (
            (Path(directory) / "log").open("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            assert process.stdout is not None
            reports = [json.loads(line) for line in itertools.islice(process.stdout, steps)]
            process.kill()
            # The pipe closes once the ranks have gone too.
            process.stdout.read()
            if len(reports) < steps:
                raise SystemExit(Path(log.name).read_text())
    return [Step(each["seconds"], each["loss"], max(each["peak_rss_mb"])) for each in reports]


def load_for_training(folder: Path, device: str) -> Any:
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa"
    )
    return model.to(device).train()


def train_pytorch(model: Any, batch: Any, steps: int, autocast: bool = True) -> list[Step]:
    device = batch.device.type
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    losses = []

    def step() -> None:
        with torch.autocast(device, torch.bfloat16) if autocast else contextlib.nullcontext():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    return [
        Step(torch_engine.seconds_for(step, device), losses[-1], peak_mb()) for _ in range(steps)
    ]
