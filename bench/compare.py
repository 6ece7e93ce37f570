"""Times shardlm against llama.cpp and ik_llama.cpp in turn, on the same cores, shapes and lengths.

It uses one hardware thread of each core that it is allowed, so choose the cores with taskset.
"""

import argparse
import json
import os
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import peers
import ratios
from engines import Workload
from first_token import PROMPT_IDS
from shapes import MIXTURE_LAYERS, SHAPES, cut_to, sizes_of
from trials import Bench, Case

SMALL, LARGE = "SmolLM2-135M", "Llama-3.2-1B"
FORMATS = ["bf16", "q8", "q4"]
# Smaller models are warmed up and timed twice, as the first touch of buffers would show.
LEAST_LARGE_WEIGHTS = 3e8


@dataclass(frozen=True)
class Work:
    """With the shapes and formats that it runs on unless others are asked for."""

    shapes: list[str]
    formats: list[str]
    input_length: int
    steps: int


WORKS = {
    "single": Work([SMALL, LARGE], FORMATS, 512, 32),
    "families": Work(["Qwen3-30B-A3B", "Qwen3.5-0.8B"], ["q4"], 512, 64),
    "batches": Work([LARGE], ["q8"], 32, 12),
    "deep": Work([SMALL], ["q8"], 4096, 32),
    "ranks": Work([SMALL, LARGE], ["q8"], 512, 32),
    "start": Work([LARGE], ["q8"], len(PROMPT_IDS), 0),
}
WORKS_OF_ANY_LENGTH = ("single", "families", "ranks")


def plan_cases(given: argparse.Namespace) -> list[Case]:
    cases = []
    for name, work in WORKS.items():
        if name not in given.works:
            continue
        length = given.input_length if name in WORKS_OF_ANY_LENGTH else work.input_length
        for whole in given.shapes or work.shapes:
            shape, config = cut_to(whole, given.layers)
            sizes, workload = sizes_of(config), Workload(length, work.steps + 1, 0, 1)
            if length + workload.output_length > sizes.context:
                print(f"{shape} has too short a context for {name}", file=sys.stderr)
                continue
            if sizes.multiplied_weights < LEAST_LARGE_WEIGHTS and length < peers.LONG_CONTEXT:
                workload = replace(workload, warm_up=1, iterations=2)
            formats = given.formats or work.formats
            cases += [Case(name, shape, config, each, workload) for each in formats]
    return cases


def physical_cores() -> list[int]:
    by_siblings: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_siblings.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(by_siblings.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    lengths_help = f"for {', '.join(WORKS_OF_ANY_LENGTH)}"
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--llama", type=Path, help="the folder of llama.cpp's llama-batched-bench")
    add("--ik", type=Path, help="the same for ik_llama.cpp, with its llama-bench too")
    add("--cache", type=Path, required=True, help="a folder to keep the models' files in")
    add("--works", nargs="+", choices=WORKS, default=list(WORKS))
    add("--shapes", nargs="+", choices=SHAPES, help="default: each work's own")
    add("--formats", nargs="+", choices=FORMATS, help="default: each work's own")
    add("--input-length", type=int, default=WORKS["single"].input_length, help=lengths_help)
    add("--layers", type=int, default=MIXTURE_LAYERS, help="the most for a mixture or Gemma 4")
    add("--rounds", type=int, default=5, help="0 only writes the models' files")
    add("--isa", help="shardlm's instruction set; give peers that were built for the same")
    add("--all-settings", action="store_true", help="also the peers' settings that seldom win")
    add("--chart", type=Path, help="an SVG file to draw the ratios in")
    add("--json", type=Path, help="a file to save every timing in, after each round")
    given = parser.parse_args()
    if given.layers < 1:
        parser.error("--layers must be at least 1")
    return given


def main() -> None:
    given = parse_arguments()
    # shardlm does not use AMX, so the comparison is without it. PyTorch has yet to load.
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2" if given.isa == "avx2" else "AVX512_CORE_BF16"
    os.environ["MKL_ENABLE_INSTRUCTIONS"] = "AVX512_E3"
    cores = physical_cores()
    os.sched_setaffinity(0, cores)
    folders = {peers.LLAMA: given.llama, peers.IK: given.ik}
    folders = {engine: folder for engine, folder in folders.items() if folder}
    bench = Bench(given.program, given.isa, cores, folders, given.all_settings, given.cache)
    cases = plan_cases(given)
    for case in cases:
        bench.write_models(case)
    if given.rounds < 1 or not cases:
        return

    for round_index in range(given.rounds):
        for case in cases:
            print(f"round {round_index + 1}: {case}", file=sys.stderr)
            bench.run(case, backwards=round_index % 2 == 1)
        if given.json:
            report = {"cores": cores, "isa": given.isa, "limits": bench.measured_limits}
            given.json.write_text(json.dumps(report | {"rows": list(map(vars, bench.rows))}))

    print(f"{len(cores)} cores, {given.rounds} rounds. Medians, in tokens/s unless marked.")
    for name, values in bench.measured_limits.items():
        print(f"{name}: {ratios.with_spread(statistics.median(values), values, '.1f')}.")
    print()
    ratios.print_table(bench.rows)
    if given.chart:
        given.chart.write_text(ratios.draw_chart(bench.rows))


if __name__ == "__main__":
    main()
