"""The manual's way from a data set to a served model, as a user would type it."""

import json
import os
import socket

from manual import code_blocks
from program import BIN, ROOT, run
from references import import_pyarrow


def write_data(folder):
    pyarrow = import_pyarrow()
    lines = (ROOT / "examples/chats.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"][-2:] for line in lines]
    answers = [
        {"question": ask["content"], "answer": reply["content"]} for ask, reply in chats[:20]
    ]
    pairs = [
        {"prompt": [ask], "chosen": [reply], "rejected": [reply | {"content": "Ahoy! No. Arr!"}]}
        for ask, reply in chats[20:32]
    ]
    for name, rows in {"answers": answers, "pairs": pairs}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")


def test_the_walk_runs_as_written(smollm2, tmp_path):
    """But for its port, which may be taken."""
    write_data(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    steps = "printf '\\f'\n".join(code_blocks("walkthrough.md", "sh")).replace("8000", str(port))
    script = f"trap 'jobs -p | xargs -r kill' EXIT\ncd '{tmp_path}'\n{steps}wait\n"
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    result = run("-ec", script, program="bash", env=path, timeout_s=600)
    assert result.returncode == 0, result.stderr

    shown, tuned, _, served, exported = result.stdout.split("\f")
    assert "Captain Shard" in shown
    assert "Saved the adapter" in tuned
    metrics = {
        name: [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").open()]
        for name in ("tuned", "preferred")
    }
    held_out = [step["eval_loss"] for step in metrics["tuned"] if "eval_loss" in step]
    assert min(held_out) < held_out[0]
    assert metrics["preferred"][0]["rewards/margins"] == 0
    assert metrics["preferred"][-1]["rewards/margins"] > 0
    assert json.loads(served)["choices"][0]["message"]["content"].startswith("Ahoy")
    assert "Ahoy" in exported
