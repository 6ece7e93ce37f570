"""Every way into training refuses the layers without gradients by name, given only the config."""

import json

import pytest

from program import flags, run, write_json_lines
from tiny_models import qwen3_5, qwen3_5_moe, qwen3_moe


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        (qwen3_moe(), "has experts,"),
        (qwen3_5(layer_types=["full_attention"] * 3), "has gated attention,"),
        (qwen3_5(), "has gated attention and recurrent layers,"),
        (qwen3_5_moe(), "has experts, gated attention and recurrent layers,"),
    ],
)
def test_no_command_starts_on_a_model_that_cannot_be_trained(tmp_path, config, parts):
    (tmp_path / "config.json").write_text(json.dumps(config))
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
