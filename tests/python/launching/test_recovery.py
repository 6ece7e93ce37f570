"""--min-ranks in `serve` and `generate`: when they go on, and when they end."""

import contextlib
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from jobs import (
    MPIEXEC,
    PATIENCE_S,
    assert_nothing_is_left,
    assert_one_error,
    finish,
    own_launch,
    start,
    start_on,
    wait_until,
)
from mock_hub import Handler, LoopbackServer, MockHub
from program import ROOT, SHARDLM, flags, run, write_json_lines
from served_models import JSON_CALL, save_with_tokenizer
from server import serve

CONTEXT = 2**20
ENDLESS = {"prompt": "Once", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_with_tokenizer(folder, [], JSON_CALL, max_position_embeddings=CONTEXT)
    return folder


@pytest.fixture
def hosts(cluster):
    with cluster.hosts[0].network():
        yield cluster.hosts
    assert_nothing_is_left(cluster)


@contextlib.contextmanager
def serve_on(cluster, model, hosts="host0,host1", **values):
    before, after = own_launch(cluster, hosts)
    with serve(model, *after, prefix=before, **{"min_ranks": 1} | values) as server:
        yield server


def ranks_on(host, subcommand="serve"):
    """Unlike Host.ranks(), with a job's only rank, which has no mpiexec."""
    found = []
    for pid in host.processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text() == f"{SHARDLM}\0{subcommand}\0":
                found.append(pid)
    return found


def loading_ranks(host, subcommand):
    """Those that have 100 MB of a model."""
    for pid in ranks_on(host, subcommand):
        with contextlib.suppress(OSError):
            if int(Path(f"/proc/{pid}/statm").read_text().split()[1]) > 25_000:
                yield pid


def kill_rank(host, subcommand="serve"):
    os.kill(ranks_on(host, subcommand)[0], signal.SIGKILL)


def open_stream(server, request=ENDLESS):
    """Returns once the reply has begun."""
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(request))
    stream = connection.getresponse()
    while not stream.readline().startswith(b"data: "):
        pass
    return stream


def last_error(stream):
    return json.loads(stream.read().decode().split("data: ")[-1])["error"]["message"]


def wait_for_job(server, **wanted):
    def has_come():
        recovery = server.json("/ranks")["recovery"]
        return recovery | wanted | {"state": "ready"} == recovery and recovery

    return server.wait_until(has_come, PATIENCE_S)


def limit_memory(host, folder, mib):
    meminfo = folder / f"{host.name}.meminfo"
    meminfo.write_text(f"MemAvailable: {mib * 1024} kB\n")
    host.shell(f"mount --bind {meminfo} /proc/meminfo")


def test_a_server_tells_of_a_loss_and_takes_the_host_back_when_it_is_idle(cluster, hosts, model):
    with serve_on(cluster, model, host_timeout=4) as server:
        assert server.json("/health") == {"status": "ok", "ranks": 2, "full_ranks": 2}
        stream = open_stream(server)
        kill_rank(hosts[1])
        recovery = wait_for_job(server, recoveries=1)
        assert recovery["hosts"] == ["host0"]
        assert recovery["missing"] == [{"rank": 1, "host": "host1", "left_out": False}]
        event = recovery["events"][0]["text"]
        assert re.fullmatch(r"rank 1 on host1 .* killed .*\. Going on with 1 of 2 ranks", event)
        assert f"recovery: {event}\n" in server.log()
        assert server.json("/health") == {"status": "ok", "ranks": 1, "full_ranks": 2}
        metrics = server.metrics()
        assert metrics['shardlm_ranks{state="lost"}'] == metrics["shardlm_recoveries_total"] == 1

        stream.close()
        assert wait_for_job(server, returns=1)["hosts"] == ["host0", "host1"]
        server.wait_until(lambda: len(server.json("/ranks")["ranks"]) == 2)
        assert server.metrics()["shardlm_steps_total"] >= metrics["shardlm_steps_total"] > 0


def test_fewer_than_the_least_end_a_server_and_its_requests(cluster, hosts, model):
    with serve_on(cluster, model, min_ranks=2) as server:
        stream = open_stream(server)
        kill_rank(hosts[1])
        words = "That leaves 1 rank, and --min-ranks is 2"
        assert words in last_error(stream)
        assert server.process.wait(PATIENCE_S) == 1
        assert re.search(f"^shardlm: rank 1 on host1 .*{words}$", server.log(), re.MULTILINE)


def test_memory_that_a_killed_rank_left_is_removed_and_another_jobs_is_not(cluster, hosts, model):
    earlier, used = (hosts[1].path(f"/dev/shm/mpich_shm_{name}") for name in ("earlier", "used"))
    orphans = [host.path("/dev/shm/mpich_shm_orphan") for host in hosts[:2]]
    earlier.touch()
    with serve_on(cluster, model) as server, used.open("w"):
        for orphan in orphans:
            orphan.touch()
        kill_rank(hosts[1])
        server.wait_until(lambda: not any(orphan.exists() for orphan in orphans), PATIENCE_S)
        earlier.unlink()
        used.unlink()


