"""Starts jobs, on one host or on a cluster of namespaces, and looks at how they end."""

import shutil
import subprocess
import time
from pathlib import Path

from program import BIN, flags

TOOL = BIN / "cli_tool"
MPIEXEC = shutil.which("mpiexec")
PATIENCE_S = 30
ALL_HOSTS = "host0,host1,host2"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def start(*command, **options):
    defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([str(part) for part in command], text=True, **defaults | options)


def finish(job):
    stdout, stderr = job.communicate(timeout=PATIENCE_S)
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def assert_one_error(result, exit_code, words):
    assert result.returncode == exit_code, result.stderr
    assert not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("shardlm: ")
    assert words in line


def own_launch(cluster, hosts=ALL_HOSTS):
    """What goes before and after a command line, to run it with --hosts."""
    return cluster.hosts[0].command(), flags(hosts=hosts, ssh=cluster.ssh)


def outside_launch(cluster, hosts=ALL_HOSTS, *options):
    """The same for plain mpiexec."""
    login = ["-launcher", "ssh", "-launcher-exec", cluster.ssh]
    return cluster.hosts[0].command(MPIEXEC, *options, *login, "-hosts", hosts), []


def sparing_launch(cluster, hosts=ALL_HOSTS):
    """An mpiexec that leaves the other ranks alive when one is killed."""
    return outside_launch(cluster, hosts, "-disable-auto-cleanup")


def start_on(cluster, *command, hosts=ALL_HOSTS, launch=own_launch, **options):
    before, after = launch(cluster, hosts)
    return start(*before, *command, *after, **options)


def run_on(cluster, *command, **options):
    return finish(start_on(cluster, *command, **options))


def assert_nothing_is_left(cluster):
    wait_until(lambda: not any(host.processes() for host in cluster.hosts))
    assert not [file for host in cluster.hosts for file in host.path("/dev/shm").iterdir()]
