"""A rank that is killed, frozen or cut off, on hosts that are network namespaces."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import pytest

from jobs import (
    PATIENCE_S,
    TOOL,
    assert_nothing_is_left,
    finish,
    is_stopped,
    outside_launch,
    own_launch,
    run_on,
    sparing_launch,
    start_on,
    wait_until,
)
from program import SHARDLM, flags
from server import serve

TIMEOUT_S = 3


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    assert_nothing_is_left(cluster)


def rank_on(host):
    def is_rank(pid):
        return b"PMI_RANK=" in Path(f"/proc/{pid}/environ").read_bytes()

    (pid,) = filter(is_rank, host.processes())
    return pid


def strike(cluster, fault, rank):
    """Returns the words that must name it."""
    if fault == "kill and crash MPI":
        # As MPICH does on rank 0, if it sends to the lost rank before the loss is noticed.
        strike(cluster, "crash", 0)
        return strike(cluster, "kill", rank)
    host = cluster.hosts[rank]
    pid = rank_on(host)
    if fault in ("kill", "crash"):
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSEGV)
        return f"rank {rank} on {host.name} (process {pid}) was killed"
    if fault == "freeze":
        os.kill(pid, signal.SIGSTOP)
    else:
        cluster.cut(host)
    lost = [1, 2] if (fault, rank) == ("cut", 0) else [rank]
    return (
        f"no sign of life from {', '.join(f'rank {n} on host{n}' for n in lost)} in {TIMEOUT_S} s"
    )


def start_stalled(cluster, **options):
    job = start_on(cluster, TOOL, "probe", *flags(do="stall", host_timeout=TIMEOUT_S), **options)
    return job, [int(job.stdout.readline().split()[0]) for _ in cluster.hosts]


@pytest.mark.parametrize(
    ("launch", "fault", "rank"),
    [
        (own_launch, "kill", 0),
        (own_launch, "crash", 1),
        (own_launch, "cut", 0),
        (sparing_launch, "kill", 0),
        (outside_launch, "freeze", 0),
        (outside_launch, "freeze", 2),
    ],
)
def test_a_fault_ends_the_job_and_is_named_once(cluster, launch, fault, rank):
    job, _ = start_stalled(cluster, launch=launch)
    words = strike(cluster, fault, rank)
    result = finish(job)
    assert result.returncode != 0
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("shardlm: "))
    assert words in line


@pytest.mark.parametrize(
    ("launch", "fault", "rank"),
    [
        (own_launch, "kill", 1),
        (own_launch, "kill and crash MPI", 1),
        (own_launch, "freeze", 0),
        (own_launch, "cut", 2),
        (sparing_launch, "kill", 2),
        (sparing_launch, "kill and crash MPI", 2),
        (outside_launch, "cut", 1),
    ],
)
def test_a_servers_open_requests_get_an_error(cluster, gpt2, launch, fault, rank):
    request = {"model": str(gpt2), "prompt": "Once", "max_tokens": 1000, "ignore_eos": True}
    before, after = launch(cluster)
    with (
        cluster.hosts[0].network(),
        serve(gpt2, *after, prefix=before, host_timeout=TIMEOUT_S) as server,
    ):
        whole, streamed = server.connect(), server.connect()
        whole.request("POST", "/v1/completions", json.dumps(request))
        streamed.request("POST", "/v1/completions", json.dumps(request | {"stream": True}))
        events = streamed.getresponse()
        server.wait_until(lambda: server.metrics()["shardlm_requests_running"] == 2)
        words = strike(cluster, fault, rank)

        response = whole.getresponse()
        assert response.status >= 500
        last_event = events.read().decode().split("data: ")[-1]
        for body in (response.read(), last_event):
            assert json.loads(body)["error"]["message"]
        assert server.process.wait(PATIENCE_S) != 0
        assert server.log().count(words) == 1, server.log()


@pytest.mark.parametrize("launch", [own_launch, sparing_launch])
def test_a_lost_rank_is_named_rather_than_the_error_that_follows(cluster, launch):
    result = run_on(cluster, TOOL, "probe", *flags(lose=2, do="fail"), launch=launch)
    assert result.returncode != 0
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("shardlm: "))
    assert line.startswith("shardlm: rank 2 on host2 (process ")


def test_plain_mpiexec_ends_a_job_whose_rank_is_killed(cluster):
    job, _ = start_stalled(cluster, launch=outside_launch)
    strike(cluster, "kill", 1)
    assert finish(job).returncode != 0


def test_an_idle_server_notices_a_frozen_rank(cluster, gpt2):
    before, after = own_launch(cluster)
    with (
        cluster.hosts[0].network(),
        serve(gpt2, *after, prefix=before, host_timeout=TIMEOUT_S) as server,
    ):
        words = strike(cluster, "freeze", 1)
        assert server.process.wait(PATIENCE_S) == 1
        assert words in server.log()


def test_ctrl_z_suspends_every_host_and_is_no_fault(cluster):
    job, pids = start_stalled(cluster, process_group=0)
    job.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(map(is_stopped, [job.pid, *pids])))
    time.sleep(TIMEOUT_S + 0.5)
    job.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(map(is_stopped, [job.pid, *pids])))
    time.sleep(1)
    job.send_signal(signal.SIGINT)
    result = finish(job)
    assert (result.returncode, result.stderr) == (130, "")


def test_no_rank_outlives_a_killed_program(cluster):
    job, pids = start_stalled(cluster)
    os.kill(pids[2], signal.SIGSTOP)
    job.kill()
    assert finish(job).returncode == -signal.SIGKILL


@pytest.mark.parametrize("ending", ["cut", "sigterm"])
def test_training_resumes_on_the_remaining_hosts(cluster, small_run, ending):
    values = {"strategy": "fsdp", "precision": "f32", "schedule": "constant", "json": True}
    arguments = small_run.arguments(steps=10**6, save_every=3, host_timeout=TIMEOUT_S, **values)
    job = start_on(cluster, SHARDLM, *arguments)
    while json.loads(job.stdout.readline())["step"] < 5:
        pass
    if ending == "cut":
        words, exit_code = strike(cluster, "cut", 1), 1
    else:
        job.terminate()
        words, exit_code = "Continue it with --resume", 0
    result = finish(job)
    assert result.returncode == exit_code
    assert words in result.stderr

    values["steps"] = len(small_run.metric("step")) + 4
    arguments = small_run.arguments(resume=True, **values)
    result = run_on(cluster, SHARDLM, *arguments, hosts="host0,host2")
    assert result.returncode == 0, result.stderr
    assert "Resuming after step" in result.stderr
    resumed = small_run.metric("loss")
    small_run.train(overwrite=True, **values)
    assert resumed == pytest.approx(small_run.metric("loss"), rel=1e-5)
