"""Times `--split auto` against the even split, on two ranks of which one has half of its core.

A competitor takes that core for every other quarter of a millisecond, at real-time priority. So the
rank is steadily half as fast, and gains nothing by waiting, as it would under a cgroup's quota.
Without the right to that priority, the competitor is a plain busy loop.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from engines import compare, output_of, print_header, print_row
from shapes import SHAPES

TURN_S = 250e-6
SPLITS = ["auto", "1,1"]


def compete(parent: int) -> None:
    """Ends with its parent, however that does."""
    while os.getppid() == parent:
        phase = time.monotonic() % (2 * TURN_S)
        if phase > TURN_S and os.sched_getscheduler(0) == os.SCHED_FIFO:
            time.sleep(2 * TURN_S - phase)


@contextlib.contextmanager
def half_of(core: int) -> Iterator[str]:
    competitor = multiprocessing.get_context("fork").Process(target=compete, args=(os.getpid(),))
    competitor.start()
    assert competitor.pid is not None
    try:
        os.sched_setaffinity(competitor.pid, {core})
        try:
            os.sched_setscheduler(competitor.pid, os.SCHED_FIFO, os.sched_param(1))
            method = f"a real-time process that takes every other {1e3 * TURN_S:g} ms"
        except PermissionError:
            method = "a busy loop"
        yield method
    finally:
        competitor.kill()
        competitor.join()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    built = Path(__file__).resolve().parents[1] / "build" / "release" / "bin" / "shardlm"
    parser.add_argument("--program", type=Path, default=built)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.2-1B")
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--stages", type=int, choices=[1, 2], default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--cores",
        type=int,
        nargs=2,
        default=sorted(os.sched_getaffinity(0))[:2],
        help="two physical cores, in rising order; the second is held back",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if len(set(arguments.cores)) < 2:
        raise SystemExit("this needs two cores")
    os.sched_setaffinity(0, arguments.cores)
    results: dict[str, list[dict[str, float]]] = {split: [] for split in SPLITS}
    chosen: list[str] = []
    with tempfile.TemporaryDirectory() as folder, half_of(arguments.cores[1]) as method:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        command = [arguments.program, "bench", "--model", folder, "--random-weights", "--json"]
        command += ["--weights", arguments.weights, "--ranks", 2, "--threads", 1]
        command += ["--input-length", 512, "--output-length", 9, "--iterations", 2]
        command += ["--stages", 2] if arguments.stages == 2 else []
        for turn in range(arguments.rounds):
            # Every other round goes backwards, so that a drift in speed favours neither.
            for split in reversed(SPLITS) if turn % 2 else SPLITS:
                output = output_of(*command, "--split", split)
                [result] = json.loads(output[output.index("{") :])["results"]
                if result["cores"] != [[core] for core in arguments.cores]:
                    raise SystemExit(f"the ranks ran on {result['cores']}; choose other --cores")
                results[split].append(result)
                chosen += re.findall(r"--split (\S+)", output)

    print(f"{arguments.shape}, {arguments.weights}. The second rank shares its core with {method}.")
    print(f"--split auto chose {'; '.join(chosen)}\n")
    print_header("Tokens/s", "--split auto", "Even split", "Ratio (least to most)")
    for work, phase in [("Prompt of 512", "context"), ("Generation", "generate")]:
        auto, even = ([run[f"{phase}_tokens_per_s"] for run in results[split]] for split in SPLITS)
        print_row(work, *compare(auto, even))


if __name__ == "__main__":
    main()
