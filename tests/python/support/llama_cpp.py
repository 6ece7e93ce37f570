"""Runs llama.cpp's own programs, as the reference for GGUF files."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from program import ROOT, run

PROGRAMS = Path(os.environ.get("SHARDLM_LLAMA", ROOT / ".env/llama/bin"))


def call(name, *arguments):
    result = run(*arguments, program=PROGRAMS / name)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def quantize(source, target, kind, *options):
    call("llama-quantize", *options, source, target, kind, 1)
    return target


class Server:
    def __init__(self, client):
        self.client = client

    def post(self, route, **body):
        response = self.client.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def ids_of(self, text):
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def likeliest_after(self, ids, count):
        """Their log-probabilities, by id."""
        # It reports them only beside a whole character. The bias comes after them.
        bias = [[self.ids_of("a")[-1], 1000]]
        reply = self.post("/completion", prompt=ids, n_predict=1, n_probs=count, logit_bias=bias)
        [choice] = reply["completion_probabilities"]
        return {each["id"]: each["logprob"] for each in choice["top_logprobs"]}


@contextlib.contextmanager
def serving(file):
    """With no rounding of its own beside the file's."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        socket = f"{folder}/llama.sock"
        command = [PROGRAMS / "llama-server", "-m", file, "--host", socket, "-c", "512", "-t", "1"]
        command += ["-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
        transport = httpx.HTTPTransport(uds=socket)
        with (
            subprocess.Popen(command, stdout=log, stderr=log) as process,
            httpx.Client(transport=transport, base_url="http://llama", timeout=300) as client,
        ):
            try:
                while process.poll() is None:
                    with contextlib.suppress(httpx.TransportError):
                        if client.get("/health").is_success:
                            break
                    time.sleep(0.02)
                assert process.poll() is None, (log.seek(0), log.read()[-3000:])
                yield Server(client)
            finally:
                process.kill()
