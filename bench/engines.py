"""Runs the same greedy generation on shardlm and on transformers, with random weights."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from shapes import Config

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


@dataclass(frozen=True)
class Workload:
    input_length: int
    output_length: int
    warm_up: int
    iterations: int


@dataclass(frozen=True)
class Rates:
    """Tokens a second."""

    prompt: float
    generation: float


def seconds_for(work: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def time_shardlm(
    program: Path, config: Config, workload: Workload, batch_sizes: list[int], *flags: str
) -> list[Rates]:
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        (folder / "config.json").write_text(json.dumps(config))
        settings = folder / "input.json"
        settings.write_text(json.dumps(vars(workload) | {"batch_sizes": batch_sizes}))
        command = [str(program), "bench", "--random-weights", "--json", *flags]
        command += ["--model", directory, "--input-config", str(settings)]
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return [
        Rates(result["context_tokens_per_s"], result["generate_tokens_per_s"])
        for result in report["results"]
    ]


def build_transformers(config: Config, weights: str, device: str) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config),
            dtype=DTYPES[weights],
            attn_implementation="sdpa",
        ).eval()


def time_transformers(model: Any, workload: Workload, batch_size: int) -> Rates:
    """The same greedy loop as shardlm's, without the bookkeeping of generate()."""
    device = model.device.type
    shape = (batch_size, workload.input_length)
    prompts = torch.randint(model.config.vocab_size, shape, device=device)
    steps = workload.output_length - 1

    def run_once() -> tuple[float, float]:
        cache = transformers.DynamicCache(config=model.config)
        tokens = [prompts]

        def step() -> None:
            logits = model(tokens[-1], past_key_values=cache, logits_to_keep=1).logits
            tokens.append(logits.argmax(-1))

        prompt_s = seconds_for(step, device)
        return prompt_s, sum(seconds_for(step, device) for _ in range(steps))

    with torch.inference_mode():
        runs = [run_once() for _ in range(workload.warm_up + workload.iterations)]
    prompt_s, generation_s = map(statistics.median, zip(*runs[workload.warm_up :], strict=True))
    return Rates(prompts.numel() / prompt_s, batch_size * steps / generation_s)


def compare(ours: list[float], theirs: list[float]) -> list[str]:
    """Both medians, and their ratio with the range of the rounds' own ratios."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    our_median, their_median = statistics.median(ours), statistics.median(theirs)
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    return [f"{our_median:.1f}", f"{their_median:.1f}", f"{our_median / their_median:.2f} {spread}"]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
