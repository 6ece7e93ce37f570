"""Runs the program on a pseudo-terminal, and types and reads as a person would."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

from jobs import PATIENCE_S

ESCAPE_SEQUENCE = r"\x1b\[[0-9;?]*[A-Za-z]"
CTRL_C, CTRL_D, CTRL_Y, CTRL_Z, UP, ALT_ENTER = "\x03", "\x04", "\x19", "\x1a", "\x1b[A", "\x1b\r"
PASTES_ON, PASTES_OFF = "\x1b[?2004h", "\x1b[?2004l"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def visible_lines(output):
    """What is left on a wide screen. It knows CR, LF and erasing, and skips other sequences."""
    lines, column = [""], 0
    for part in re.findall(f"{ESCAPE_SEQUENCE}|\r|\n|[^\x1b\r\n]+", output):
        if part == "\r":
            column = 0
        elif part == "\n":
            lines.append("")
        elif part == "\x1b[K":
            lines[-1] = lines[-1][:column]
        elif not part.startswith("\x1b"):
            lines[-1] = lines[-1][:column] + part + lines[-1][column + len(part) :]
            column += len(part)
    return lines


class Terminal:
    def __init__(self, process, screen, device, first_modes):
        self.process, self.screen, self.device = process, screen, device
        self.first_modes = first_modes
        self.received, self.seen_bytes, self.unsent = b"", 0, b""

    @property
    def output(self):
        return self.received.decode(errors="replace")

    def wait_until(self, condition):
        """Meanwhile it types and reads, since either may hold the other up."""
        deadline = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            assert time.monotonic() < deadline, self.output[-2000:]
            self.exchange(0.02)
        return result

    def exchange(self, patience_s):
        writing = [self.screen] if self.unsent else []
        readable, writable, _ = select.select([self.screen], writing, [], patience_s)
        if readable:
            self.received += os.read(self.screen, 65536)
        if writable:
            with contextlib.suppress(BlockingIOError):
                self.unsent = self.unsent[os.write(self.screen, self.unsent[:65536]) :]
        return readable

    def type(self, keys):
        self.unsent += keys.encode()
        self.wait_until(lambda: not self.unsent)

    def expect(self, text):
        """Returns what came since the last call, through that text, with LF for CRLF."""
        wanted = text.replace("\n", "\r\n").encode()
        start = self.seen_bytes
        self.wait_until(lambda: self.received.find(wanted, start) >= 0)
        self.seen_bytes = self.received.find(wanted, start) + len(wanted)
        return self.received[start : self.seen_bytes].decode().replace("\r\n", "\n")

    def has_first_modes(self):
        modes_on = self.output.rfind(PASTES_ON) > self.output.rfind(PASTES_OFF)
        return termios.tcgetattr(self.device) == self.first_modes and not modes_on

    def finish(self):
        """Returns the exit code. However it ends, the terminal must be as it was."""
        self.wait_until(lambda: self.process.poll() is not None)
        while self.exchange(0):
            pass
        assert self.has_first_modes()
        return self.process.returncode


@contextlib.contextmanager
def on_terminal(*command, env=None, **options):
    """`env` adds to the environment, and `options` are Popen's."""
    screen, device = pty.openpty()
    os.set_blocking(screen, False)
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    first_modes = termios.tcgetattr(device)
    with subprocess.Popen(
        ["setsid", "--ctty", *map(str, command)],
        env=os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {}),
        **dict.fromkeys(["stdin", "stdout", "stderr"], device) | options,
    ) as process:
        try:
            yield Terminal(process, screen, device, first_modes)
        finally:
            process.kill()
            os.close(screen)
            os.close(device)
