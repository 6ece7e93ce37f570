"""Training runs that take a moment: a small model from scratch, on rows of random ids."""

import json
import os
import random
from pathlib import Path

from program import ROOT, flags, run, write_json_lines

# Where ./dev installs env/references.txt.
REFERENCES = Path(os.environ.get("SHARDLM_REFERENCES", ROOT / ".env" / "references"))
TRANSFORMERS = Path(os.environ.get("SHARDLM_TRANSFORMERS", ROOT / ".env" / "transformers"))

CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
ROWS = 24
ROW_LENGTH = 10


def write_model(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def read_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class SmallRun:
    def __init__(self, folder):
        generator = random.Random(1)
        rows = [{"input_ids": generator.choices(range(64), k=ROW_LENGTH)} for _ in range(ROWS)]
        self.model = write_model(folder / "model")
        self.data = write_json_lines(folder / "rows.jsonl", rows)
        self.output = folder / "out"

    def arguments(self, **values):
        usual = {"model": self.model, "data": self.data, "output": self.output}
        return ["train", *flags(**usual | {"from_scratch": True, "threads": 1} | values)]

    def train(self, stdin="", **values):
        result = run(*self.arguments(**values), stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result

    def refusal(self, **values):
        result = run(*self.arguments(**values))
        assert (result.returncode, result.stdout) == (2, ""), result.stderr
        return result.stderr.splitlines()[-1]

    def metric(self, name):
        steps = read_json_lines((self.output / "metrics.jsonl").read_text())
        return [step.get(name) for step in steps]
