"""Small Qwen3.5 models have no generation_config.json, and only their tokenizer names the token
that ends a turn."""

import shutil

import pytest

from program import flags, generate, run
from served_models import OTHER_EOS, save_scripted
from server import serve
from tiny_models import edit_json

ANSWER = '{"answer":42}'
LIMIT = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_scripted(tmp_path_factory.mktemp("model"), {"cue": [ANSWER]})
    (folder / "generation_config.json").unlink()
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<cue>")
    edit_json(folder / "tokenizer_config.json", eos_token=OTHER_EOS)
    return folder


def reply(model, **values):
    return generate(model, chat=True, prompt="So?", **LIMIT, **values)[0]


def test_generate_and_chat_stop_at_the_tokenizers_eos(model):
    stopped = reply(model)
    assert (stopped["text"], stopped["finish_reason"]) == (ANSWER, "stop")
    assert reply(model, ignore_eos=True)["finish_reason"] == "length"
    assert run("chat", *flags(model=model, **LIMIT), stdin="So?\n").stdout == ANSWER + "\n"


def test_serve_stops_there_with_or_without_a_grammar(model):
    asked = {"messages": [{"role": "user", "content": "So?"}]} | LIMIT
    with serve(model) as server:
        for kind in ("text", "json_object"):
            body = asked | {"response_format": {"type": kind}}
            [choice] = server.json("/v1/chat/completions", body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")


def test_the_configs_eos_counts_too_and_a_generation_config_counts_alone(model, tmp_path):
    tokens = reply(model)["token_ids"]
    edited = shutil.copytree(model, tmp_path / "model")
    for eos, expected in [(0, tokens), (tokens[1], tokens[:2])]:
        edit_json(edited / "config.json", eos_token_id=eos)
        assert reply(edited)["token_ids"] == expected
    (edited / "generation_config.json").write_text("{}")
    assert reply(edited)["finish_reason"] == "length"
