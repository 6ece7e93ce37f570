"""Every way into training refuses experts and recurrent layers by name, given only the config."""

import json

import pytest

from program import flags, run, write_json_lines
from tiny_models import VARIANTS


@pytest.mark.parametrize(
    ("variant", "parts"),
    [
        ("qwen3_moe", "has experts,"),
        ("qwen3_5", "has recurrent layers,"),
        ("qwen3_5_moe", "has experts and recurrent layers,"),
    ],
)
def test_no_command_starts_on_a_model_that_cannot_be_trained(tmp_path, variant, parts):
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS[variant].config))
    data = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    output = tmp_path / "out"
    for command, values in [
        ("train", {"data": data, "output": output, "ranks": 2}),
        ("train", {"data": data, "output": output, "lora_rank": 2}),
        ("train", {"data": data, "dry_run": True}),
        ("scaling", {"from_scratch": True, "output": output}),
        ("plan", {"strategy": "fsdp"}),
    ]:
        result = run(command, *flags(model=tmp_path, **values))
        assert (result.returncode, result.stdout) == (2, ""), command
        [message] = result.stderr.splitlines()
        assert parts in message
        assert "generate, chat, bench and serve run it" in message
    assert not output.exists()
