"""Seeded faults, and how they strike the hosts of a cluster."""

import contextlib
import itertools
import os
import random
import signal
from dataclasses import dataclass

# "freeze" stops one rank, and "pause" all that runs on its host.
KINDS = ("kill", "freeze", "pause", "cut")
# A tiny model's job takes a little longer to start.
LATEST_SECOND_FAULT_S = 0.12


@dataclass(frozen=True)
class Fault:
    kind: str
    host: int
    # Among that host's ranks.
    rank: int = 0
    # For a fault during a recovery, after the new rank's process has appeared.
    delay_s: float = 0

    def __str__(self):
        return f"{self.kind} host{self.host}"

    def victims(self, host_count):
        """The hosts that lose a rank. The supervisor is on the first."""
        return range(1, host_count) if (self.kind, self.host) == ("cut", 0) else [self.host]

    def strike(self, cluster, undoing, spared=()):
        """Leaves what wakes or mends it on an ExitStack."""
        host = cluster.hosts[self.host]
        if self.kind == "cut":
            cluster.cut(host)
            undoing.callback(cluster.mend, host)
            return
        ranks = [pid for pid in host.ranks() if pid not in spared]
        pids = host.processes() if self.kind == "pause" else [ranks[self.rank % len(ranks)]]
        send(host, pids, signal.SIGKILL if self.kind == "kill" else signal.SIGSTOP)
        undoing.callback(send, host, pids, signal.SIGCONT)


def send(host, pids, signal_number):
    """To those of the processes that the host still has."""
    for pid in set(pids) & set(host.processes()):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def plan_episodes(seed, fault_count, host_count):
    """Lists of one fault, or of two, where the second comes during the recovery from the first."""
    draw = random.Random(seed)
    kinds = itertools.chain.from_iterable(draw.sample(KINDS, 4) for _ in itertools.count())
    # In turns, so that a host seldom has to rest before its next fault.
    hosts = itertools.cycle(draw.sample(range(host_count), host_count))
    faults = []
    for kind, host in itertools.islice(zip(kinds, hosts, strict=True), fault_count):
        # To pause the supervisor would be to lose the first host.
        own_kind = "freeze" if (kind, host) == ("pause", 0) else kind
        faults.append(
            Fault(own_kind, host, draw.randrange(2), draw.random() * LATEST_SECOND_FAULT_S)
        )
    episodes = []
    while faults:
        episodes.append([first := faults.pop(0)])
        if faults and len(episodes) % 3 == 2 and faults[0].host not in first.victims(host_count):
            episodes[-1].append(faults.pop(0))
    return episodes
