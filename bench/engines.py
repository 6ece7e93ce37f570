"""What the benchmarks share: a workload, shardlm's rates on it, and Markdown tables."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shapes import Config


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


def real_model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    add("--weights", default="q8")
    return parser


def output_of(*command: object) -> str:
    """Both streams of a program. If it fails, the benchmark ends with its last words."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        raise SystemExit(f"cannot run {words[0]}: {error.strerror}") from error
    output = result.stdout.decode(errors="replace")
    if result.returncode != 0:
        raise SystemExit(f"{output[-2000:]}\n{' '.join(words)} ended with {result.returncode}")
    return output


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Lends another name to write under, so that the cache never holds half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"writing {path}", file=sys.stderr)
    partial = path.with_name(path.name + ".part")
    yield partial
    partial.replace(path)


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
