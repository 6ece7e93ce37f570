"""How ranks start and end: streams, signals, exit codes, and what is left behind.

`generate` shows what a user sees. cli_tool is the same frame around a subcommand that fails or
stalls on chosen ranks.
"""

import contextlib
import json
import os
import signal
import time
import uuid
from pathlib import Path

import pytest

from jobs import MPIEXEC, PATIENCE_S, TOOL, assert_one_error, finish, is_stopped, start, wait_until
from program import SHARDLM, flags, generate, run, without_counts


def processes_with(variable):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if variable.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def shared_memory_files():
    """PyTorch's OpenMP leaves one of its own whenever this process forks."""
    return {path for path in Path("/dev/shm").iterdir() if not path.name.startswith("__KMP")}


@pytest.fixture(autouse=True)
def job_processes(monkeypatch, tmp_path):
    """Lists the processes that the test started. Afterwards none may be left, nor any file."""
    mark = uuid.uuid4().hex
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TEST_MARK", mark)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("UCX_MEM_EVENTS", "no")
    shared_before = shared_memory_files()
    yield lambda: processes_with(mark)
    try:
        wait_until(lambda: not processes_with(mark))
    finally:
        for pid in processes_with(mark):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: shared_memory_files() <= shared_before)
    assert not list(scratch.iterdir())


def probe(*, outside=None, stdin="", env=None, **values):
    """Runs the tool's subcommand, under mpiexec if `outside` is a rank count."""
    launcher = [MPIEXEC, "-n", outside] if outside else []
    program, *arguments = [*launcher, TOOL, "probe", *flags(**values)]
    return run(*arguments, program=program, stdin=stdin, env=env)


def start_stalled(ranks, **values):
    """A job whose rank 0 sleeps while the others wait for it, and its ranks' process ids."""
    job = start(TOOL, "probe", *flags(ranks=ranks, do="stall", **values), process_group=0)
    return job, [int(job.stdout.readline().split()[0]) for _ in range(ranks)]


def test_help_and_version_go_to_standard_output():
    assert run("--version").stdout.startswith("shardlm 0.")
    assert "generate" in run("--help").stdout
    result = run("generate", "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert "--ranks N" in result.stdout
    assert "Example: shardlm generate" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "expected a subcommand"),
        (["genrate"], "not 'genrate'"),
        (["generate", "--rank", "2"], "'--rank'"),
        (["generate", "--ranks", "0"], "--ranks"),
    ],
)
def test_a_bad_command_line_is_bad_input(arguments, words):
    assert_one_error(run(*arguments), 2, words)


