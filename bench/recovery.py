"""Times what --min-ranks costs after a kill, and with no fault, by rows and in stages.

The hosts are network namespaces with a core each, so this needs root. After the last host's rank is
killed, the open streams wait for their next tokens. That stands against starting a plain server on
the hosts that remain, and having it read sequences of the same lengths.
"""

import argparse
import contextlib
import functools
import itertools
import os
import random
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import clients
from clients import Ask
from compare import physical_cores
from engines import print_header, print_row, real_model_parser
from first_token import read_into_page_cache
from namespaces import Cluster, make_cluster, why_unavailable
from ratios import with_spread
from serving import random_prompt
from trials import take_turns

# With the flag, and what it is held against.
FLAG, PLAIN = "flag", "plain"
MIN_RANKS = {FLAG: ["--min-ranks", 1], PLAIN: []}
# Streams, the tokens of each reply, and the pairs of turns in a round.
LOADS = {"serve, one stream": (1, 16, 4), "serve, 8 streams": (8, 8, 2)}
SHORT_PROMPT_LENGTH, GENERATE_LENGTH = 2, 64
OPEN_STREAMS, PROMPT_LENGTH, TOKENS_BEFORE_KILL = 4, 64, 8
KILL = "seconds from a kill to each stream's next token"

Samples = dict[str, list[float]]


class Bench:
    def __init__(self, cluster: Cluster, given: argparse.Namespace, model: Path, cut: str) -> None:
        self._cluster, self._given, self._model, self._cut = cluster, given, model, cut
        self._generator = random.Random(cut)
        self.samples: dict[str, Samples] = defaultdict(lambda: defaultdict(list))

    def _command(self, subcommand: str, *flags: object, lost: int = 0) -> list[str]:
        names = [host.name for host in self._cluster.hosts][: len(self._cluster.hosts) - lost]
        # Drafts follow the clock, and would hide the cost of a step.
        model = ["--model", self._model, "--weights", self._given.weights, "--draft", "off"]
        hosts = ["--hosts", ",".join(names), "--ssh", self._cluster.ssh]
        stages = ["--stages", len(names) if self._cut == "stages" else 1]
        words = [self._given.program, subcommand, *model, *hosts, *stages, *flags]
        return self._cluster.hosts[0].command(*words)

    def _serving(self, *flags: object, lost: int = 0) -> contextlib.AbstractContextManager[int]:
        return clients.running(*self._command("serve", *flags, lost=lost))

    def _asks(self, prompt_lengths: list[int], reply_length: int) -> list[Ask]:
        return [Ask(random_prompt(self._generator, each), reply_length) for each in prompt_lengths]

    def _take_turns(self, work: str, timer: Callable[[str], float], backwards: bool) -> None:
        turns: dict[str, Callable[[], float]] = {
            side: functools.partial(timer, side) for side in MIN_RANKS
        }
        for side, value in take_turns(turns, backwards).items():
            self.samples[work][side].append(value)

    def _time_streams(self, ports: dict[str, int], streams: int, length: int, side: str) -> float:
        asks = self._asks([SHORT_PROMPT_LENGTH] * streams, length)
        return streams * length / clients.time_clients(ports[side], asks, streams)[0]

    def _time_generate(self, side: str) -> float:
        """From the first piece of text to the last, as its reader sees them."""
        reply = ["--max-tokens", GENERATE_LENGTH, "--ignore-eos", "--temperature", 0]
        command = self._command("generate", "--prompt", "Once upon a", *reply, *MIN_RANKS[side])
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout is not None
            pieces = iter(functools.partial(os.read, process.stdout.fileno(), 2**16), b"")
            times = [time.perf_counter() for piece in pieces if piece.strip()]
            log = process.communicate()[1].decode(errors="replace")
        if process.returncode != 0 or len(times) < 2:
            raise SystemExit(f"{log}\n{' '.join(command)} did not stream a reply")
        return (GENERATE_LENGTH - 1) / (times[-1] - times[0])

    def _time_kill(self, port: int, victim: int) -> tuple[float, list[int]]:
        """The seconds, and each sequence's length when it was read again."""
        asks = self._asks([PROMPT_LENGTH] * OPEN_STREAMS, 1000)
        streams: list[list[float]] = [[] for _ in asks]
        killed_s = float("inf")

        def follow(ask: Ask, times: list[float]) -> None:
            with contextlib.closing(clients.token_times(port, ask)) as arrivals:
                for arrival in arrivals:
                    times.append(arrival)
                    # More than can have been on their way.
                    if min(sum(each > killed_s for each in its) for its in streams) > 4:
                        return
            raise SystemExit("a stream ended early")

        with ThreadPoolExecutor(len(asks)) as pool:
            following = pool.map(follow, asks, streams)
            deadline_s = time.perf_counter() + clients.PATIENCE_S
            while min(map(len, streams)) < TOKENS_BEFORE_KILL and time.perf_counter() < deadline_s:
                time.sleep(0.01)
            killed_s = time.perf_counter()
            os.kill(victim, signal.SIGKILL)
            list(following)

        def tokens_before_the_wait(times: list[float]) -> int:
            waits = [late - max(early, killed_s) for early, late in itertools.pairwise(times)]
            return 1 + waits.index(max(waits))

        counts = list(map(tokens_before_the_wait, streams))
        resumed_s = max(times[count] for times, count in zip(streams, counts, strict=True))
        return resumed_s - killed_s, [PROMPT_LENGTH + count for count in counts]

    def _time_fresh_start(self, lengths: list[int]) -> float:
        start = time.perf_counter()
        with self._serving(lost=1) as port:
            clients.time_clients(port, self._asks(lengths, 1), len(lengths))
            return time.perf_counter() - start

    def run_round(self, backwards: bool) -> None:
        with contextlib.ExitStack() as servers:
            ports = {FLAG: servers.enter_context(self._serving(*MIN_RANKS[FLAG]))}
            [victim] = self._cluster.hosts[-1].ranks()
            plain = servers.enter_context(contextlib.ExitStack())
            ports[PLAIN] = plain.enter_context(self._serving())
            for side in ports:
                self._time_streams(ports, 8, 2, side)
            for work, (streams, length, pairs) in LOADS.items():
                timer = functools.partial(self._time_streams, ports, streams, length)
                for pair in range(pairs):
                    self._take_turns(work, timer, backwards != (pair % 2 == 1))
            plain.close()
            seconds, lengths = self._time_kill(ports[FLAG], victim)
        self.samples[KILL][FLAG].append(seconds)
        self.samples[KILL][PLAIN].append(self._time_fresh_start(lengths))
        self._take_turns("generate", self._time_generate, backwards)


