"""A proxy in front of a Server, which keeps each request and its response."""

import contextlib
import json
import socket
import subprocess
import sys
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from mock_hub import LoopbackServer

LOOPBACK_ONLY = Path(__file__).with_name("loopback_only.py")
# These describe one connection, and are not passed on.
HOP_HEADERS = {"connection", "host", "keep-alive", "transfer-encoding"}


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    body: bytes
    status: int | None = None
    response: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    def repeat(self, server):
        return server.request(self.method, self.path, self.body, self.headers)


def passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_HEADERS}


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        exchange = Exchange(self.command, self.path, passed_on(self.headers), body)
        recorder = self.server.recorder
        recorder.exchanges.append(exchange)
        # An agent may hang up on a request that it no longer needs.
        with (
            contextlib.closing(recorder.target.connect()) as connection,
            contextlib.suppress(ConnectionError),
        ):
            connection.request(self.command, self.path, body, exchange.headers)
            response = connection.getresponse()
            exchange.status = response.status
            self.send_response_only(response.status)
            for name, value in passed_on(response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            while piece := response.read1():
                exchange.response += piece
                self.wfile.write(piece)

    do_DELETE = do_GET = do_HEAD = do_POST = forward


class Recorder(LoopbackServer):
    def __init__(self, target):
        super().__init__(Forwarder)
        self.recorder = self
        self.target = target
        # In the order of their arrival.
        self.exchanges = []

    @contextlib.contextmanager
    def start_client(self, command, **options):
        """Yields a Popen that can reach this proxy's `url`, and if possible nothing else."""
        ours, theirs = socket.socketpair()
        with ours, contextlib.ExitStack() as stack:
            with theirs:
                launcher = [sys.executable, "-I", LOOPBACK_ONLY, theirs.fileno(), self.server_port]
                arguments = [str(part) for part in (*launcher, *command)]
                process = subprocess.Popen(arguments, pass_fds=[theirs.fileno()], **options)
            stack.enter_context(process)
            for descriptor in socket.recv_fds(ours, 1, 1)[1]:
                inner = LoopbackServer(Forwarder)
                inner.socket.close()
                inner.socket, inner.recorder = socket.socket(fileno=descriptor), self
                stack.enter_context(inner)
            yield process