def test_ranks_run_from_any_folder_with_no_environment(gpt2, tmp_path):
    arguments = flags(model=gpt2, prompt=":", max_tokens=4, temperature=0, json=True, ranks=3)
    result = finish(start(SHARDLM, "generate", *arguments, env={}, cwd=tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert [without_counts(json.loads(result.stdout))] == generate(
        gpt2, prompt=":", max_tokens=4, temperature=0
    )


def test_an_outside_launcher_gives_the_same_result_once(gpt2):
    values = {"prompt": "Once", "max_tokens": 4, "temperature": 0}
    arguments = flags(model=gpt2, json=True, **values)
    result = run("-n", 2, SHARDLM, "generate", *arguments, program=MPIEXEC)
    assert (result.returncode, result.stderr) == (0, "")
    assert [without_counts(json.loads(result.stdout))] == generate(gpt2, **values)


@pytest.mark.parametrize("source", ["/dev/stdin", "<(cat)"])
def test_prompts_may_come_through_a_pipe(gpt2, source):
    script = f'"$0" generate --model "$1" --ranks 2 --max-tokens 1 --json --input {source}'
    result = run("-c", script, SHARDLM, gpt2, program="bash", stdin='{"prompt_ids": [5, 6]}\n')
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["prompt_ids"] == [5, 6]


@pytest.mark.parametrize("ranks", [1, 3])
def test_bad_input_that_only_rank_0_sees_ends_the_job(gpt2, job_processes, ranks):
    result = run("generate", *flags(model=gpt2, ranks=ranks, prompt_ids=[99999]))
    assert_one_error(result, 2, "99999")
    assert not job_processes()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_closed_pipe_ends_the_job_quietly(gpt2, ranks):
    arguments = flags(model=gpt2, ranks=ranks, prompt="Once", max_tokens=1000, ignore_eos=True)
    with start(SHARDLM, "generate", *arguments) as job:
        job.stdout.read(1)
        job.stdout.close()
        assert (job.wait(PATIENCE_S), job.stderr.read()) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_an_error(gpt2, ranks):
    with Path("/dev/full").open("w") as full:
        arguments = flags(model=gpt2, ranks=ranks, prompt="Once", max_tokens=2)
        result = finish(start(SHARDLM, "generate", *arguments, stdout=full))
    assert_one_error(result, 1, "No space left")


def test_piped_input_may_be_of_any_size():
    text = "0123456789abcde\n" * 500_000
    assert probe(ranks=2, do="copy", text="/dev/stdin", stdin=text).stdout == text


@pytest.mark.parametrize("text", [":", "", "-n 3", "two  spaces\n'\"$HOME"])
def test_arguments_reach_the_ranks_as_typed(text):
    result = probe(ranks=2, do="print", text=text)
    assert (result.returncode, result.stdout) == (0, text)


def test_the_split_sets_the_rank_count():
    lines = probe(split=[2, 1, 0.5], do="describe").stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["2", "1", "0.5"]


def test_threads_keep_within_the_affinity_mask():
    def threads_and_bound_cores(ranks):
        one_core = {min(os.sched_getaffinity(0))}
        arguments = flags(ranks=ranks, do="describe")
        job = start(TOOL, "probe", *arguments, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
        return [line.split()[2:] for line in finish(job).stdout.splitlines()]

    assert threads_and_bound_cores(1) == [["1", "1"]]
    assert threads_and_bound_cores(2) == [["1", "0"], ["1", "0"]]


def test_one_command_runs_several_jobs():
    lines = probe(rank_counts=[2, 1, 3]).stdout.splitlines()
    assert lines == [f"{ranks} ranks got 1000000 bytes" for ranks in (2, 1, 3)]


@pytest.mark.parametrize("launch", ["ranks", "outside"])
@pytest.mark.parametrize("chosen", [[2], [1, 2], [0, 1, 2]])
def test_bad_input_on_some_ranks_is_reported_once(launch, chosen):
    assert_one_error(probe(do="refuse", on=chosen, **{launch: 3}), 2, "bad input on")


def test_of_an_outside_launchers_ranks_that_all_fail_the_lowest_is_heard():
    assert_one_error(probe(outside=3, do="refuse", on=[0, 1, 2]), 2, "rank 0")


@pytest.mark.parametrize("launch", ["ranks", "outside"])
def test_another_failure_names_its_rank(launch):
    assert_one_error(probe(do="fail", on=[1], **{launch: 3}), 1, "rank 1: it broke")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"split": [1, 1, 1]}, "--split asks for 3"),
        ({"threads": 0}, "--threads"),
        ({"rank_counts": [1, 2]}, "without mpiexec"),
    ],
)
def test_flags_that_do_not_suit_an_outside_launcher_are_refused(values, words):
    assert_one_error(probe(outside=2, **values), 2, words)


def test_an_outside_launchers_count_wins_over_the_flag():
    result = probe(outside=2, ranks=3)
    assert (result.returncode, result.stdout) == (0, probe(outside=2).stdout)
    assert result.stderr.count("--ranks is ignored") == 1


def test_a_launcher_that_cannot_start_is_quoted():
    assert_one_error(probe(ranks=2, env={"HYDRA_LAUNCHER": "none"}), 1, "could not start: ")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank_is_named(job_processes, rank):
    job, pids = start_stalled(3)
    os.kill(pids[rank], signal.SIGKILL)
    assert_one_error(finish(job), 1, f"rank {rank} (process {pids[rank]}) was killed")
    assert not job_processes()


def test_a_frozen_rank_is_named_after_the_timeout():
    job, pids = start_stalled(2, rank_timeout=2)
    os.kill(pids[0], signal.SIGSTOP)
    assert_one_error(finish(job), 1, "no answer from rank 0 in 2 s")