def print_table(benches: dict[str, Bench], works: list[str], *titles: str) -> None:
    print()
    print_header("Cut", "Work", *titles, "Ratio (least to most)", "Pairs")
    for (cut, bench), work in itertools.product(benches.items(), works):
        ours, theirs = (bench.samples[work][side] for side in MIN_RANKS)
        medians = statistics.median(ours), statistics.median(theirs)
        spread = [our / their for our, their in zip(ours, theirs, strict=True)]
        ratio = with_spread(medians[0] / medians[1], spread, ".3f")
        print_row(cut, work, *(f"{each:.2f}" for each in medians), ratio, len(ours))


def main() -> None:
    parser = real_model_parser(__doc__)
    add = parser.add_argument
    add("--hosts", type=int, default=2)
    add("--cuts", nargs="+", choices=["rows", "stages"], default=["rows", "stages"])
    add("--minutes", type=float, default=12, help="after one round, start none that ends later")
    given = parser.parse_args()
    cores = physical_cores()[: given.hosts]
    if reason := why_unavailable() or (
        not 2 <= given.hosts <= len(cores) and "this needs two hosts or more, and a core for each"
    ):
        raise SystemExit(reason)
    given.program = given.program.absolute()
    model = Path(given.model)
    if not model.exists():
        # The hosts reach no hub.
        from huggingface_hub import hf_hub_download

        model = Path(hf_hub_download(given.model, "config.json", local_files_only=True)).parent
    read_into_page_cache(model)

    start = time.monotonic()
    with (
        make_cluster(len(cores), [[core] for core in cores]) as cluster,
        cluster.hosts[0].network(),
    ):
        benches = {cut: Bench(cluster, given, model.absolute(), cut) for cut in given.cuts}
        for rounds in itertools.count(1):
            for bench in benches.values():
                bench.run_round(backwards=rounds % 2 == 0)
            if (time.monotonic() - start) * (rounds + 1) / rounds > 60 * given.minutes:
                break
    print(f"{given.model}, {given.weights}, on {len(cores)} hosts; {rounds} rounds")
    print_table(benches, [KILL], "Recovery", "Fresh start and reading")
    print_table(benches, [*LOADS, "generate"], "Tokens/s with --min-ranks", "Without")


if __name__ == "__main__":
    main()
