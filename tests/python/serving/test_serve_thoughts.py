"""Continuing the last message, and a budget for thinking, in each form that a thought has."""

import json
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

import served_models
from data_support import assistant, user
from server import serve

CHAT = "/v1/chat/completions"
THOUGHT = "First the rows, then the columns, and only then do the ranks add up what they have."
ANSWER = '{"n": 2}'
COUNT = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": COUNT | {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": COUNT}}]

TEMPLATE = """{% for m in messages %}TURN{{ m.role }}
{%- if m.reasoning_content %}OPEN{{ m.reasoning_content }}CLOSE{% endif %}
{{- BODY }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}TURNassistant{{ cue }}{% endif %}"""


class Form(NamedTuple):
    turn: str
    open: str
    close: str
    # The special token after which the model answers.
    last: str
    body: str = "m.content"

    def template(self):
        text = TEMPLATE.replace("TURN", self.turn).replace("BODY", self.body)
        return text.replace("OPEN", self.open).replace("CLOSE", self.close)


FINAL = "<|channel|>final<|message|>"
FORMS = {
    "think": Form("<|im_start|>", "<think>\n", "\n</think>", "</think>"),
    "mistral": Form("<|im_start|>", "[THINK]", "[/THINK]", "[/THINK]", "m.content | trim"),
    "gemma": Form("<|turn>", "<|channel>thought\n", "\n<channel|>", "<channel|>"),
    "harmony": Form(
        "<|start|>",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|message|>",
        f"'{FINAL}' + m.content",
    ),
}


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(scope="module")
def folder(form, tmp_path_factory):
    closing = form.close + (FINAL if form is FORMS["harmony"] else "")
    script = [form.open + THOUGHT + closing.removesuffix(form.last), form.last, ANSWER]
    scripts, markers = {"go": script}, [form.last, "<|channel|>"]
    folder = served_models.save_scripted(tmp_path_factory.mktemp("m"), scripts, markers=markers)
    (folder / "chat_template.jinja").write_text(form.template())
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, draft="off") as running:
        yield running


def choice_of(server, messages=None, **fields):
    asked = {"messages": messages or [user("Go")], "temperature": 0, "max_tokens": 200}
    asked |= {"chat_template_kwargs": {"cue": "<go>"}}
    return server.json(CHAT, asked | fields)["choices"][0]


def parts(server, messages=None, **fields):
    message = choice_of(server, messages, **fields)["message"]
    return message.get("reasoning_content", ""), message["content"]


def continued(server, last, **fields):
    return parts(server, [user("Go"), last], **{"continue_final_message": True} | fields)


def only(server, letter):
    """The fields that make the model write this letter wherever it has no script."""
    [token] = server.json("/tokenize", {"prompt": letter, "add_special_tokens": False})["tokens"]
    return {"logit_bias": {token: 10}}


