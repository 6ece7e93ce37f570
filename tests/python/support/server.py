"""Runs `shardlm serve` on a free port."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from program import SHARDLM, flags

ADDRESS = re.compile(r"http://[^\s/]+:(\d+)\D")


class Server:
    def __init__(self, process, log_file, api_key):
        self.process = process
        self._log_file = log_file
        self.api_key = api_key
        self.port = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def log(self):
        """All that it has printed so far."""
        return self._log_file.read_text(encoding="utf-8")

    def client(self, **options):
        import openai

        settings = {"api_key": self.api_key or "unused", "max_retries": 0, "timeout": 120}
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url + "/v1", http_client=direct, **settings | options)

    def anthropic_client(self, **options):
        import anthropic

        settings = {"api_key": self.api_key or "unused", "max_retries": 0, "timeout": 120}
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, http_client=direct, **settings | options)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, method, path, body=None, headers=None):
        """Returns the response, with its bytes as `.body`. A body other than bytes goes as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, key | (headers or {}))
            response = connection.getresponse()
            response.body = response.read()
        return response

    def json(self, path, body=None):
        """GETs, or POSTs the body, and expects success."""
        response = self.request("GET" if body is None else "POST", path, body)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def metrics(self):
        """Each sample's value, by its name with any labels."""
        lines = self.request("GET", "/metrics").body.decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_until(self, condition, timeout_s=120):
        """Returns the condition's first true value."""
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        return value

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(120)


@contextlib.contextmanager
def serve(model, *arguments, env=None, prefix=(), **values):
    """Yields a Server that is ready. `values` become flags, `env` adds to the environment, and
    `prefix` goes before the command."""
    command = [*prefix, SHARDLM, "serve", *flags(model=model, **{"port": 0} | values), *arguments]
    inherited = {name: text for name, text in os.environ.items() if name != "SHARDLM_API_KEY"}
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder) / "log"
        with log_file.open("w") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | (env or {}),
                start_new_session=True,
            )
        try:
            server = Server(process, log_file, values.get("api_key"))
            server.port = int(server.wait_until(lambda: ADDRESS.search(server.log()))[1])
            server.wait_until(lambda: server.request("GET", "/health").status == 200)
            yield server
            # No request may have ended it.
            assert process.returncode is not None or server.stop() == 0, server.log()
        finally:
            if process.poll() is None:
                # The whole group, so that the launcher goes too and takes its ranks along.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
