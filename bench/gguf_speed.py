"""Times shardlm against llama.cpp and ik_llama.cpp on the same GGUF files, in turn.

It also gives the weights' memory, and times a start against reading the file, as cached_start.py
does for the weight cache.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import peers
import ratios
from cached_start import LEAST_WORK, evict
from compare import physical_cores
from engines import Rates, Workload, compare, output_of, print_header, print_row
from first_token import first_line_of, read_into_page_cache
from trials import take_turns

WORKLOAD = Workload(input_length=512, output_length=33, warm_up=1, iterations=1)


def time_shardlm(given: argparse.Namespace, file: Path, threads: int) -> list[Rates]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as settings:
        json.dump(vars(WORKLOAD), settings)
        settings.flush()
        flags = ["--model", file, "--threads", threads, "--input-config", settings.name, "--json"]
        flags += ["--isa", given.isa] * bool(given.isa) + ["--kv", given.kv] * bool(given.kv)
        [result] = json.loads(first_line_of(given.program, "bench", *flags)[1])["results"]
    return [Rates(result["context_tokens_per_s"], result["generate_tokens_per_s"])]


def compare_rates(given: argparse.Namespace, threads: int) -> None:
    folders = {peers.LLAMA: given.llama, peers.IK: given.ik}
    rivals = peers.peers_for(folders, WORKLOAD, given.all_settings, is_mixture=False)
    rows = []
    for file in given.files:
        read_into_page_cache(file)
        turns: dict[str, Callable[[], list[Rates]]] = {
            peer.name: functools.partial(peer.time, file, WORKLOAD, [1], threads) for peer in rivals
        }
        turns[ratios.OURS] = functools.partial(time_shardlm, given, file, threads)
        prompt, generation = (ratios.Row(file.stem, "", work) for work in ("prompt", "generation"))
        for index in range(given.rounds):
            print(f"round {index + 1}: {file}", file=sys.stderr)
            for engine, [rates] in take_turns(turns, backwards=index % 2 == 1).items():
                prompt.by_engine[engine].append(rates.prompt)
                generation.by_engine[engine].append(rates.generation)
        rows += [prompt, generation]
    ratios.print_table(rows)


def compare_starts(given: argparse.Namespace) -> None:
    print_header("File", "Memory / file", "The file is", "Start, ms", "Reading, ms", "Ratio")
    for file in given.files:
        [rank] = json.loads(output_of(given.program, "plan", "--model", file, "--json"))["ranks"]
        share = rank["weights_mb"] * 2**20 / file.stat().st_size
        for state, prepare in {"In the page cache": read_into_page_cache, "Evicted": evict}.items():
            starts, readings = [], []
            for _ in range(given.rounds):
                prepare(file)
                start = first_line_of(given.program, "bench", "--model", file, *LEAST_WORK)[0]
                starts.append(1000 * start)
                prepare(file)
                start = time.perf_counter()
                read_into_page_cache(file)
                readings.append(1000 * (time.perf_counter() - start))
            print_row(file.stem, f"{share:.3f}", state, *compare(starts, readings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path)
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--llama", type=Path, help="the folder of llama.cpp's llama-batched-bench")
    add("--ik", type=Path, help="the same for ik_llama.cpp; with neither, starts are timed")
    add("--isa", help="shardlm's instruction set; give peers that were built for the same")
    add("--kv", help="shardlm's KV cache, where the peer's best setting has 8 bits")
    add("--all-settings", action="store_true", help="also the peers' settings that seldom win")
    add("--rounds", type=int, default=3)
    given = parser.parse_args()
    if bool(given.llama) != bool(given.ik):
        parser.error("give both --llama and --ik, or neither")
    cores = physical_cores()
    os.sched_setaffinity(0, cores)
    if given.llama:
        compare_rates(given, len(cores))
    else:
        compare_starts(given)


if __name__ == "__main__":
    main()
