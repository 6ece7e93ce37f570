"""A job on one host listens on loopback alone."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest

from jobs import MPIEXEC, TOOL, finish, start, wait_until
from test_launch import processes_with

# As /proc/net spells 127.0.0.1.
LOOPBACK = "0100007F"
LISTENING = "0A"


def listening_addresses(pid):
    files = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            files.add(str(link.readlink()))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    own = [row for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in files]
    return {(row[1].partition(":")[0], row[9]) for row in own}


@contextlib.contextmanager
def stalled_job(*command, env=None):
    """Its two ranks, and all of its processes."""
    mark = uuid.uuid4().hex
    job = start(*command, "--do", "stall", env=os.environ | {"TEST_MARK": mark} | (env or {}))
    try:
        yield [int(job.stdout.readline().split()[0]) for _ in range(2)], processes_with(mark)
    finally:
        job.terminate()
        finish(job)
        wait_until(lambda: not processes_with(mark))


@pytest.mark.parametrize("launch", [["--ranks", 2], ["--hosts", "localhost:2"]])
def test_no_process_of_the_job_listens_beyond_loopback(launch):
    with stalled_job(TOOL, "probe", *launch) as (ranks, everyone):
        assert len(everyone) == 5
        assert {address for pid in everyone for address, _ in listening_addresses(pid)} == {
            LOOPBACK
        }
        assert not any(map(listening_addresses, ranks))


def test_ranks_of_the_users_own_mpiexec_open_no_port_of_their_own():
    with stalled_job(MPIEXEC, "-n", 2, TOOL, "probe") as (ranks, everyone):
        launchers = {
            each for pid in set(everyone) - set(ranks) for each in listening_addresses(pid)
        }
        assert all(listening_addresses(rank) <= launchers for rank in ranks)


@pytest.mark.parametrize("value", [None, ":"])
def test_the_ranks_get_the_users_preload_list_and_no_more(monkeypatch, value):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    env = {"LD_PRELOAD": value} if value else {}
    with stalled_job(TOOL, "probe", "--ranks", 2, env=env) as (ranks, _):
        variables = Path(f"/proc/{ranks[0]}/environ").read_text().split("\0")
        preloads = [each for each in variables if each.startswith("LD_PRELOAD=")]
        assert preloads == ([f"LD_PRELOAD={value}"] if value else [])
