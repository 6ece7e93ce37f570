"""Times sixteen clients on four adapters against the same requests on a server with none, in turn.

The requests are those of serving.py, and the adapters those of adapter.py.
"""

import argparse
import dataclasses
import functools
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import ratios
from adapter import save_random_adapter
from engines import output_of, print_header, print_row, real_model_parser
from serving import Timing, random_batch, time_server
from trials import take_turns


def parse_arguments() -> argparse.Namespace:
    parser = real_model_parser(__doc__)
    add = parser.add_argument
    add("--adapters", type=int, default=4)
    add("--lora-rank", type=int, default=16)
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5)
    given = parser.parse_args()
    if min(given.adapters, given.lora_rank, given.rounds) < 1:
        parser.error("--adapters, --lora-rank and --rounds must be at least 1")
    return given


def main() -> None:
    given = parse_arguments()
    model = Path(output_of(given.program, "download", given.model).splitlines()[-1])
    # Drafts would be as lucky as each model's replies happen to be.
    command: list[object] = [given.program, "serve", "--model", model, "--draft", "off"]
    command += ["--weights", given.weights, "--threads", given.threads]
    asks = random_batch(random.Random(0))
    names = [f"adapter{index}" for index in range(given.adapters)]
    dealt = [
        dataclasses.replace(ask, model=names[index % len(names)]) for index, ask in enumerate(asks)
    ]
    with tempfile.TemporaryDirectory() as folder:
        # Each name gets factors of its own in memory.
        save_random_adapter(model, given.lora_rank, Path(folder))
        named = [word for name in names for word in ("--adapter", f"{name}={folder}")]
        turns: dict[str, Callable[[], Timing]] = {
            "base": functools.partial(time_server, command, asks),
            "adapters": functools.partial(time_server, [*command, *named], dealt),
        }
        rounds = [take_turns(turns, backwards=index % 2 == 1) for index in range(given.rounds)]

    tokens = sum(ask.reply_length for ask in asks)
    base, adapted = (
        tokens / statistics.median(each[name].seconds for each in rounds) for name in turns
    )
    spread = [each["base"].seconds / each["adapters"].seconds for each in rounds]
    print(f"{given.model} in {given.weights}, {given.threads} threads, {given.rounds} rounds\n")
    print_header("Base, tokens/s", f"{len(names)} adapters, tokens/s", "Ratio (least to most)")
    print_row(f"{base:.1f}", f"{adapted:.1f}", ratios.with_spread(adapted / base, spread, ".2f"))


if __name__ == "__main__":
    main()
