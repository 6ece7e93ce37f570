"""Times a start from the weight cache against plainly reading the cache's files, in turn.

A start lasts from launching `shardlm bench` until it reports on a prompt of one token and one step
of generation. Reading takes the files one after another through a buffer of 1 MiB, as cat would.
Both are timed with the files in the page cache, and evicted from it.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ratios
from engines import print_header, print_row
from first_token import first_line_of, read_into_page_cache
from shapes import MIXTURE_LAYERS, SHAPES, cut_to
from trials import take_turns

LEAST_WORK = ("--input-length", 1, "--output-length", 2, "--warm-up", 0, "--iterations", 1)


def files_in(cache: Path) -> list[Path]:
    return sorted(path for path in cache.rglob("*") if path.is_file())


def read_all(cache: Path) -> None:
    for path in files_in(cache):
        read_into_page_cache(path)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # Pages that have yet to be written would stay.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def evict_all(cache: Path) -> None:
    for path in files_in(cache):
        evict(path)


PREPARATIONS = {"In the page cache": read_all, "Evicted": evict_all}


def seconds_to_read(cache: Path) -> float:
    start = time.perf_counter()
    read_all(cache)
    return time.perf_counter() - start


def versions_of(cache: Path) -> list[tuple[Path, int, int]]:
    return [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in files_in(cache)]


def compare_starts(command: list[object], cache: Path, rounds: int) -> None:
    def seconds_to_start() -> float:
        return first_line_of(*command, "--weight-cache", cache)[0]

    def timed_after(prepare: Callable[[Path], None], timer: Callable[[], float]) -> float:
        prepare(cache)
        return timer()

    building_s = seconds_to_start()
    written = versions_of(cache)
    if not written:
        raise SystemExit(f"shardlm left no files in {cache}")

    timers = {"start": seconds_to_start, "reading": lambda: seconds_to_read(cache)}
    results: dict[str, list[dict[str, float]]] = {state: [] for state in PREPARATIONS}
    for round_index in range(rounds):
        for state, prepare in PREPARATIONS.items():
            turns: dict[str, Callable[[], float]] = {
                name: functools.partial(timed_after, prepare, timer)
                for name, timer in timers.items()
            }
            results[state].append(take_turns(turns, backwards=round_index % 2 == 1))
        if versions_of(cache) != written:
            raise SystemExit("shardlm wrote its cache again, so that was no start from it")

    size_gb = sum(size for _, _, size in written) / 1e9
    print(f"{size_gb:.2f} GB, {rounds} rounds. The start that wrote it took {building_s:.2f} s.\n")
    print_header("Files", "Start, s", "Reading, s", "Start over reading (least to most)")
    for state, timings in results.items():
        start, reading = (statistics.median(each[name] for each in timings) for name in timers)
        spread = [each["start"] / each["reading"] for each in timings]
        ratio = ratios.with_spread(start / reading, spread, ".2f")
        print_row(state, f"{start:.2f}", f"{reading:.2f}", ratio)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--scratch", type=Path, required=True, help="a folder on the disk to time, not in memory")
    add("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    add("--layers", type=int, default=MIXTURE_LAYERS, help="the most for a mixture or Gemma 4")
    add("--model", type=Path, help="a Hugging Face folder, instead of a shape with random weights")
    add("--weights", default="q4")
    add("--ranks", type=int, default=1)
    add("--rounds", type=int, default=5)
    given = parser.parse_args()
    if min(given.layers, given.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    return given


def main() -> None:
    given = parse_arguments()
    command = [given.program, "bench", *LEAST_WORK, "--batch-sizes", 1, "--json"]
    command += ["--weights", given.weights, "--ranks", given.ranks]
    given.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.scratch) as directory:
        folder = Path(directory)
        if given.model:
            name = str(given.model)
            command += ["--model", given.model]
        else:
            name, config = cut_to(given.shape, given.layers)
            (folder / "config.json").write_text(json.dumps(config))
            command += ["--model", folder, "--random-weights"]
        print(f"{name} in {given.weights}", flush=True)
        compare_starts(command, folder / "cache", given.rounds)


if __name__ == "__main__":
    main()
