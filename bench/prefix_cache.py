"""Times the first token of a long prompt in a server that has just started, with --prefix-cache.

A round reads the prompt with no such cache, then with an empty one, and then loads it with
the files dropped from the system's page cache.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import clients
import ratios
from engines import print_header, print_row, real_model_parser
from serving import random_prompt


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token_s(ask: clients.Ask, *command: object) -> float:
    with clients.running(*command) as port:
        return clients.time_first_token(port, ask)


def parse_arguments() -> argparse.Namespace:
    parser = real_model_parser(__doc__)
    add = parser.add_argument
    add("--tokens", type=int, default=8000, help="in the prompt")
    add("--ranks", type=int, default=1)
    add("--folder", type=Path, default=Path("build"), help="on the disk that is to be timed")
    add("--pause", type=float, default=0, help="seconds between the stop and the restart")
    add("--rounds", type=int, default=3)
    given = parser.parse_args()
    if min(given.tokens, given.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    return given


def main() -> None:
    given = parse_arguments()
    command = [given.program, "serve", "--model", given.model, "--weights", given.weights]
    command += ["--ranks", given.ranks]
    ask = clients.Ask(random_prompt(random.Random(0), given.tokens), 1)
    rounds: list[dict[str, float]] = []
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            cached = [*command, "--prefix-cache", folder]
            times = {"No cache": first_token_s(ask, *command)}
            times["An empty cache"] = first_token_s(ask, *cached)
            drop_from_page_cache(Path(folder))
            # A virtual machine may give its free memory back meanwhile, and be slow to touch it.
            time.sleep(given.pause)
            times["From the disk"] = first_token_s(ask, *cached)
            stored = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
        rounds.append(times)

    print(f"{given.model} in {given.weights}, {stored / 2**20:.0f} MiB, {given.rounds} rounds\n")
    print_header("Start", "First token, s", "Times sooner (least to most)")
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    for name, seconds in medians.items():
        spread = [each["No cache"] / each[name] for each in rounds]
        ratio = ratios.with_spread(medians["No cache"] / seconds, spread, ".2f")
        print_row(name, f"{seconds:.2f}", ratio)


if __name__ == "__main__":
    main()
