"""Jobs on three hosts, which are network namespaces with TCP between them."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest

from jobs import (
    ALL_HOSTS,
    TOOL,
    assert_nothing_is_left,
    assert_one_error,
    finish,
    outside_launch,
    own_launch,
    run_on,
    start_on,
    wait_until,
)
from mock_hub import Handler, LoopbackServer, MockHub
from program import SHARDLM, flags, generate, without_counts
from server import serve
from small_runs import write_model

PROMPT_IDS = list(range(100, 400))
GPT2_HIDDEN = 768
# The hosts share the machine's cores unawares. With more threads than cores, no rank spins.
CROWDED = ["--threads", str(len(os.sched_getaffinity(0)) + 1)]


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    assert_nothing_is_left(cluster)


def received_bytes(cluster):
    return [host.traffic()[0] for host in cluster.hosts]


def probe_on(cluster, *, hosts=ALL_HOSTS, launch=own_launch, **values):
    return run_on(cluster, TOOL, "probe", *flags(**values), hosts=hosts, launch=launch)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\n" + text)
    path.chmod(0o755)
    return path


def copy_to_hosts(cluster, source, hosts):
    """Returns the path at which each of those hosts then has a copy of its own."""
    path = cluster.private / source.name
    for host in hosts:
        (shutil.copytree if source.is_dir() else shutil.copy)(source, host.path(path))
    return path


@pytest.fixture(scope="module")
def sampling(gpt2):
    """Flags for `generate`, and what one process makes of them."""
    values = {"prompt_ids": PROMPT_IDS, "max_tokens": 4, "temperature": 0.8, "seed": 3}
    return flags(model=gpt2, json=True, **values), generate(gpt2, **values)


@pytest.mark.parametrize(
    ("launch", "hosts", "stages"),
    [
        (own_launch, ALL_HOSTS, 1),
        (own_launch, ALL_HOSTS, 3),
        (own_launch, "host0,host1:2,host2", 1),
        (own_launch, "host0:2,host1,host2", 2),
        (outside_launch, ALL_HOSTS, 1),
    ],
)
def test_generate_gives_the_bits_of_one_process(cluster, sampling, launch, hosts, stages):
    arguments, expected = sampling
    command = [SHARDLM, "generate", *arguments, *CROWDED, "--stages", stages]
    result = run_on(cluster, *command, hosts=hosts, launch=launch)
    assert result.returncode == 0, result.stderr
    assert [without_counts(json.loads(result.stdout))] == expected

    prompt_state_bytes = len(PROMPT_IDS) * GPT2_HIDDEN * 4
    if stages == 3:
        # The prompt's state crosses each boundary once.
        assert all(1 < count / prompt_state_bytes < 2 for count in received_bytes(cluster)[1:])
    elif stages == 1:
        # At least half of seven such states, in each of the 11 layers that keep every token.
        assert min(received_bytes(cluster)) > 11 * 7 * prompt_state_bytes / 2
    else:
        assert min(received_bytes(cluster)[1:]) > prompt_state_bytes


@pytest.mark.parametrize("stages", [1, 3])
def test_serve_gives_the_bits_of_one_process(cluster, gpt2, sampling, stages):
    (expected,) = sampling[1]
    request = {"prompt": PROMPT_IDS, "max_tokens": 4, "temperature": 0.8, "seed": 3, "logprobs": 0}
    before, after = own_launch(cluster)
    with (
        cluster.hosts[0].network(),
        serve(gpt2, *after, *CROWDED, prefix=before, stages=stages) as server,
    ):
        at_rest = received_bytes(cluster)
        (choice,) = server.json("/v1/completions", {"model": str(gpt2)} | request)["choices"]
    assert choice["text"] == expected["text"]
    assert choice["logprobs"]["token_logprobs"] == expected["logprobs"]
    for host in (1, 2):
        assert received_bytes(cluster)[host] - at_rest[host] > len(PROMPT_IDS) * GPT2_HIDDEN * 4


@pytest.mark.parametrize(
    ("launch", "hosts", "strategy"),
    [(own_launch, "host0,host1:2,host2", "fsdp"), (outside_launch, ALL_HOSTS, "ddp")],
)
def test_train_gives_the_losses_of_one_process(cluster, small_run, launch, hosts, strategy):
    values = {"steps": 20, "precision": "f32", "lr": 0.01, "overwrite": True}
    small_run.train(**values)
    expected = small_run.metric("loss")
    arguments = small_run.arguments(strategy=strategy, **values)
    result = run_on(cluster, SHARDLM, *arguments, *CROWDED, hosts=hosts, launch=launch)
    assert result.returncode == 0, result.stderr
    assert len(small_run.metric("peak_rss_mb")[0]) == 3 + hosts.count(":2")
    assert small_run.metric("loss") == pytest.approx(expected, rel=1e-5)
    weights_bytes = (small_run.output / "model.safetensors").stat().st_size
    assert min(received_bytes(cluster)) > 20 * weights_bytes / 2


def test_ranks_are_dealt_to_the_hosts_in_blocks(cluster):
    job = start_on(cluster, TOOL, "probe", *flags(ranks=5, do="stall"))
    pids = [int(job.stdout.readline().split()[0]) for _ in range(5)]
    homes = [host.name for pid in pids for host in cluster.hosts if pid in host.processes()]
    job.terminate()
    assert finish(job).returncode == 143
    assert homes == ["host0", "host0", "host1", "host1", "host2"]


def test_rank_counts_take_the_hosts_in_order(cluster):
    result = probe_on(cluster, rank_counts=[1, 2], interface="10.77.0.0/24")
    assert result.stdout.splitlines() == [f"{ranks} ranks got 1000000 bytes" for ranks in (1, 2)]
    assert [count > 1_000_000 for count in received_bytes(cluster)[1:]] == [True, False]


def test_hosts_may_have_the_program_elsewhere_and_get_only_some_variables(cluster):
    prefix = cluster.private / "it's $HOME"
    program = prefix / "bin" / "shardlm"
    cluster.hosts[1].path(program.parent).mkdir(parents=True)
    shutil.copy(TOOL, cluster.hosts[1].path(program))
    variables = {"HF_TOKEN": "hf_travels", "OTHER_SECRET": "stays_here", "HF_HOME": "/absent"}
    arguments = flags(do="stall", install_path=prefix, interface="eth0")
    with cluster.hosts[1].network():
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    wire.setsockopt(socket.SOL_SOCKET, 33, 2**25)  # SO_RCVBUFFORCE
    job = start_on(
        cluster, TOOL, "probe", *arguments, hosts="host0,host1", env=os.environ | variables
    )
    local, remote = (Path("/proc") / job.stdout.readline().split()[0] for _ in range(2))

    assert (remote / "exe").readlink() == program
    assert b"stays_here" in (local / "environ").read_bytes()
    environment = (remote / "environ").read_bytes()
    assert b"HF_TOKEN=hf_travels" in environment
    assert b"stays_here" not in environment
    assert b"HF_HOME" not in environment
    seen = b"".join(
        Path(f"/proc/{pid}/cmdline").read_bytes()
        for host in cluster.hosts
        for pid in host.processes()
    )
    with wire, pytest.raises(BlockingIOError):
        while True:
            seen += wire.recv(2**17, socket.MSG_DONTWAIT)
    assert b"n" * 1000 in seen
    assert b"hf_travels" not in seen
    assert b"stays_here" not in seen
    job.terminate()
    finish(job)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"hosts": "host1,host2"}, "the first host must be this machine"),
        ({"hosts": "host0,host1,host7"}, "cannot log in to host7 (ssh: Could not resolve"),
        ({"install_path": "/absent"}, "host1 cannot run /absent (/absent: 1: exec"),
        ({"interface": "eth7"}, "--interface eth7 is not on this host"),
    ],
)
def test_a_host_that_cannot_be_used_is_explained(cluster, values, words):
    assert_one_error(probe_on(cluster, **values), 2, words)


def test_another_version_is_refused(cluster, tmp_path):
    other = script(tmp_path / "shardlm", "echo Welcome; echo shardlm 99.0.0")
    assert_one_error(probe_on(cluster, install_path=other), 2, "host1 has shardlm 99.0.0")


def test_a_login_that_hangs_times_out(cluster, tmp_path):
    hanging = script(tmp_path / "shardlm", "exec sleep 3")
    result = probe_on(cluster, install_path=hanging, start_timeout=1)
    assert_one_error(result, 2, "host1 did not answer in 1 s")


def test_a_host_that_cannot_call_back_is_named(cluster):
    cluster.hosts[2].shell(f"ip route add prohibit {cluster.hosts[0].address}")
    result = probe_on(cluster)
    assert_one_error(result, 1, "lost host2: ")
    assert "cannot connect to the first host at 10.77.0.1" in result.stderr


def test_a_stalled_start_says_who_reported_and_ignores_strangers(cluster):
    # Its packets for the first host go to nobody.
    first = cluster.hosts[0].address
    cluster.hosts[2].shell(f"ip neighbour add {first} lladdr 02:00:00:00:00:01 dev eth0")
    job = start_on(cluster, TOOL, "probe", "--start-timeout", 5, "--host-timeout", 7)

    def own_port():
        lines = cluster.hosts[0].shell("ss -Hltnp").splitlines()
        return [int(line.split()[3].split(":")[1]) for line in lines if f"={job.pid}," in line]

    wait_until(own_port)
    place = (cluster.hosts[0].address, own_port()[0])
    hello = bytes(8) + (38).to_bytes(8, "little") + b"0" * 32 + b"\0host2"
    for greeting in (hello, b"GET / HTTP/1.1\r\n" * 100):
        with cluster.hosts[1].network(), socket.create_connection(place) as stranger:
            stranger.sendall(greeting)
            assert stranger.recv(1) == b""
    assert_one_error(finish(job), 1, "Reported: host0, host1. Missing: host2")


@pytest.mark.parametrize("launch", [own_launch, outside_launch])
def test_a_model_that_one_host_lacks_is_reported_once(cluster, tmp_path, launch):
    model = copy_to_hosts(cluster, write_model(tmp_path / "model"), cluster.hosts[:2])
    arguments = flags(model=model, random_weights=True, input_length=4, output_length=2)
    result = run_on(cluster, SHARDLM, "bench", *arguments, launch=launch)
    assert_one_error(result, 2, "rank 2 on host2: ")
    assert str(model) in result.stderr


def test_each_host_downloads_the_model_for_itself(cluster, small_run):
    hub = MockHub()
    hub.is_mirror = True
    hub.publish({"config.json": (small_run.model / "config.json").read_bytes()})
    with cluster.hosts[0].network():
        mirror = LoopbackServer(Handler, cluster.hosts[0].address)
    mirror.hub = hub
    variables = {name: os.environ[name] for name in ("PATH", "HOME")}
    variables |= {"HF_ENDPOINT": mirror.url, "HF_HOME": cluster.private}
    arguments = flags(model=hub.id, random_weights=True, input_length=4, output_length=2)
    with hub.front.socket, hub.store.socket, mirror:
        result = run_on(cluster, SHARDLM, "bench", *arguments, "--iterations", 1, env=variables)
    assert result.returncode == 0, result.stderr
    assert len(hub.downloads("config.json")) == 3
    assert "host2: Downloading config.json" in result.stderr


def test_scaling_takes_its_rank_counts_from_the_hosts(cluster, small_run):
    values = {"strategies": "ddp", "from_scratch": True, "steps": 1, "warm_up": 0}
    arguments = flags(model=small_run.model, output=small_run.output, json=True, **values)
    result = run_on(cluster, SHARDLM, "scaling", *arguments)
    assert result.returncode == 0, result.stderr
    assert [cell["hosts"] for cell in json.loads(result.stdout)["results"]] == [1, 2, 3]


def test_another_failure_names_its_rank_and_host(cluster):
    assert_one_error(probe_on(cluster, do="fail", on=[1]), 1, "rank 1 on host1: it broke")


def test_training_needs_a_shared_output_from_the_start(cluster, small_run):
    output = cluster.private / "out"
    result = run_on(cluster, SHARDLM, *small_run.arguments(output=output))
    assert_one_error(result, 2, f"rank 1 on host1: --output {output} is not the folder")
    assert not cluster.hosts[0].path(output).exists()


def test_training_needs_the_same_data_and_model_on_every_host(cluster, small_run):
    data = copy_to_hosts(cluster, small_run.data, cluster.hosts[:2])
    model = copy_to_hosts(cluster, small_run.model, cluster.hosts[::2])
    write_model(cluster.hosts[1].path(model), rope_theta=5)

    def refusal(words, **values):
        assert_one_error(run_on(cluster, SHARDLM, *small_run.arguments(**values)), 2, words)

    refusal(f"rank 2 on host2: --data {data}: No such file", data=data)
    rows = small_run.data.read_text().splitlines(keepends=True)
    cluster.hosts[2].path(data).write_text("".join(reversed(rows)))
    refusal("rank 2 on host2: --data is (", data=data)
    refusal("rank 1 on host1: --model is (", model=model)