def test_a_model_that_no_longer_fits_ends_a_server(cluster, hosts, model, tmp_path):
    with serve_on(cluster, model) as server:
        limit_memory(hosts[0], tmp_path, 1)
        kill_rank(hosts[1])
        assert server.process.wait(PATIENCE_S) == 1
        assert "The model no longer fits the 1 rank that remains: not enough" in server.log()


def least_memory_mib(host, folder, *command):
    limit_memory(host, folder, 1)
    return int(re.search(r"needs (\d+) MiB", finish(start(*host.command(*command))).stderr)[1])


def test_a_reply_that_outgrows_a_shorter_context_fails_and_is_not_cut(
    cluster, hosts, model, tmp_path
):
    needed_mib = least_memory_mib(hosts[2], tmp_path, SHARDLM, "serve", *flags(model=model, port=0))
    with serve_on(cluster, model, host_timeout=3) as server:
        limit_memory(hosts[0], tmp_path, needed_mib)
        cluster.cut(hosts[1])
        server.wait_until(lambda: "1 of 2 ranks is ready" in server.log())
        assert "memory for a context of only" in last_error(open_stream(server))
        too_long = server.request("POST", "/v1/completions", {"prompt": [1] * 100_000})
        assert b"memory for a context of only" in too_long.body
        assert server.json("/v1/completions", {"prompt": "Once", "max_tokens": 2})["choices"]


def test_a_batch_line_that_outgrows_a_shorter_context_ends_the_job_and_is_not_lost(
    cluster, hosts, model, tmp_path
):
    rows = [{"prompt": "Once", "max_tokens": count} for count in (1, CONTEXT - 10)]
    arguments = flags(model=model, input=write_json_lines(tmp_path / "in", rows), ignore_eos=True)
    output = tmp_path / "out"
    command = [SHARDLM, "generate", *arguments, "--output", output]
    needed_mib = least_memory_mib(hosts[2], tmp_path, *command)
    job = start_on(cluster, *command, *flags(min_ranks=1), hosts="host0,host1")
    wait_until(lambda: output.exists() and output.stat().st_size > 0)
    limit_memory(hosts[0], tmp_path, needed_mib)
    kill_rank(hosts[1], "generate")
    result = finish(job)
    assert result.returncode == 1
    assert "the model no longer fits the ranks that remain" in result.stderr
    assert len(output.read_text().splitlines()) == 1


def test_a_host_that_returns_with_too_little_memory_is_left_out(cluster, hosts, model, tmp_path):
    needed_mib = least_memory_mib(hosts[2], tmp_path, SHARDLM, "serve", *flags(model=model, port=0))
    with serve_on(cluster, model, host_timeout=2) as server:
        limit_memory(hosts[1], tmp_path, needed_mib)
        kill_rank(hosts[1])
        server.wait_until(lambda: "came back, memory limits the context" in server.log())
        limit_memory(hosts[1], tmp_path, 1)
        wait_for_job(server, missing=[{"rank": 1, "host": "host1", "left_out": True}])
        assert "recovery: host1 keeps failing" in server.log()
        assert server.json("/v1/completions", {"prompt": "Once", "max_tokens": 2})["choices"]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_server_does_not_go_on_with_other_files(cluster, hosts, model, tmp_path, name):
    file = shutil.copytree(model, tmp_path / "model") / name
    cache = tmp_path / "cache"
    with serve_on(cluster, file.parent, host_timeout=2, weight_cache=cache) as server:
        cached = sorted(cache.iterdir())
        stream = open_stream(server)
        file.touch()
        kill_rank(hosts[1])
        wait_for_job(server, recoveries=1)
        assert sorted(cache.iterdir()) == cached

        content = file.read_bytes()
        file.write_bytes(content + b" " if name.endswith("json") else content[:-4] + bytes(4))
        stream.close()
        server.wait_until(lambda: "so no rank is taken back" in server.log())
        stream = open_stream(server)
        kill_rank(hosts[0])
        assert "have changed since they were first loaded" in last_error(stream)
        assert server.process.wait(PATIENCE_S) != 0


def test_a_recovery_keeps_the_model_although_the_hub_has_a_newer(cluster, hosts, model):
    hub = MockHub()
    hub.is_mirror = True
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    hub.publish(files)
    mirror = LoopbackServer(Handler, hosts[0].address)
    mirror.hub = hub
    variables = {"HF_ENDPOINT": mirror.url, "HF_HOME": str(cluster.private), "HF_HUB_OFFLINE": "0"}
    with (
        hub.front.socket,
        hub.store.socket,
        mirror,
        serve_on(cluster, hub.id, env=variables) as server,
    ):
        hub.publish(files | {"model.safetensors": b"newer"})
        hub.requests.clear()
        kill_rank(hosts[0])
        assert wait_for_job(server, recoveries=1)["ranks"] == 2
        assert not hub.requests


