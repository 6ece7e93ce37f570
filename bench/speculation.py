"""Times replies to ordinary tasks with and without drafts, through shardlm's and a peer's servers.

The servers take turns at each task, and a rate counts from a reply's first token to its last. Both
programs draft from earlier replies, so each round has new servers: else it would time a replay.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import statistics
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clients import HOST, PATIENCE_S, running
from cluster import Link, SlowLinks
from compare import physical_cores
from engines import compare, output_of, print_header, print_row
from namespaces import make_cluster, why_unavailable
from peers import HUGE_PAGES
from tasks import TASKS, Task
from trials import take_turns

PLAIN, DEFAULT, WITH_MODEL = "off", "auto", "with the draft model"
CLIENTS = 16
IK_FLAGS = "-fa on -rtr -c 2048 --jinja"
# Those that did best in a trial, for each format. DRAFT stands for the draft model's file.
IK_SETTINGS = {
    weights: [
        f"--spec-type suffix:n_max={length},suffix_min_match_len=2",
        f"-md DRAFT --spec-type suffix:n_max={length},suffix_min_match_len=3 "
        "--spec-type draft:n_max=3,p_min=0.4",
        # Long drafts win with VNNI.
        "--spec-type suffix:n_max=15,suffix_min_match_len=2",
        "-md DRAFT --spec-type suffix:n_max=15,suffix_min_match_len=3 "
        "--spec-type draft:n_max=7,p_min=0.5",
    ]
    for weights, length in (("q8", 7), ("q4", 3))
}

# By task and engine, with an entry for each round.
Rates = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    tokens_per_s: float


def ask(port: int, task: Task, given: argparse.Namespace) -> Reply:
    body = {
        "messages": task.messages,
        "max_tokens": given.max_tokens,
        "temperature": given.temperature,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
        # With many clients, some have the same task.
        "cache_salt": uuid.uuid4().hex,
    }
    if task.schema:
        schema = {"name": "reply", "strict": True, "schema": task.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    text, times, tokens = "", [], 0
    with contextlib.closing(http.client.HTTPConnection(HOST, port, PATIENCE_S)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"the server answered {response.status}: {response.read()!r}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[len(b"data: ") :])
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event["choices"]:
                text += choice["delta"].get("content") or ""
            if text:
                times.append(time.perf_counter())
    return Reply(text, tokens, (tokens - 1) / (times[-1] - times[0]))


def ask_together(port: int, given: argparse.Namespace) -> Reply:
    """This rate is that of all the replies, and counts from the first request."""
    tasks = [TASKS[index % len(TASKS)] for index in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        replies = list(pool.map(partial(ask, port, given=given), tasks))
        seconds = time.perf_counter() - start
    tokens = sum(reply.tokens for reply in replies)
    return Reply("".join(reply.text for reply in replies), tokens, tokens / seconds)


# By task and engine.
Turns = dict[str, dict[str, Callable[[], Reply]]]


def run_rounds(given: argparse.Namespace, tasks: list[Task]) -> Rates:
    rates: Rates = defaultdict(lambda: defaultdict(list))
    start = on_two_hosts if given.work == "hosts" else on_servers
    for round_index in range(given.rounds):
        with start(given, tasks) as works:
            by_task = {
                name: take_turns(turns, round_index % 2 == 1) for name, turns in works.items()
            }
        for name, replies in by_task.items():
            ours = {replies[each].text for each in (PLAIN, DEFAULT, WITH_MODEL) if each in replies}
            if len(ours) > 1:
                raise SystemExit(f"drafts changed the reply to {name}: {ours}")
            for engine in works[name]:
                rates[name][engine].append(replies[engine].tokens_per_s)
            latest = ", ".join(f"{each[-1]:.1f}" for each in rates[name].values())
            print(f"round {round_index + 1}, {name}: {latest}", file=sys.stderr)
            if given.json:
                given.json.write_text(json.dumps(rates))
    return rates


def our_flags(given: argparse.Namespace, engine: str) -> list[object]:
    draft = given.draft_model if engine == WITH_MODEL else engine
    flags = ["--model", given.model, "--weights", given.weights, "--draft", draft]
    return flags + (["--isa", given.isa] if given.isa else [])


def server_commands(given: argparse.Namespace, threads: int) -> dict[str, list[object]]:
    ours = [PLAIN, DEFAULT, WITH_MODEL] if given.work == "alone" else [PLAIN, DEFAULT]
    commands = {
        engine: [given.program, "serve", "--threads", threads, *our_flags(given, engine)]
        for engine in ours
    }
    if given.ik_server and given.work == "alone":
        peer = ["env", HUGE_PAGES, given.ik_server, "-m", given.gguf, "-t", threads, "-tb", threads]
        for settings in given.settings or IK_SETTINGS[given.weights]:
            words = [given.draft_gguf if word == "DRAFT" else word for word in settings.split()]
            commands[f"ik_llama.cpp {settings}"] = [*peer, *IK_FLAGS.split(), *words]
    return commands


@contextlib.contextmanager
def on_servers(given: argparse.Namespace, tasks: list[Task]) -> Iterator[Turns]:
    cores = physical_cores()
    os.sched_setaffinity(0, cores)
    with contextlib.ExitStack() as stack:
        commands = server_commands(given, len(cores))
        ports = {name: stack.enter_context(running(*words)) for name, words in commands.items()}
        works: dict[str, Callable[..., Reply]] = {f"{CLIENTS} clients": ask_together}
        if given.work == "alone":
            works = {task.name: partial(ask, task=task) for task in tasks}
        yield {
            name: {engine: partial(work, port, given=given) for engine, port in ports.items()}
            for name, work in works.items()
        }


@contextlib.contextmanager
def on_two_hosts(given: argparse.Namespace, tasks: list[Task]) -> Iterator[Turns]:
    if reason := why_unavailable():
        raise SystemExit(reason)
    with make_cluster(2, [[core] for core in physical_cores()[:2]]) as cluster:

        def generate(task: Task, engine: str) -> Reply:
            prompts = cluster.folder / "prompts.jsonl"
            prompts.write_text(json.dumps({"messages": task.messages}))
            command = [given.program.resolve(), "generate", "--input", prompts, "--seed", 1]
            command += ["--temperature", given.temperature, "--max-tokens", given.max_tokens]
            command += ["--hosts", "host0,host1", "--ssh", cluster.ssh, *our_flags(given, engine)]
            output = output_of(*cluster.hosts[0].command(*command))
            found = re.search(r"\[first token .* then (\d+) more at ([\d.]+) tokens/s", output)
            if not found:
                raise SystemExit(f"{output}\nno rate was reported")
            return Reply(output[: found.start()], int(found[1]) + 1, float(found[2]))

        turns: Turns = {
            task.name: {engine: partial(generate, task, engine) for engine in (PLAIN, DEFAULT)}
            for task in tasks
            if task.reuses
        }
        with SlowLinks(cluster).over(Link("+1 ms", delay_ms=1)):
            yield turns


def print_tasks(rates: Rates) -> None:
    others = [each for each in (DEFAULT, WITH_MODEL) if each in next(iter(rates.values()))]
    print_header("Task", PLAIN, *(title for each in others for title in (each, "Ratio")))
    for name, by_engine in rates.items():
        cells = [compare(by_engine[each], by_engine[PLAIN]) for each in others]
        print_row(name, cells[0][1], *(cell for each in cells for cell in each[::2]))


def print_kinds(rates: Rates, tasks: list[Task]) -> None:
    """Each side has its best setting for the kind, by the geometric mean of the tasks' medians."""
    print_header("Kind", "shardlm", "Which", "Peer", "Which", "Ratio")
    for kind in dict.fromkeys(task.kind for task in tasks):
        rows = [rates[task.name] for task in tasks if task.kind == kind]
        means = [
            (statistics.geometric_mean(statistics.median(row[engine]) for row in rows), engine)
            for engine in rows[0]
        ]
        ours, peer = max(means[:3]), max(means[3:])
        cells = (f"{ours[0]:.1f}", ours[1], f"{peer[0]:.1f}", peer[1], f"{ours[0] / peer[0]:.2f}")
        print_row(kind, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/release/bin/shardlm"))
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--weights", choices=IK_SETTINGS, default="q8")
    add("--isa", help="shardlm's instruction set; give a peer that was built for the same")
    add("--work", choices=["alone", "clients", "hosts"], default="alone", help="hosts needs root")
    add("--tasks", nargs="+", choices=[task.name for task in TASKS], help="default: all")
    add("--max-tokens", type=int, default=64)
    add("--temperature", type=float, default=0)
    add("--ik-server", type=Path, help="ik_llama.cpp's llama-server")
    add("--gguf", type=Path, help="the model, for the peer")
    add("--draft-gguf", type=Path, help="the draft model, for the peer")
    add("--settings", action="append", help="the peer's flags, in place of its best")
    add("--rounds", type=int, default=3)
    add("--json", type=Path, help="a file to save every timing in")
    given = parser.parse_args()
    if given.ik_server and not (given.gguf and given.draft_gguf):
        parser.error("--ik-server needs --gguf and --draft-gguf")

    tasks = [task for task in TASKS if task.name in (given.tasks or [task.name])]
    rates = run_rounds(given, tasks)
    print(f"{given.weights}, {given.rounds} rounds. Medians, in tokens/s.\n")
    print_tasks(rates)
    if given.ik_server and given.work == "alone":
        print()
        print_kinds(rates, tasks)


if __name__ == "__main__":
    main()
