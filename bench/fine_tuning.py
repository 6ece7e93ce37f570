"""Times LoRA and DPO by shardlm, and by PyTorch with PEFT and TRL, in turns on all the cores."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import engines
import torch
import torch_engine
import trainers
import transformers
from huggingface_hub import snapshot_download
from shapes import SHAPES, Config
from trainers import Step

WARM_UP = 1
LORA_RANK = 16
MIXTURE = SHAPES["Qwen3-30B-A3B"] | {"num_hidden_layers": 3, "num_experts": 32, "vocab_size": 16384}


@dataclass(frozen=True)
class Case:
    # A hub id, or a config to fill with random weights.
    model: str | Config
    rows: int = 2
    length: int = 512
    has_pairs: bool = False
    # What PyTorch is tried with.
    peers: list[dict[str, Any]] = field(default_factory=lambda: [{}])


CASES = {
    "lora": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "mixture": Case(
        MIXTURE,
        peers=[{"experts": "grouped_mm"}, {"experts": "eager"}],
    ),
    "qwen3.5": Case(SHAPES["Qwen3.5-0.8B"] | {"num_hidden_layers": 8, "vocab_size": 65536}),
    "dpo": Case("HuggingFaceTB/SmolLM2-360M-Instruct", length=256, has_pairs=True),
}


def make_rows(case: Case, steps: int) -> list[dict[str, Any]]:
    generator = random.Random(0)
    if not case.has_pairs:
        return [
            {"input_ids": generator.choices(range(16384), k=case.length)} for _ in range(case.rows)
        ]

    # Each word is a token. Every step has new pairs, so that none has its reference already.
    def half() -> str:
        return "".join(generator.choices([" the", " sea", " and", " sky"], k=case.length // 2))

    return [
        {"prompt": half(), "chosen": " yes" + half(), "rejected": " no" + half()}
        for _ in range(case.rows * steps)
    ]


def run_peer(job: dict[str, Any], isa: str | None) -> list[Step]:
    references = {"PYTHONPATH": os.environ["SHARDLM_REFERENCES"]}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("peft_engine.py")],
        input=json.dumps(job),
        env={**os.environ, **trainers.peer_environment(isa), **references},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return [Step(**step) for step in json.loads(done.stdout.splitlines()[-1])]


def compare(name: str, scratch: Path, arguments: argparse.Namespace) -> None:
    case, steps = CASES[name], WARM_UP + arguments.steps
    if isinstance(case.model, str):
        model = Path(snapshot_download(case.model, allow_patterns=["*.json", "model.safetensors"]))
    else:
        model = scratch / name
        torch_engine.build_transformers(case.model, "bf16", "cpu").save_pretrained(model)
    rows = make_rows(case, steps)
    job = {"model": str(model), "scratch": str(scratch), "rows": rows, "steps": steps}
    job |= {"batch_size": case.rows, "lora_rank": LORA_RANK, "precision": arguments.peer_precision}
    peers = case.peers + [peer | {"compiles": True} for peer in case.peers if arguments.compile]
    flags = ["--lora-rank", str(LORA_RANK), *(["--isa", arguments.isa] if arguments.isa else [])]

    runs = defaultdict(list)
    for _ in range(arguments.rounds):
        for weights in arguments.weights:
            runs[weights].append(
                trainers.train_on_rows(
                    arguments.program, model, rows, case.rows, steps, *flags, "--weights", weights
                )
            )
        for peer in peers:
            runs[json.dumps(peer)].append(run_peer(job | peer, arguments.isa))

    tokens = case.rows * case.length * (2 if case.has_pairs else 1)
    rates = {
        side: [tokens / statistics.median(step.seconds for step in run[WARM_UP:]) for run in done]
        for side, done in runs.items()
    }
    best = max(map(json.dumps, peers), key=lambda peer: statistics.median(rates[peer]))
    for weights in arguments.weights:
        engines.print_row(
            name,
            weights,
            *engines.compare(rates[weights], rates[best]),
            *(f"{runs[side][0][-1].peak_mb:,.0f}" for side in (weights, best)),
            " and ".join(f"{runs[side][0][0].loss:.3f}" for side in (weights, best)),
            best,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/shardlm"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--weights", nargs="+", default=["bf16"], help="of shardlm's base")
    trainers.add_arithmetic_flags(parser)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    parser.add_argument("--steps", type=int, default=2, help="timed, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    print(f"Adapters of rank {LORA_RANK} on every projection; PyTorch {torch.__version__}.\n")
    speed = ("Tokens/s", "PyTorch", "Ratio (least to most)")
    engines.print_header("Case", "Base", *speed, "MiB", "PyTorch", "First losses", "Its settings")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            compare(name, Path(scratch), arguments)


if __name__ == "__main__":
    main()
