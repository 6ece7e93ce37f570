"""A reply ends at the tokenizer's EOS and at the template's end of turn, whatever the generation
config lists. Small Qwen3.5 models have none, and a tuned model often has that of its base."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from program import flags, generate, run
from served_models import EOS, OTHER_EOS, save_scripted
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


def test_the_configs_eos_counts_too_unless_there_is_a_generation_config(model, tmp_path):
    tokens = reply(model)["token_ids"]
    edited = shutil.copytree(model, tmp_path / "model")
    for eos, expected in [(0, tokens), (tokens[1], tokens[:2])]:
        edit_json(edited / "config.json", eos_token_id=eos)
        assert reply(edited)["token_ids"] == expected
    (edited / "generation_config.json").write_text("{}")
    assert reply(edited)["token_ids"] == tokens


def template_ending_with(end):
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}" + end + "\n"
    return "{% for m in messages %}" + turn + "{% endfor %}{{ '<cue>' if add_generation_prompt }}"


def save_tuned(folder, written, end, eos_token):
    """It writes `written` after its answer, and then goes on."""
    markers = [each for each in (EOS, "<|im_start|>") if each == written]
    save_scripted(folder, {"cue": ["Done.", written, "And more."]}, markers=markers)
    end_of_text = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(OTHER_EOS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_of_text}))
    (folder / "chat_template.jinja").write_text(template_ending_with(end))
    edit_json(folder / "tokenizer_config.json", eos_token=eos_token)
    return folder


@pytest.mark.parametrize(
    ("written", "end", "eos_token"),
    [
        (EOS, EOS, EOS),
        (EOS, " " + EOS, OTHER_EOS),
        ("<|im_start|>", "", OTHER_EOS),
        ("[end of turn]", "[end of turn]", OTHER_EOS),
    ],
    ids=["eos", "other-token", "next-turn", "plain-text"],
)
def test_a_tuned_model_stops_at_its_templates_end_of_turn(tmp_path, written, end, eos_token):
    model = save_tuned(tmp_path, written, end, eos_token)
    stopped = reply(model, stop="never")
    assert (stopped["text"], stopped["finish_reason"]) == ("Done.", "stop")
    assert (
        "And more."
        in generate(model, chat=True, prompt="So?", max_tokens=14, ignore_eos=True)[0]["text"]
    )
    assert run("chat", *flags(model=model, **LIMIT), stdin="So?\n").stdout == "Done.\n"
    with serve(model) as server:
        body = {"messages": [{"role": "user", "content": "So?"}], "stop": "never"} | LIMIT
        [choice] = server.json("/v1/chat/completions", body)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Done.", "stop")


@pytest.mark.parametrize(
    "template",
    [template_ending_with("."), "{% for m in messages %}{{ m.content }}\n{% endfor %}" + EOS, "{%"],
    ids=["punctuation", "after-the-whole-chat", "broken"],
)
def test_what_ends_no_turn_ends_no_reply(tmp_path, template):
    model = save_tuned(tmp_path, EOS, EOS, OTHER_EOS)
    (model / "chat_template.jinja").write_text(template)
    assert generate(model, prompt="<cue>", **LIMIT)[0]["text"] == "Done.And more."
