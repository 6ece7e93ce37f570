"""What doctor reports. No test looks at how large a speed is."""

import json
import os
import shlex
import socket

from across_hosts import run_on
from program import report, run
from small_runs import write_model


def topics_of(survey):
    return {advice["topic"] for advice in survey["advice"]}


def test_one_rank_has_no_links():
    survey = report("doctor", threads=1, isa="portable")
    [rank] = survey["ranks"]
    assert (rank["host"], rank["threads"]) == (socket.gethostname(), 1)
    assert rank["processor"] == "portable"
    assert min(rank["free_mb"], rank["gflop_per_s"], rank["read_gb_per_s"]) > 0
    assert survey["links"] == []
    assert "oversubscribed_cores" not in topics_of(survey)


def test_ranks_of_one_host_share_memory_and_cores():
    survey = report("doctor", ranks=2, threads=len(os.sched_getaffinity(0)))
    [link] = survey["links"]
    assert (link["transport"], link["interfaces"]) == ("shared memory", [None, None])
    assert min(link["latency_ms"], link["gbit_per_s"]) > 0
    assert "oversubscribed_cores" in topics_of(survey)


def test_links_between_hosts_name_their_interfaces(cluster):
    cluster.hosts[2].shell("ip link set eth0 mtu 1400")
    cluster.hosts[0].shell("mount -o remount,size=30m /dev/shm")
    result = run_on(cluster, 4, "doctor", "--json")
    assert result.returncode == 0, result.stderr
    survey = json.loads(result.stdout)
    assert [rank["host"] for rank in survey["ranks"]] == ["host0", "host1", "host2", "host0"]
    links = {tuple(link["ranks"]): link for link in survey["links"]}
    assert {pair: link["transport"] for pair, link in links.items()} == {
        (0, 1): "sockets",
        (0, 2): "sockets",
        (1, 2): "sockets",
        (0, 3): "shared memory",
    }
    ends = [(end["name"], end["mtu"]) for end in links[1, 2]["interfaces"]]
    assert ends == [("eth0", 1500), ("eth0", 1400)]
    assert topics_of(survey) >= {"ranks_in_turns", "unlike_mtus", "small_shared_memory"}


def test_the_plan_that_doctor_prints_runs(cluster, tmp_path):
    result = run_on(cluster, 2, "doctor", "--threads", 1)
    assert result.returncode == 0, result.stderr
    program, *arguments = shlex.split(result.stdout.splitlines()[-1])
    assert program == "shardlm"
    plan = run(*arguments, "--model", write_model(tmp_path / "model"), "--json")
    assert plan.returncode == 0, plan.stderr
    assert [cut["hosts"] for cut in json.loads(plan.stdout)["estimate"]["cuts"]] == [1, 2, 2]
