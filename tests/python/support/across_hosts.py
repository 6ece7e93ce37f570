"""Runs shardlm with a plain mpiexec on the hosts of the `cluster` fixture."""

import shutil

from program import SHARDLM, run


def run_on(cluster, ranks, *arguments, scripts=None):
    """Deals the ranks to the hosts in turns. `scripts` has a shell command for some ranks."""
    first = cluster.hosts[0]
    command = [shutil.which("mpiexec"), "-launcher", "ssh", "-launcher-exec", cluster.ssh]
    command += ["-localhost", first.address]
    command += ["-hosts", ",".join(host.name for host in cluster.hosts)]
    for rank in range(ranks):
        script = (scripts or {}).get(rank, "true") + ' && exec "$@"'
        command += [":"] * (rank > 0) + ["-n", 1, "sh", "-c", script, "sh", SHARDLM, *arguments]
    program, *rest = first.command(*command)
    return run(*rest, program=program)
