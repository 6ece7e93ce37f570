"""Several hosts on one machine: namespaces, joined by a bridge in a namespace of its own.

A host has its own network, name, boot id and /dev/shm, so MPI finds no way to another but TCP. The
namespaces have no names: each lives as long as a process is in it, so none outlasts its maker.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

# In each host's namespace, and in the switch's.
INTERFACE = "eth0"
BRIDGE = "bridge"
SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
RANK = re.compile(rb"(?:^|\0)PMI_RANK=(\d+)")

# If its maker is killed its input ends, and it takes along what runs in its own namespace.
HOLDER = """echo; read -r _
for process in /proc/[0-9]*; do
  pid=${process#/proc/}
  if [ "$pid" != $$ ] && [ "$process/ns/net" -ef /proc/$$/ns/net ]; then kill -9 "$pid"; fi
done"""

# Like ssh, it leaves a command running when it is killed, and passes on no environment.
SSH = """#!/bin/sh
while :; do
  case $1 in
    -[oplFi]) shift 2 ;;
    -*) shift ;;
    *) break ;;
  esac
done
host=${{1#*@}}
shift
case $host in
{cases}
  *) echo "ssh: Could not resolve hostname $host: Name or service not known" >&2; exit 255 ;;
esac
if [ -e {folder}/"$name.cut" ] || [ -e {folder}/"$(uname -n).cut" ]; then
  echo "ssh: connect to host $host port 22: No route to host" >&2
  exit 255
fi
exec setsid --fork --wait $enter env -i -C "$HOME" HOME="$HOME" PATH={path} sh -c "$*"
"""


def why_unavailable() -> str | None:
    """The reason that no hosts can be made here, if there is one."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if not shutil.which("ip", path=SEARCH_PATH):
        return "network namespaces need iproute2"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    return f"namespaces are not permitted: {trial.stderr.strip()}" if trial.returncode else None


@dataclass(frozen=True)
class Namespace:
    # The process that holds it open. `ip link set DEVICE netns PID` moves a device in.
    pid: int

    def enter(self) -> list[str]:
        """Put before a command, runs it inside, in the root folder."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount"]

    def shell(self, script: str) -> str:
        """Runs a script inside, and returns its output. It must succeed."""
        command = [*self.enter(), "sh", "-ec", script]
        return subprocess.check_output(command, env={"PATH": SEARCH_PATH}, text=True)

    @contextlib.contextmanager
    def network(self) -> Iterator[None]:
        """Meanwhile, the sockets that this thread opens are inside."""
        with (
            Path("/proc/thread-self/ns/net").open() as before,
            Path(f"/proc/{self.pid}/ns/net").open() as inside,
        ):
            os.setns(inside, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(before, os.CLONE_NEWNET)

    def processes(self) -> list[int]:
        """The live processes inside, but for the holder and the caller."""
        own = Path(f"/proc/{self.pid}/ns/net").readlink()
        found = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (link / "ns/net").readlink() == own and int(link.name) not in (
                    self.pid,
                    os.getpid(),
                ):
                    found.append(int(link.name))
        return found


@dataclass(frozen=True)
class Host(Namespace):
    name: str
    address: str
    # The other end of its INTERFACE, in the switch's namespace.
    port: str
    cores: Sequence[int] | None

    def enter(self) -> list[str]:
        binding = ["taskset", "-c", ",".join(map(str, self.cores))] if self.cores else []
        return [*super().enter(), *binding]

    def command(self, *arguments: object, folder: Path | None = None) -> list[str]:
        """A command line that runs `arguments` on this host, in `folder` or the present one."""
        return [*self.enter(), "env", "-C", str(folder or Path.cwd()), *map(str, arguments)]

    def path(self, path: Path | str) -> Path:
        """Where the machine finds a file as this host sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def ranks(self) -> list[int]:
        """The processes on it that are ranks of a job, in the order of their ranks."""
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                environment = Path(f"/proc/{pid}/environ").read_bytes()
                words = Path(f"/proc/{pid}/cmdline").read_bytes().count(0)
                if rank := RANK.search(environment):
                    found.append((int(rank[1]), pid))
                elif b"SHARDLM_SUPERVISOR=" in environment and words == 2:
                    # A job's only rank is started without MPI, as the program and a subcommand.
                    found.append((0, pid))
        return [pid for _, pid in sorted(found)]

    def traffic(self) -> tuple[int, int]:
        """The bytes that its link has received and sent."""
        counters = self.path(f"/sys/class/net/{INTERFACE}/statistics")
        return int((counters / "rx_bytes").read_text()), int((counters / "tx_bytes").read_text())


@dataclass(frozen=True)
class Cluster:
    hosts: list[Host]
    switch: Namespace
    folder: Path

    @property
    def ssh(self) -> Path:
        """A program that stands in for ssh."""
        return self.folder / "ssh"

    @property
    def private(self) -> Path:
        """A folder that every host has, and none shares."""
        return self.folder / "private"

    def cut(self, host: Host) -> None:
        """Drops the host's packets in silence: its own link stays up."""
        self.switch.shell(f"ip link set {host.port} nomaster")
        (self.folder / f"{host.name}.cut").touch()

    def mend(self, host: Host) -> None:
        self.switch.shell(f"ip link set {host.port} master {BRIDGE}")
        (self.folder / f"{host.name}.cut").unlink(missing_ok=True)


@contextlib.contextmanager
def _held_namespace() -> Iterator[int]:
    command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", HOLDER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise OSError("unshare could not make a namespace")
        try:
            yield holder.pid
        finally:
            for pid in Namespace(holder.pid).processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            holder.kill()


def _set_up(cluster: Cluster, host: Host) -> None:
    cluster.switch.shell(f"""
        ip link add {host.port} type veth peer name {INTERFACE} netns {host.pid}
        ip link set {host.port} master {BRIDGE} up""")
    # A whole new /sys would hide the cgroup's limits, so only its network devices are replaced.
    host.shell(f"""
        cd {shlex.quote(str(cluster.folder))}
        hostname {host.name}
        ip address add {host.address}/24 dev {INTERFACE}
        ip link set {INTERFACE} up
        ip link set lo up
        mount -t sysfs sysfs sys
        mount --bind sys/class/net /sys/class/net
        mount --bind sys/devices/virtual/net /sys/devices/virtual/net
        mount -t tmpfs tmpfs /dev/shm
        mount -t tmpfs tmpfs private
        mount --bind hosts /etc/hosts
        echo {uuid.uuid4()} > {host.name}.boot_id
        mount --bind {host.name}.boot_id /proc/sys/kernel/random/boot_id""")


def _write_files(cluster: Cluster) -> None:
    for name in ("sys", "private"):
        (cluster.folder / name).mkdir()
    names = "".join(f"{host.address} {host.name}\n" for host in cluster.hosts)
    (cluster.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
    cases = "\n".join(
        f"  {host.name} | {host.address}) name={host.name} enter='{' '.join(host.enter())}' ;;"
        for host in cluster.hosts
    )
    folder = shlex.quote(str(cluster.folder))
    cluster.ssh.write_text(SSH.format(cases=cases, folder=folder, path=SEARCH_PATH))
    cluster.ssh.chmod(0o755)


@contextlib.contextmanager
def make_cluster(count: int, cores: Sequence[Sequence[int]] | None = None) -> Iterator[Cluster]:
    """Hosts named host0, host1 and so on, each on its own `cores` if those are given.

    At the end, whatever still runs on them is killed.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardlm-hosts-")))
        switch = Namespace(stack.enter_context(_held_namespace()))
        hosts = [
            Host(
                pid=stack.enter_context(_held_namespace()),
                name=f"host{index}",
                address=f"10.77.0.{index + 1}",
                port=f"port{index}",
                cores=cores[index] if cores else None,
            )
            for index in range(count)
        ]
        cluster = Cluster(hosts, switch, folder)
        _write_files(cluster)
        switch.shell(f"ip link add {BRIDGE} up type bridge")
        for host in hosts:
            _set_up(cluster, host)
        yield cluster
