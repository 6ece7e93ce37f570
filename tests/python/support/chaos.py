"""Serves mixed requests on three hosts while ranks are killed, frozen and cut off, and holds each
reply to that of an undisturbed single rank. The hosts are network namespaces, so this needs root.

The tests run a short form. As a program it runs the full one, and prints its figures. Flags that
it does not know go to `serve`.
"""

import argparse
import contextlib
import itertools
import math
import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults import plan_episodes
from jobs import assert_nothing_is_left, own_launch
from mixed_requests import Exchange, make_request, now_s
from program import ROOT
from server import serve

# A host with two ranks has shared memory to leave behind.
CUTS = {"rows": ("host0:2,host1,host2", 1), "stages": ("host0,host1:2,host2", 3)}
CLIENTS = 16
HOST_TIMEOUT_S = 2
# A rank is left out when it is lost a third time in a row, each this soon after its return.
FLAKY_S = 10 * HOST_TIMEOUT_S
# The allocator keeps what the busiest moment needed.
MEMORY_SLACK_KIB = 4096


def save_model(folder):
    from served_models import JSON_CALL, save_with_tokenizer

    sizes = {"num_hidden_layers": 3, "max_position_embeddings": 2048}
    # With no merges each prompt would be one new word, which the tokenizer's cache keeps.
    save_with_tokenizer(folder, [], JSON_CALL, merges=[("t", "h"), ("e", "r")], **sizes)
    return folder


def started_s(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    # Rounded up.
    return (int(ticks) + 1) / os.sysconf("SC_CLK_TCK")


def is_preloaded_library(link):
    """The supervisor makes this once, for its first job on one host."""
    with contextlib.suppress(OSError):
        return "memfd:" in str(link.readlink()) and link.read_bytes().startswith(b"\x7fELF")
    return False


def footprint(pid):
    """What a process holds, but for its memory."""
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    children = 0
    for thread in threads:
        with contextlib.suppress(OSError):
            children += len((thread / "children").read_text().split())
    links = list(Path(f"/proc/{pid}/fd").iterdir())
    descriptors = len(links) - any(map(is_preloaded_library, links))
    return Counter(threads=len(threads), descriptors=descriptors, children=children)


def memory_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])


