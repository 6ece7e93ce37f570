"""python loopback_only.py CHANNEL PORT COMMAND... runs the command with no network but a loopback
of its own, if the system allows that.

A socket that listens there on PORT goes to the parent through CHANNEL, the descriptor of a Unix
socket. So the parent is all that the command can reach.
"""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def leave_the_network():
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        os.unshare(os.CLONE_NEWNET)
    else:
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def is_allowed():
    """A child tries it, as a step that fails cannot be taken back."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        leave_the_network()
    except OSError:
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    descriptor, port, *command = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as channel:
        if is_allowed():
            leave_the_network()
            with socket.create_server(("127.0.0.1", int(port))) as listener:
                socket.send_fds(channel, [b"L"], [listener.fileno()])
    os.execvp(command[0], command)
