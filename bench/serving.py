"""Times `shardlm serve` against llama-server and against `shardlm generate`, in turn, in q8.

Sixteen clients stream replies of fixed lengths. No two prompts start alike. It uses one hardware
thread of each core that it is allowed, so choose the cores with taskset.
"""

import argparse
import functools
import json
import os
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import clients
import ratios
from clients import Ask
from compare import physical_cores
from engines import output_of
from gguf_files import model_name
from peers import HUGE_PAGES
from ratios import OURS, Row
from trials import take_turns

CLIENTS = 16
# Every batch of requests has each of these lengths once, paired at random.
PROMPT_LENGTHS = [16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512]
REPLY_LENGTHS = list(range(16, 256 + 1, 16))
PREFIX_LENGTH, QUESTION_LENGTH = 2000, 16
# In most vocabularies these are common words.
TOKEN_IDS = range(1000, 10000)

# Its cache of old prompts costs time, and here can save none.
LLAMA_FLAGS = ["-np", str(CLIENTS), "-cb", "--cache-ram", "0", "-lm", "none"]
LLAMA_SETTINGS = ["-fa on -no-kvu", "-fa on -kvu"]

OFFLINE = "shardlm generate"
GENERATE_SUMMARY = re.compile(r"^\[(\d+) tokens in [\d.]+ s, ([\d.]+) tokens/s", re.MULTILINE)


@dataclass(frozen=True)
class Timing:
    seconds: float
    first_tokens_s: list[float]


def random_prompt(generator: random.Random, length: int) -> list[int]:
    return generator.choices(TOKEN_IDS, k=length)


def random_batch(generator: random.Random) -> list[Ask]:
    lengths = (generator.sample(each, CLIENTS) for each in (PROMPT_LENGTHS, REPLY_LENGTHS))
    return [
        Ask(random_prompt(generator, prompt), reply) for prompt, reply in zip(*lengths, strict=True)
    ]


def time_server(command: list[object], asks: list[Ask]) -> Timing:
    generator = random.Random("warm-up")
    warm_up = [Ask(random_prompt(generator, 32), 4) for _ in range(CLIENTS)]
    with clients.running(*command) as port:
        clients.time_clients(port, warm_up, CLIENTS)
        return Timing(*clients.time_clients(port, asks, CLIENTS))


def time_offline(command: list[object], batches: list[list[Ask]]) -> Timing:
    """The same prompts and as many tokens, in batches that stay full: each reply has the mean
    length. Loading the model does not count."""
    reply = ("--max-tokens", sum(REPLY_LENGTHS) // CLIENTS, "--ignore-eos", "--temperature", 0)
    seconds = 0.0
    for batch in batches:
        with tempfile.NamedTemporaryFile("w") as prompts:
            prompts.writelines(json.dumps({"prompt_ids": ask.prompt}) + "\n" for ask in batch)
            prompts.flush()
            output = output_of(*command, "--input", prompts.name, *reply)
        tokens, tokens_per_s = GENERATE_SUMMARY.findall(output)[-1]
        seconds += int(tokens) / float(tokens_per_s)
    return Timing(seconds, [])


def time_prefix(command: list[object], generator: random.Random) -> list[float]:
    """The seconds to the first token of two questions that follow the same prefix."""
    warm_up, prefix = random_prompt(generator, 32), random_prompt(generator, PREFIX_LENGTH)
    prompts = [prefix + random_prompt(generator, QUESTION_LENGTH) for _ in range(2)]
    with clients.running(*command) as port:
        return [clients.time_first_token(port, Ask(each, 1)) for each in (warm_up, *prompts)][1:]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--model", type=Path, required=True, help="a Hugging Face folder")
    add("--llama-server", type=Path, help="llama.cpp's program")
    add("--gguf", type=Path, help="the same model in Q8_0, as gguf_files.py converts it")
    add("--settings", action="append", help=f"llama-server's flags (default: {LLAMA_SETTINGS})")
    add("--batches", type=int, default=4, help=f"of {CLIENTS} requests each, in a round")
    add("--rounds", type=int, default=5)
    add("--json", type=Path, help="a file to save every timing in, after each round")
    given = parser.parse_args()
    if (given.llama_server is None) != (given.gguf is None):
        parser.error("--llama-server and --gguf go together")
    if min(given.batches, given.rounds) < 1:
        parser.error("--batches and --rounds must be at least 1")
    return given


def peer_commands(given: argparse.Namespace, threads: int) -> dict[str, list[object]]:
    if given.llama_server is None:
        return {}
    context = CLIENTS * (max(PROMPT_LENGTHS) + max(REPLY_LENGTHS) + 1)
    command = [given.llama_server, "-m", given.gguf, "-t", threads, "-tb", threads, "-c", context]
    return {
        f"llama-server {settings}": ["env", HUGE_PAGES, *command, *LLAMA_FLAGS, *settings.split()]
        for settings in given.settings or LLAMA_SETTINGS
    }


def main() -> None:
    given = parse_arguments()
    cores = physical_cores()
    os.sched_setaffinity(0, cores)
    flags = ["--model", given.model, "--weights", "q8", "--threads", len(cores)]
    serve, generate = ([given.program, verb, *flags] for verb in ("serve", "generate"))
    servers = {OURS: serve} | peer_commands(given, len(cores))

    row = functools.partial(Row, model_name(given.model), "q8")
    output = row(f"output, {CLIENTS} clients")
    first_token = row("95th percentile to the first token", "s")
    offline = row("output, against an offline batch")
    prefix = row(f"first token after a repeated prefix of {PREFIX_LENGTH:,}", "s")
    rows = [output, first_token, offline, prefix]

    for round_index in range(given.rounds):
        print(f"round {round_index + 1}", file=sys.stderr)
        generator = random.Random(round_index)
        batches = [random_batch(generator) for _ in range(given.batches)]
        asks = [ask for batch in batches for ask in batch]
        tokens = sum(ask.reply_length for ask in asks)
        turns: dict[str, Callable[[], Timing]] = {
            OFFLINE: functools.partial(time_offline, generate, batches)
        }
        for engine, command in servers.items():
            turns[engine] = functools.partial(time_server, command, asks)
        timings = take_turns(turns, backwards=round_index % 2 == 1)

        for engine in servers:
            output.by_engine[engine].append(tokens / timings[engine].seconds)
            twentieths = statistics.quantiles(
                timings[engine].first_tokens_s, n=20, method="inclusive"
            )
            first_token.by_engine[engine].append(twentieths[-1])
        for engine in (OURS, OFFLINE):
            offline.by_engine[engine].append(tokens / timings[engine].seconds)
        for engine, seconds in zip(
            ("its first use", OURS), time_prefix(serve, generator), strict=True
        ):
            prefix.by_engine[engine].append(seconds)
        if given.json:
            given.json.write_text(json.dumps({"cores": cores, "rows": list(map(vars, rows))}))

    print(f"{len(cores)} cores, {given.rounds} rounds. Medians, in tokens/s unless marked.\n")
    ratios.print_table(rows)


if __name__ == "__main__":
    main()
