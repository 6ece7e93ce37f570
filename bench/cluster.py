"""Times two hosts of one core each, by rows and by stages, over links of several speeds.

The hosts are network namespaces, so this needs root, and their cores also carry the link's packets.
Beside each speed stands what `plan --estimate` foresaw.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines import compare, output_of, print_header, print_row
from namespaces import BRIDGE, Cluster, make_cluster, why_unavailable
from shapes import SHAPES

Result = dict[str, Any]
INPUT_LENGTH, OUTPUT_LENGTH = 512, 33
PHASES = {"Prompt": "context", "Generation": "generate"}


@dataclass(frozen=True)
class Link:
    name: str
    # One way.
    delay_ms: float = 0
    gbit_per_s: float = 0


LINKS = [Link("TCP"), Link("+0.2 ms", 0.2), Link("+1 ms", 1), Link("1 Gbit/s", 0, 1)]
ONE_HOST, SHARED = ("One host", "one rank"), ("Shared memory", "rows")
CUTS = {"rows": 1, "stages": 2}


class SlowLinks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Linux's default, whatever this machine's is. BBR paces bursts, which slows gathers.
        for host in cluster.hosts:
            host.shell("ip route replace $(ip route show) congctl cubic")
        self._relay = cluster.folder / "slow_link"
        source = Path(__file__).with_name("slow_link.cpp")
        compiler = os.environ.get("CXX", "c++")
        output_of(compiler, "-O2", "-std=c++20", "-static-libstdc++", source, "-o", self._relay)

    @contextlib.contextmanager
    def over(self, link: Link) -> Iterator[None]:
        if not link.delay_ms and not link.gbit_per_s:
            yield
            return
        switch, ports = self._cluster.switch, [host.port for host in self._cluster.hosts]
        switch.shell("\n".join(f"ip link set {port} nomaster" for port in ports))
        command = [*switch.enter(), self._relay, *ports, link.delay_ms, link.gbit_per_s]
        with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as relay:
            try:
                if relay.stdout is None or not relay.stdout.readline():
                    raise SystemExit("the slow link did not start")
                yield
            finally:
                relay.kill()
        switch.shell("\n".join(f"ip link set {port} master {BRIDGE}" for port in ports))


class Bench(SlowLinks):
    def __init__(self, cluster: Cluster, arguments: argparse.Namespace) -> None:
        super().__init__(cluster)
        self._program = arguments.program
        (cluster.folder / "config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        self._model = ["--model", cluster.folder, "--weights", arguments.weights, "--threads", 1]
        self._model += ["--input-length", INPUT_LENGTH, "--json"]
        self._hosts = ["--hosts", "host0,host1", "--ssh", cluster.ssh]

    def _report(self, *arguments: object, on_host: bool = True) -> Result:
        command = [self._program, *arguments]
        output = output_of(*(self._cluster.hosts[0].command(*command) if on_host else command))
        report: Result = json.loads(output[output.index("{") :])
        return report

    def _time(self, *flags: object, on_host: bool = True) -> Result:
        command = ["bench", *self._model, "--random-weights", "--iterations", 1]
        report = self._report(*command, "--output-length", OUTPUT_LENGTH, *flags, on_host=on_host)
        result: Result = report["results"][0]
        return result

    def time_one_host(self) -> Result:
        return self._time()

    def time_shared_memory(self) -> Result:
        return self._time("--ranks", 2, on_host=False)

    def time_two_hosts(self, stages: int) -> Result:
        before = sum(self._cluster.hosts[0].traffic())
        result = self._time(*self._hosts, "--stages", stages)
        counted = 2 * INPUT_LENGTH * result["context_bytes_per_token"]
        if sum(self._cluster.hosts[0].traffic()) - before < counted:
            raise SystemExit("MPI went round the link")
        return result

    def estimates(self) -> dict[tuple[int, int], Result]:
        """By hosts and stages, for the link as doctor finds it."""
        [link] = self._report("doctor", *self._hosts, "--json")["links"]
        flags = ["--latency", link["latency_ms"], "--bandwidth", link["gbit_per_s"]]
        plan = self._report("plan", *self._model, "--estimate", "--ranks", 2, *flags)
        return {(cut["hosts"], cut["stages"]): cut for cut in plan["estimate"]["cuts"]}


Runs = dict[tuple[str, str], list[Result]]


def run_round(bench: Bench, links: list[Link], runs: Runs, estimates: Runs) -> None:
    runs[ONE_HOST].append(bench.time_one_host())
    runs[SHARED].append(bench.time_shared_memory())
    for link in links:
        with bench.over(link):
            estimated = bench.estimates()
            estimates[ONE_HOST].append(estimated[1, 1])
            for cut, stages in CUTS.items():
                runs[link.name, cut].append(bench.time_two_hosts(stages))
                estimates[link.name, cut].append(estimated[2, stages])


def print_phase(title: str, phase: str, runs: Runs, estimates: Runs) -> None:
    def values(results: list[Result], name: str) -> list[float]:
        return [result[f"{phase}_{name}"] for result in results]

    def median(results: list[Result], name: str, style: str, unit: int = 1) -> str:
        return f"{statistics.median(values(results, name)) / unit:{style}}" if results else ""

    base = ONE_HOST if phase == "context" else SHARED
    print(f"\n{title}; traffic for each token and rank\n")
    traffic = ("Collectives", "KiB", "Waiting, ms")
    print_header("Link", "Cut", "Tokens/s", "Estimate", f"Over {base[0].lower()}", *traffic)
    for setting, results in runs.items():
        speed, _, ratio = compare(*(values(runs[each], "tokens_per_s") for each in (setting, base)))
        print_row(
            *setting,
            speed,
            median(estimates[setting], "tokens_per_s", ".1f"),
            "" if setting == base else ratio,
            median(results, "collectives_per_token", ".3g"),
            median(results, "bytes_per_token", ".1f", 1024),
            median(results, "wait_ms_per_token", ".2f"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    built = Path(__file__).resolve().parents[1] / "build" / "release" / "bin" / "shardlm"
    parser.add_argument("--program", type=Path, default=built)
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.2-1B")
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--links", nargs="+", choices=[link.name for link in LINKS])
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if reason := why_unavailable() or (len(cores) < 2 and "this needs two cores"):
        raise SystemExit(reason)
    os.sched_setaffinity(0, cores)

    links = [link for link in LINKS if not arguments.links or link.name in arguments.links]
    runs: Runs = defaultdict(list)
    estimates: Runs = defaultdict(list)
    with make_cluster(2, [[core] for core in cores]) as cluster:
        bench = Bench(cluster, arguments)
        for _ in range(arguments.rounds):
            run_round(bench, links, runs, estimates)
    print(f"{arguments.shape}, {arguments.weights}; medians of {arguments.rounds} rounds")
    for title, phase in PHASES.items():
        print_phase(title, phase, runs, estimates)


if __name__ == "__main__":
    main()