def test_a_rank_reports_its_own_error_if_an_outside_launchers_rank_0_is_frozen():
    arguments = flags(do="stall", rank_timeout=2, host_timeout=1000)
    job = start(MPIEXEC, "-n", 2, TOOL, "probe", *arguments)
    pids = [int(job.stdout.readline().split()[0]) for _ in range(2)]
    os.kill(pids[0], signal.SIGSTOP)
    result = finish(job)
    assert result.returncode != 0
    assert result.stderr.count("shardlm: rank 1: no answer from rank 0 in 2 s") == 1


def test_a_frozen_rank_is_named_though_no_other_waits_for_it():
    job, pids = start_stalled(2, host_timeout=3)
    os.kill(pids[1], signal.SIGSTOP)
    assert_one_error(finish(job), 1, "no sign of life from rank 1 in 3 s")


def test_an_outside_launchers_ranks_must_have_the_same_arguments():
    def run_pair(*second):
        first = ["-n", 1, TOOL, "probe", "--text=secret"]
        return run(*first, ":", "-n", 1, TOOL, "probe", *second, program=MPIEXEC)

    assert run_pair("--threads", 1, "--text", "secret").returncode == 0
    result = run_pair("--text", "other")
    assert_one_error(result, 2, "differ in --text")
    assert "secret" not in result.stderr


def test_an_outside_launchers_ranks_must_have_one_version():
    result = run(
        "-n", 1, TOOL, "probe", ":", "-n", 1, TOOL, "--as-version", "99.0", program=MPIEXEC
    )
    assert_one_error(result, 2, "rank 1 on elsewhere is shardlm 99.0, but rank 0")


def test_a_task_that_never_joins_ends_an_outside_start():
    first = ["-n", 1, TOOL, "probe", "--start-timeout", 1]
    result = run(*first, ":", "-n", 1, "sleep", 100, program=MPIEXEC)
    assert result.returncode != 0
    assert "did not start in 1 s (--start-timeout). This is task 0 of 2" in result.stderr


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"hosts": "localhost,-oProxyCommand"}, "is not a host"),
        ({"hosts": "localhost,a;b"}, "is not a host"),
        ({"hosts": "localhost,"}, "is not a host"),
        ({"hosts": "localhost:0"}, "--hosts"),
        ({"hosts": "localhost,localhost"}, "write localhost:2"),
        ({"hosts": "localhost:2", "ranks": 3}, "--hosts needs 2 ranks"),
        ({"hosts": "localhost", "ranks": "auto"}, "--ranks auto is for one host"),
        ({"hosts": "localhost:2", "rank_counts": 3}, "room for 2 ranks"),
        ({"ranks": 2, "interface": "absent0"}, "which has lo (127.0.0.1)"),
        ({"ranks": 2, "interface": "10.0.0/8"}, "is not a subnet"),
    ],
)
def test_bad_hosts_are_refused(values, words):
    assert_one_error(probe(ssh="false", **values), 2, words)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_rank(job_processes, ranks, number):
    job, _ = start_stalled(ranks)
    os.killpg(job.pid, number)
    result = finish(job)
    assert (result.returncode, result.stdout, result.stderr) == (128 + number, "", "")
    assert not job_processes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("delay_s", [0.01, 0.04, 0.08, 0.15, 0.5])
def test_no_rank_outlives_the_program_whenever_it_is_ended(number, delay_s):
    job = start(TOOL, "probe", *flags(ranks=3, do="stall"))
    time.sleep(delay_s)
    job.send_signal(number)
    # Its streams close only when the last rank has gone.
    assert finish(job).returncode in (-number, 128 + number)


def test_ctrl_z_suspends_the_ranks_too_and_they_still_end_with_the_program():
    job, pids = start_stalled(2)
    for number, stopped in [
        (signal.SIGTSTP, True),
        (signal.SIGCONT, False),
        (signal.SIGTSTP, True),
    ]:
        job.send_signal(number)
        wait_until(lambda: all(is_stopped(pid) == stopped for pid in [job.pid, *pids]))  # noqa: B023
    job.kill()
    assert finish(job).returncode == -signal.SIGKILL
