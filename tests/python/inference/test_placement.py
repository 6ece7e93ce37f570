"""Ranks on NUMA nodes, with hwloc told of hosts that this one is not."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from program import BIN, flags, run
from small_runs import write_model

CPUS = sorted(os.sched_getaffinity(0))[:2]
# A node for each of two real CPUs. No host that runs these tests has a node 63.
TWO_NODES = {
    "HWLOC_SYNTHETIC": f"pack:2 [numa(indexes=0,63)] core:1 pu:1(indexes={CPUS[0]},{CPUS[-1]})"
}
REALLY_BINDING = TWO_NODES | {"HWLOC_THISSYSTEM": "1"}

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def may_set_a_memory_policy():
    has_numa = Path("/proc/self/numa_maps").exists()
    return (
        has_numa
        and run("--membind", "--strict", "node:0", "true", program="hwloc-bind").returncode == 0
    )


def place(env, launcher=(), **values):
    program, *arguments = (*launcher, BIN / "cli_tool", "probe", *flags(do="place", **values))
    result = run(*arguments, program=program, env=env)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def host(folder, description, restrict=None, allowed_nodes=None, empty_nodes=()):
    """The environment for a synthetic host, less some CPUs, some nodes or some nodes' memory."""
    arguments = ["--input", description, "--of", "xml", *flags(restrict=restrict)]
    root = ElementTree.fromstring(run(*arguments, program="lstopo-no-graphics").stdout)
    if allowed_nodes:
        root.find("object").set("allowed_nodeset", allowed_nodes)
    for node in root.iterfind(".//object[@type='NUMANode']"):
        if int(node.get("os_index")) in empty_nodes:
            node.set("local_memory", "0")
    ElementTree.ElementTree(root).write(folder / "host.xml", "UTF-8", xml_declaration=True)
    return {"HWLOC_XMLFILE": str(folder / "host.xml")}


@pytest.mark.parametrize(
    ("description", "changes", "nodes"),
    [
        ("pack:1 [numa] core:4 pu:2", {}, [0]),
        ("pack:2 [numa] core:2 pu:2", {}, [0, 1]),
        ("pack:2 group:2 [numa] core:2 pu:1", {}, [0, 1, 2, 3]),
        # A second kind of memory beside each package, and a card for the whole host.
        ("[numa] pack:2 [numa] [numa] core:2 pu:1", {}, [0, 2]),
        ("pack:3 [numa] core:2 pu:1", {"restrict": "0x3c"}, [1, 2]),
        ("pack:3 [numa] core:2 pu:1", {"allowed_nodes": "0x6"}, [1, 2]),
        ("pack:4 [numa] core:2 pu:1", {"empty_nodes": [1, 3]}, [0, 2]),
    ],
)
def test_auto_is_a_rank_for_each_node_with_usable_cores_and_memory(
    description, changes, nodes, tmp_path
):
    env = host(tmp_path, description, **changes)
    # With more threads than cores, none is bound to a core that this host lacks.
    ranks = place(env, ranks=len(nodes), threads=9)
    assert [rank["nodes"] for rank in ranks] == [[node] for node in nodes]

    model = write_model(tmp_path / "model")
    plan = run("plan", *flags(model=model, ranks="auto", json=True), env=env)
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and not quota.read_text().startswith("max"):
        pytest.skip("a CPU quota may allow fewer ranks")
    assert len(json.loads(plan.stdout)["ranks"]) == len(nodes)


def test_the_plan_for_auto_follows_each_nodes_cores(tmp_path):
    if (quota := Path("/sys/fs/cgroup/cpu.max")).exists() and not quota.read_text().startswith(
        "max"
    ):
        pytest.skip("a CPU quota may allow fewer threads")
    env = host(tmp_path, "pack:2 [numa] core:3 pu:1", restrict="0x0f")
    model = write_model(tmp_path / "model")
    auto, by_hand = (
        run("plan", *flags(model=model, json=True, **cut), env=env).stdout
        for cut in ({"ranks": "auto"}, {"split": "3,1"})
    )
    assert json.loads(auto) == json.loads(by_hand)


@needs_two_cpus
def test_ranks_stay_on_their_nodes_cpus_even_with_no_core_of_their_own():
    ranks = place(REALLY_BINDING, ranks=4)
    assert [rank["cores"] for rank in ranks] == [[]] * 4
    assert [rank["cpus"] for rank in ranks] == [[CPUS[0]]] * 2 + [[CPUS[1]]] * 2


@needs_two_cpus
def test_memory_prefers_the_ranks_node_and_a_refusal_is_no_failure():
    if not may_set_a_memory_policy():
        pytest.skip("memory policies are not permitted here")
    first, refused = place(REALLY_BINDING, ranks=2)
    # The kernel's word for a policy that spills over is "prefer", where "bind" would run out.
    assert first["policy"].startswith("prefer")
    assert refused["policy"] == "default"
    assert place(REALLY_BINDING)[0]["policy"] == "interleave:0"


@needs_two_cpus
def test_a_launchers_cpus_and_memory_policy_win():
    [rank] = place(REALLY_BINDING, launcher=("taskset", "-c", CPUS[1]), ranks="auto")
    assert (rank["nodes"], rank["cpus"]) == ([63], [CPUS[1]])
    if may_set_a_memory_policy():
        launcher = ("hwloc-bind", "--membind", "--strict", "node:0", "--")
        assert place(REALLY_BINDING, launcher)[0]["policy"] == "bind:0"


def test_auto_is_refused_for_gpus():
    result = run("probe", *flags(ranks="auto", device="cuda"), program=BIN / "cli_tool")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--ranks auto is for CPUs" in result.stderr