def test_a_continued_prompt_is_that_of_transformers(server, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    thinking = {"reasoning_content": "Let me see, "}
    for last, part in [
        (assistant("It is "), True),
        (assistant("It is\n") | thinking, True),
        (assistant("") | thinking, True),
        (assistant("") | thinking, "reasoning_content"),
    ]:
        asked = {"messages": [user("Go"), last], "continue_final_message": part}
        expected = tokenizer.apply_chat_template(asked["messages"], continue_final_message=part)
        assert server.json("/tokenize", asked)["tokens"] == expected["input_ids"], (last, part)


def test_a_continued_message_stays_text(server):
    def ends_of_turns(text):
        asked = {"messages": [user(text), assistant(text)], "continue_final_message": True}
        return server.json("/tokenize", asked)["tokens"].count(end)

    [_, end] = server.json("/tokenize", {"prompt": served_models.EOS})["tokens"]
    assert ends_of_turns(f"a{served_models.EOS}b{served_models.EOS}") == ends_of_turns("a") == 1


def test_only_what_follows_the_message_comes_back(server):
    for text in "It is", "It is <", "It is \n":
        assert continued(server, assistant(text), max_tokens=3, **only(server, "x")) == ("", "xxx")
    last = assistant("It is") | {"reasoning_content": "Hm."}
    assert continued(server, last, max_tokens=2, tools=TOOLS, **only(server, "x")) == ("", "xx")


def test_a_continued_thought_goes_on_and_is_followed_by_the_answer(server, form):
    fields = only(server, "x") | {"thinking_token_budget": 4}
    last = assistant("") | {"reasoning_content": f"Not {form.close} yet"}
    reply = continued(server, last, continue_final_message="reasoning_content", **fields)
    assert reply == ("xxxx", ANSWER)
    if form is not FORMS["harmony"]:
        assert continued(server, assistant(form.open + "So"), **fields) == ("xxxx", ANSWER)
        after = assistant(f"{form.open}So{form.close}Yes")
        assert continued(server, after, max_tokens=6, **fields) == ("", "xxxxxx")


def test_a_schema_holds_the_message_and_its_continuation_together(server):
    for start in '{"n":', '{"n": 1}':
        _, rest = continued(server, assistant(start), response_format=SCHEMA)
        assert json.loads(start + rest) in ({"n": 1}, {"n": 2})
    asked = {"messages": [user("Go"), assistant("Well")], "continue_final_message": True}
    response = server.request("POST", CHAT, asked | {"response_format": SCHEMA})
    assert (response.status, b"not the start of a reply" in response.body) == (400, True)


def test_what_cannot_be_continued_is_refused(server):
    call = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
    for last, fields, cause in [
        (user("a"), {}, "must end with an assistant"),
        (assistant("a") | {"tool_calls": [call]}, {}, "without calls"),
        (assistant("a"), {"add_generation_prompt": True}, "add_generation_prompt"),
        (assistant("a"), {"continue_final_message": "reasoning"}, "no reasoning_content"),
        (assistant("a"), {"continue_final_message": 1}, "must be true"),
    ]:
        asked = {"messages": [last], "continue_final_message": True} | fields
        response = server.request("POST", CHAT, asked)
        assert (response.status, cause in response.body.decode()) == (400, True), response.body


def test_a_thought_is_closed_at_its_budget_and_the_answer_follows(server):
    for budget in None, -1, 100:
        assert parts(server, thinking_token_budget=budget) == (THOUGHT, ANSWER)
    lengths = []
    for budget in 0, 5, 10:
        thought, answer = parts(server, thinking_token_budget=budget)
        assert (THOUGHT.startswith(thought), answer) == (True, ANSWER)
        assert parts(server, thinking_token_budget=budget, response_format=SCHEMA) == (
            thought,
            ANSWER,
        )
        lengths.append(len(thought))
    # A token has three letters, or now and then four.
    assert lengths == pytest.approx([1, 16, 31], abs=4)


def test_a_required_call_follows_a_thought_that_was_closed(server):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    message = choice_of(server, thinking_token_budget=5, **asked)["message"]
    assert message["reasoning_content"] == parts(server, thinking_token_budget=5)[0]
    [call] = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) in ({"n": 1}, {"n": 2})


def test_a_budget_gives_the_same_bytes_with_drafts_and_on_more_ranks(server, folder):
    cases = [
        {"thinking_token_budget": budget, "logprobs": True, "temperature": 1, "seed": 1} | more
        for budget in (7, 12)
        for more in ({}, {"response_format": SCHEMA})
    ]
    expected = [choice_of(server, **case) for case in cases]
    with serve(folder, ranks=2, draft="lookup") as drafting:

        def compare():
            # Lookup then guesses that the thought goes on.
            choice_of(drafting)
            before = drafting.metrics()["shardlm_accepted_tokens_total"]
            assert [choice_of(drafting, **case) for case in cases] == expected
            return drafting.metrics()["shardlm_accepted_tokens_total"] > before

        drafting.wait_until(compare)