class Chaos:
    """One server, its clients, and the figures of what they went through."""

    def __init__(self, cluster, server, seed):
        self.cluster, self.server, self.seed = cluster, server, seed
        self.exchanges = []
        self.figures = Counter()
        self.memory_kib = []
        self._numbers = itertools.count()
        self._losses_in_a_row = Counter()
        self._whole_s = Counter()
        self._first_footprint = None

    def recovery(self):
        return self.server.json("/ranks")["recovery"]

    def _is_recovering(self):
        return self.recovery()["state"] == "recovering"

    @contextlib.contextmanager
    def _clients(self):
        """Meanwhile, each sends a request as soon as it has the last one's reply."""
        enough = threading.Event()

        def client():
            while not enough.is_set():
                exchange = Exchange(*make_request(self.seed, next(self._numbers)))
                self.exchanges.append(exchange)
                assert not exchange.run(self.server).has_error(), (exchange, self.server.log())

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            try:
                # What ends a client early ends any wait too.
                yield lambda condition: self.server.wait_until(
                    lambda: [each.result() for each in clients if each.done()] or condition(), 600
                )
            finally:
                enough.set()
            for each in clients:
                each.result()

    def _send(self, requests):
        total = len(self.exchanges) + requests
        with self._clients() as wait_until:
            wait_until(lambda: len(self.exchanges) >= total)

    def _count_loss(self, fault):
        for host in fault.victims(len(self.cluster.hosts)):
            is_soon = now_s() - self._whole_s[host] < FLAKY_S
            self._losses_in_a_row[host] = 1 + is_soon * self._losses_in_a_row[host]

    def _wait_for_new_rank(self, host, old_ranks):
        """Returns when it started. It looks often, so as to catch a job that is still starting."""
        deadline_s = now_s() + 120
        while True:
            assert self.server.process.poll() is None and now_s() < deadline_s, self.server.log()
            with contextlib.suppress(OSError):
                if starts := [started_s(pid) for pid in set(host.ranks()) - old_ranks]:
                    return min(starts)
            time.sleep(0.002)

    def _strike(self, faults, undoing):
        """Returns when the first came, and when the next job started."""
        hosts, (first, *others) = self.cluster.hosts, faults
        recoveries = self.recovery()["recoveries"] + len(faults)
        old_ranks = {pid for host in hosts for pid in host.ranks()}
        self._count_loss(first)
        struck_s = now_s()
        first.strike(self.cluster, undoing)
        restarted_s = self._wait_for_new_rank(hosts[0], old_ranks)
        for fault in others:
            self._wait_for_new_rank(hosts[fault.host], old_ranks)
            time.sleep(fault.delay_s)
            self.figures["faults during a recovery"] += self._is_recovering()
            self._count_loss(fault)
            fault.strike(self.cluster, undoing, spared=old_ranks)
        self.server.wait_until(lambda: self.recovery()["recoveries"] >= recoveries)
        self.figures["faults"] += len(faults)
        return struck_s, restarted_s

    def _take_back(self):
        """Requests that come during the return must wait for it."""

        def is_anyone_missing():
            missing = self.recovery()["missing"]
            assert not any(each["left_out"] for each in missing), self.server.log()
            return missing

        self.server.wait_until(lambda: not is_anyone_missing())
        self._send(CLIENTS)
        self.server.wait_until(lambda: not is_anyone_missing() and not self._is_recovering())

    def _check_footprint(self):
        pid = self.server.process.pid

        def measure():
            processes = sum(len(host.processes()) for host in self.cluster.hosts)
            return footprint(pid) + Counter(processes=processes)

        self._first_footprint = self._first_footprint or measure()
        # A closed connection or an ended job may take a moment to go.
        with contextlib.suppress(AssertionError):
            self.server.wait_until(lambda: measure() <= self._first_footprint, 30)
        assert measure() <= self._first_footprint, (measure(), self._first_footprint)
        self.memory_kib.append(memory_kib(pid))
        sockets = self.cluster.hosts[0].shell(
            f"ss --all --tcp --processes sport {self.server.port}"
        )
        assert set(re.findall(r"pid=(\d+)", sockets)) == {str(pid)}, (
            "a job has the server's sockets"
        )

    def warm_up(self, requests):
        self._send(requests)
        self._check_footprint()

    def run_episode(self, faults, requests):
        victims = {host for fault in faults for host in fault.victims(len(self.cluster.hosts))}
        for host in victims:
            if self._losses_in_a_row[host] >= 2:
                time.sleep(max(0, self._whole_s[host] + FLAKY_S - now_s()))

        count = len(self.exchanges)
        with self._clients() as wait_until:
            wait_until(lambda: len(self.exchanges) >= count + requests // 3)
            wait_until(
                lambda: any(e.first_token_s and not e.ended_s for e in self.exchanges[count:])
            )
            with contextlib.ExitStack() as undoing:
                struck_s, restarted_s = self._strike(faults, undoing)
                # What was frozen or cut off comes back beside a job that is at work.
                sent = len(self.exchanges)
                wait_until(lambda: any(each.ended_s for each in self.exchanges[sent:]))
            wait_until(lambda: len(self.exchanges) >= count + requests)

        met = [e for e in self.exchanges[count:] if e.sent_s < struck_s and restarted_s < e.ended_s]
        assert met, f"{faults[0]} met no open request"
        self.figures["requests open at a fault"] += len(met)
        begun = [each for each in met if (each.first_token_s or math.inf) < restarted_s]
        self.figures["streams resumed in the middle"] += len(begun)

        self._take_back()
        for host in victims:
            self._whole_s[host] = now_s()
        self._check_footprint()


def assert_same_replies(exchanges, model, arguments):
    with serve(model, *arguments, threads=1, draft="off") as server, ThreadPoolExecutor(4) as pool:
        expected = pool.map(lambda each: Exchange(each.path, each.body).run(server), exchanges)
        for got, right in zip(exchanges, expected, strict=True):
            assert got.comparable() == right.comparable(), (got, right)


def run_chaos(cluster, model, cut, episodes, requests, seed=0, arguments=(), draft="auto"):
    """Sends at least that many requests, and returns the figures."""
    hosts, stages = CUTS[cut]
    before, after = own_launch(cluster, hosts)
    flags = {"min_ranks": 1, "stages": stages, "draft": draft, "host_timeout": HOST_TIMEOUT_S}
    # The hosts share the machine's cores unawares. With more threads than cores, no rank spins.
    flags |= {"threads": len(os.sched_getaffinity(0)) + 1, "start_timeout": 10}
    share = math.ceil(requests / (len(episodes) + 1))
    with cluster.hosts[0].network():
        with serve(model, *arguments, *after, prefix=before, **flags) as server:
            chaos = Chaos(cluster, server, seed)
            chaos.warm_up(share)
            accepted = server.metrics()["shardlm_accepted_tokens_total"]
            for faults in episodes:
                chaos.run_episode(faults, share)
            recovery, metrics = chaos.recovery(), server.metrics()
        assert_same_replies(chaos.exchanges, model, arguments)

    assert_nothing_is_left(cluster)
    for host in cluster.hosts:
        assert host.shell("ss --listening --tcp --udp --unix --no-header") == ""
        assert host.shell("tail --lines +2 /proc/sysvipc/shm") == ""
    first_kib, *_, last_kib = chaos.memory_kib
    assert last_kib <= first_kib + MEMORY_SLACK_KIB, chaos.memory_kib
    return {
        "requests": len(chaos.exchanges),
        "tokens": int(metrics["shardlm_generated_tokens_total"]),
        "drafted tokens accepted": int(metrics["shardlm_accepted_tokens_total"] - accepted),
        **chaos.figures,
        "recoveries": recovery["recoveries"],
        "returns": recovery["returns"],
        "the supervisor's KiB, at first and after each return": chaos.memory_kib,
    }


def main():
    sys.path.append(str(ROOT / "bench"))
    import namespaces

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", type=Path, help="a folder (default: a tiny random model)")
    add("--draft", default="auto")
    add("--cuts", nargs="+", choices=CUTS, default=list(CUTS))
    add("--requests", type=int, default=2000, help="the least for each cut")
    add("--faults", type=int, default=20)
    add("--seed", type=int, default=0)
    given, arguments = parser.parse_known_args()
    if reason := namespaces.why_unavailable():
        raise SystemExit(reason)

    with tempfile.TemporaryDirectory() as folder:
        model = given.model.absolute() if given.model else save_model(Path(folder))
        for cut in given.cuts:
            start_s = now_s()
            with namespaces.make_cluster(3) as cluster:
                episodes = plan_episodes(f"{given.seed} {cut}", given.faults, len(cluster.hosts))
                told = ", ".join(" and ".join(map(str, faults)) for faults in episodes)
                print(f"Cut into {cut}, seed {given.seed}: {told}", flush=True)
                settings = (given.requests, given.seed, arguments, given.draft)
                figures = run_chaos(cluster, model, cut, episodes, *settings)
            for name, value in (figures | {"seconds": round(now_s() - start_s)}).items():
                print(f"  {name}: {value}")
            print("  Every reply was the single rank's, and nothing was left behind.", flush=True)


if __name__ == "__main__":
    main()
