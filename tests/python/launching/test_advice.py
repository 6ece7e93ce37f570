"""An error names only flags that its subcommand has."""

import json
import re

import pytest

from program import run, write_json_lines

FLAG = re.compile(r"--[a-z][a-z0-9-]*")
CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 2, "vocab_size": 16}
ONE_TOKEN = "--model tiny --from-scratch --data one.jsonl --output out"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plan --model tiny --stages 2", "--ranks"),
        (f"scaling {ONE_TOKEN} --rank-counts 1 --strategies ddp", "a token to predict"),
        (f"train {ONE_TOKEN}", "--dry-run"),
        ("doctor --hosts localhost:2 --ranks 3", "--hosts needs 2 ranks"),
        ("download --model tiny.gguf", "tiny.gguf"),
        ("train --model awq --data one.jsonl --output out", "AWQ"),
        ("generate --model awq --prompt a", "--weights q4"),
    ],
)
def test_an_error_names_only_flags_that_work_there(tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    for name, more in [("tiny", {}), ("awq", {"quantization_config": {"quant_method": "awq"}})]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIG | more))
    write_json_lines(tmp_path / "one.jsonl", [{"input_ids": [1]}])
    command, *arguments = line.split()
    result = run(command, *arguments)
    assert result.returncode == 2
    assert words in result.stderr
    assert set(FLAG.findall(result.stderr)) <= set(FLAG.findall(run(command, "--help").stdout))
