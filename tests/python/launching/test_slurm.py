"""Which processes that have Slurm's variables are ranks, and which are a shell's commands."""

import os
import pty

import pytest

from jobs import MPIEXEC, TOOL, assert_one_error, finish, start
from program import ROOT, SHARDLM, run

FIRST_OF_4 = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
SHELL = FIRST_OF_4 | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
PMI2 = {"PMI_RANK": "0", "PMI_SIZE": "4", "PMI_FD": "99"}
PMIX = {"PMIX_RANK": "0", "PMIX_VERSION": "4.2.9"}
DESCRIBE = [TOOL, "probe", "--do", "describe"]


def count_ranks(result):
    assert (result.returncode, result.stderr) == (0, "")
    return len(result.stdout.splitlines())


def run_as_task(*command, env):
    """As srun starts it, with no shell left around it."""
    return run("-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh", *command, program="sh", env=env)


def run_at_terminal(*command, env):
    keyboard, terminal = pty.openpty()
    try:
        return finish(start("setsid", "--ctty", *command, stdin=terminal, env=os.environ | env))
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["train", "--help"]])
def test_help_needs_no_mpi(arguments):
    expected = run(*arguments).stdout
    for result in (
        run(*arguments, env=FIRST_OF_4),
        run_as_task(SHARDLM, *arguments, env=FIRST_OF_4 | PMI2),
        run("-n", 2, SHARDLM, *arguments, program=MPIEXEC),
    ):
        assert (result.returncode, result.stdout, result.stderr) == (0, expected, "")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("env", [FIRST_OF_4, SHELL | PMI2, SHELL | PMIX])
def test_a_command_in_a_steps_shell_starts_its_own_ranks(env, ranks):
    assert count_ranks(run_at_terminal(*DESCRIBE, "--ranks", ranks, env=env)) == ranks


def test_mpiexec_in_a_steps_shell_starts_ranks():
    launcher = [MPIEXEC, "-rmk", "user", "-launcher", "fork", "-n", 2]
    assert count_ranks(run_at_terminal(*launcher, *DESCRIBE, env=SHELL | PMI2)) == 2


def test_a_step_that_is_started_from_that_shell_has_ranks():
    # mpiexec stands in for srun's pmi2, and the program is inside a script.
    script = ["env", "-u", "MPI_LOCALNRANKS", *DESCRIBE]
    launcher = ["-rmk", "user", "-launcher", "fork", "-n", 2]
    assert count_ranks(run(*launcher, *script, program=MPIEXEC, env=SHELL)) == 2


def test_tasks_that_mpi_cannot_join_are_refused_by_one_of_them():
    second = FIRST_OF_4 | {"SLURM_PROCID": "1"}
    assert_one_error(run_as_task(*DESCRIBE, env=FIRST_OF_4), 2, "started 4 tasks")
    result = run_as_task(*DESCRIBE, env=second)
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "")
    in_script = run(*DESCRIBE[1:], program=TOOL, env=second | {"SLURM_TASK_PID": "1"})
    assert_one_error(in_script, 2, "started 4 tasks")


@pytest.mark.parametrize(
    ("status", "restarts", "is_requeued"),
    [(0, 0, False), (2, 0, False), (143, 0, False), (1, 0, True), (137, 4, True), (1, 5, False)],
)
def test_the_example_script_requeues_a_few_times_after_a_fault(
    tmp_path, status, restarts, is_requeued
):
    for name, script in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
    result = run(ROOT / "examples" / "train.sbatch", program="bash", env=env)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * is_requeued)
