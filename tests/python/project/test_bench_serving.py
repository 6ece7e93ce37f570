"""bench/serving.py, with our own server standing in for llama-server."""

import json

import clients
import pytest
import serving

import served_models
from program import SHARDLM

# It keeps the address, which is in its last four arguments.
PEER = """#!/bin/sh
shift $(($# - 4))
exec '{program}' serve --model '{model}' "$@"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("model"))


def test_every_row_has_a_timing_from_each_side(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    monkeypatch.setattr(serving, "physical_cores", lambda: [0])
    monkeypatch.setattr(serving, "TOKEN_IDS", range(256))
    monkeypatch.setattr(serving, "PROMPT_LENGTHS", range(1, 17))
    monkeypatch.setattr(serving, "PREFIX_LENGTH", 200)
    peer = tmp_path / "llama-server"
    peer.write_text(PEER.format(program=SHARDLM, model=folder))
    peer.chmod(0o755)
    arguments = [
        *("--program", SHARDLM, "--model", folder, "--llama-server", peer, "--gguf", "unused"),
        *("--settings=-fa on", "--batches", 2, "--rounds", 1, "--json", tmp_path / "timings.json"),
    ]
    monkeypatch.setattr("sys.argv", ["serving.py", *map(str, arguments)])
    serving.main()

    rows = json.loads((tmp_path / "timings.json").read_text())["rows"]
    peers = [name for row in rows for name in row["by_engine"] if name != "shardlm"]
    assert peers == ["llama-server -fa on"] * 2 + ["shardlm generate", "its first use"]
    [ours], [theirs] = rows[0]["by_engine"].values()
    assert f"| llama-server -fa on | {ours / theirs:.2f} (" in capsys.readouterr().out


def test_a_reply_that_is_cut_short_ends_the_benchmark(folder):
    with (
        clients.running(SHARDLM, "serve", "--model", folder, "--max-context", 10) as port,
        pytest.raises(SystemExit, match="a reply of 20 tokens ended with"),
    ):
        clients.time_first_token(port, clients.Ask([1], 20))