def test_a_stopping_server_finishes_its_replies_through_a_fault(cluster, hosts, gpt2):
    request = ENDLESS | {"max_tokens": 30}
    with serve_on(cluster, gpt2) as server:
        stream = open_stream(server, request)
        (rank,) = hosts[1].ranks()
        os.kill(rank, signal.SIGSTOP)
        server.process.terminate()
        server.wait_until(lambda: "stopping once" in server.log())
        os.kill(rank, signal.SIGKILL)
        assert stream.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(PATIENCE_S) == 0
        assert "completion_tokens=30" in server.log()


def test_generate_streams_the_same_bytes_through_the_loss_of_rank_0(cluster, hosts, smollm2):
    arguments = flags(model=smollm2, chat=True, seed=1, temperature=1, presence_penalty=1)
    arguments += flags(max_tokens=60, ignore_eos=True)
    question = "Why is the sky blue?"
    command = [SHARDLM, "generate", *arguments, *flags(split=[1, 2, 1], min_ranks=2)]
    job = start(*hosts[0].command("sh", "-c", f'echo "{question}" | "$@"', "sh", *command))
    start_of_reply = os.read(job.stdout.fileno(), 1).decode()
    os.kill(hosts[0].ranks()[0], signal.SIGKILL)
    result = finish(job)
    assert result.returncode == 0, result.stderr
    assert "Going on with 2 of 3 ranks" in result.stderr
    assert start_of_reply + result.stdout == run("generate", *arguments, stdin=question).stdout


def test_a_batch_job_writes_the_same_file_through_a_loss_and_a_stop(
    cluster, hosts, model, tmp_path
):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
    rows = [
        {"prompt": str(line), "temperature": 1} | ({"response_format": schema} if line % 2 else {})
        for line in range(600)
    ]
    arguments = flags(model=model, input=write_json_lines(tmp_path / "in", rows), max_tokens=16)
    output, expected = tmp_path / "out", tmp_path / "expected"
    command = [SHARDLM, "generate", *arguments, *flags(output=output, min_ranks=2, stages=3)]

    def start_and_kill(*more):
        written = output.stat().st_size if output.exists() else 0
        job = start_on(cluster, *command, *more)
        wait_until(lambda: output.exists() and output.stat().st_size > written)
        kill_rank(hosts[1], "generate")
        return job

    job = start_and_kill()
    job.send_signal(signal.SIGINT)
    result = finish(job)
    assert result.returncode == 130
    assert "To go on, run it again with --resume" in result.stderr
    result = finish(start_and_kill("--resume"))
    assert result.returncode == 0, result.stderr
    assert "Going on with 2 of 3 ranks" in result.stderr
    assert run("generate", *arguments, "--output", expected).returncode == 0
    assert output.read_bytes() == expected.read_bytes()


def test_a_rank_0_that_keeps_dying_ends_the_command(hosts, gpt2):
    command = [SHARDLM, "generate", *flags(model=gpt2, prompt="Once", max_tokens=5, min_ranks=1)]
    job = start(*hosts[0].command(*command))
    while job.poll() is None:
        for pid in loading_ranks(hosts[0], "generate"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    result = finish(job)
    assert result.returncode == 1
    assert "5 new jobs in a row got no further" in result.stderr


def test_ctrl_c_while_the_ranks_load_is_no_loss(hosts, smollm2, tmp_path):
    arguments = flags(model=smollm2, data=ROOT / "examples/chats.jsonl", output=tmp_path / "out")
    job = start(*hosts[0].command(SHARDLM, "train", *arguments, *flags(ranks=2, min_ranks=1)))
    wait_until(lambda: any(loading_ranks(hosts[0], "train")))
    job.send_signal(signal.SIGINT)
    result = finish(job)
    assert result.returncode == 130
    assert "killed" not in result.stderr


def test_the_ranks_still_get_the_files_that_the_shell_opened(model):
    command = [SHARDLM, "generate", *flags(model=model, max_tokens=1, ranks=2, json=True)]
    script = """"$@" --input <(echo '{"prompt": "Once"}')"""
    result = run("-c", script, "bash", *command, program="bash")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"min_ranks": 3}, "--min-ranks 3 is more than the job's 2 ranks"),
        ({"stages": 3}, "--stages 3 needs a rank for each stage"),
        ({"kv_memory": 0.001}, "--kv-memory 0.001 is too little"),
        ({"allow_origin": "nonsense"}, "--allow-origin"),
    ],
)
def test_bad_input_is_not_retried(model, values, words):
    result = run("serve", *flags(model=model, port=0, **{"ranks": 2, "min_ranks": 1} | values))
    assert_one_error(result, 2, words)


def test_an_error_after_the_last_token_is_still_an_error(model):
    arguments = flags(model=model, prompt="Once", max_tokens=1, min_ranks=1, profile="/dev/full")
    assert run("generate", *arguments).returncode == 1


def test_an_outside_launcher_ignores_the_flag(model):
    command = [SHARDLM, "generate", *flags(model=model, prompt="Once", max_tokens=1, min_ranks=1)]
    result = run("-n", 2, *command, program=MPIEXEC)
    assert result.returncode == 0
    assert result.stderr.count("--min-ranks is ignored") == 1
