"""Starts a server of OpenAI's API, and times streamed completions from it."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

HOST = "127.0.0.1"
PATIENCE_S = 600
# More than a reply's events take, or near enough.
UNREAD_BYTES = 2**16


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    reply_length: int
    # An adapter's name.
    model: str | None = None


def is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, PATIENCE_S)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


@contextlib.contextmanager
def running(*command: object) -> Iterator[int]:
    """Yields the port, once the server is ready."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in (*command, "--host", HOST, "--port", port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            server = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise SystemExit(f"cannot run {words[0]}: {error.strerror}") from error
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{log.read()[-2000:]}\n{' '.join(words)} did not start")
                time.sleep(0.05)
            yield port
        finally:
            server.terminate()
            server.wait()


def send(connection: http.client.HTTPConnection, ask: Ask) -> None:
    body = {
        "prompt": ask.prompt,
        "max_tokens": ask.reply_length,
        "ignore_eos": True,
        "temperature": 0,
        "top_k": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({"model": ask.model} if ask.model else {})
    headers = {"Content-Type": "application/json", "Connection": "close"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)


def token_times(port: int, ask: Ask) -> Generator[float]:
    """When each piece of the reply's text comes. Closing this hangs up."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, PATIENCE_S)) as connection:
        send(connection, ask)
        with connection.getresponse() as response:
            yield from (time.perf_counter() for line in response if b'"text"' in line)


def time_first_token(port: int, ask: Ask) -> float:
    """Waits for the whole reply, and ends the benchmark unless it has the length asked for."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, PATIENCE_S)) as connection:
        start = time.perf_counter()
        send(connection, ask)
        line = connection.sock.dup()
        with line, connection.getresponse() as response:
            if response.status != 200:
                raise SystemExit(f"the server answered {response.status}: {response.read()!r}")
            events = (each[len(b"data: ") :] for each in response if each.startswith(b"data: {"))
            first = next(events, b"{}")
            seconds = time.perf_counter() - start
            # The clients share the server's cores, so they sleep through the rest of a reply.
            line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, UNREAD_BYTES)
            last = json.loads([first, *events][-1])
    if (last.get("usage") or {}).get("completion_tokens") != ask.reply_length:
        raise SystemExit(f"a reply of {ask.reply_length} tokens ended with {last}")
    return seconds


def time_clients(port: int, asks: list[Ask], clients: int) -> tuple[float, list[float]]:
    """Each client sends the next request once it has its reply. Returns the seconds for them all,
    and each one's to its first token."""
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        first_tokens_s = list(pool.map(lambda ask: time_first_token(port, ask), asks))
        return time.perf_counter() - start, first_tokens_s
