"""Reasoning, tool calls and stop strings through the openai package, from a model that recites."""

import json

import openai
import pytest

import served_models
from served_models import JSON_CALL, XML_CALL
from server import serve

MARKERS = ("<think>", "</think>")
JSON_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Orléans"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "wait", "arguments": {"hours": 2}}\n</tool_call>'
)
XML_CALLS = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOrléans\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=wait>\n<parameter=hours>\n2\n</parameter>\n</function>\n"
    "</tool_call>"
)
STORY = "Smile 🙂 now. THE END of it"


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    parameters = schema | {"additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("weather", city={"enum": ["Orléans", "Oslo"]}), tool("wait", hours={"enum": [1, 2]})]


@pytest.fixture(
    scope="module",
    params=[(JSON_CALL, JSON_CALLS, 1), (XML_CALL, XML_CALLS, 3)],
    ids=["json on 1 rank", "xml on 3 ranks"],
)
def server(request, tmp_path_factory):
    call, calls, ranks = request.param
    scripts = {
        "story": [STORY],
        "calls": ["Let me look.\n" + calls],
        "thought": ["<think>", "\nTwo and two.\n", "</think>", "\n\nFour!"],
    }
    folder = served_models.save_scripted(tmp_path_factory.mktemp("m"), scripts, call, MARKERS)
    with serve(folder, ranks=ranks, served_model_name="m") as running:
        running.calls = calls
        yield running


def fields_for(script, **fields):
    cue = {"chat_template_kwargs": {"cue": script and f"<{script}>"}}
    messages = [{"role": "user", "content": "Go on."}]
    return {"model": "m", "messages": messages, "seed": 1, "extra_body": cue} | fields


@pytest.fixture(params=["whole", "streamed"])
def recite(request, server):
    """Returns the choice. The package's own helper puts a stream's together."""
    completions = server.client().chat.completions

    def ask(script, **fields):
        if request.param == "whole":
            return completions.create(**fields_for(script, **fields)).choices[0]
        with completions.stream(**fields_for(script, **fields)) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    return ask


def calls_in(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def test_an_emoji_that_is_split_over_tokens_arrives_whole(recite):
    choice = recite("story", logprobs=True)
    assert (choice.message.content, choice.finish_reason) == (STORY, "stop")
    assert any(entry.token.startswith("bytes:") for entry in choice.logprobs.content)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == STORY.encode()


def test_no_byte_of_a_stop_string_that_spans_three_tokens_is_sent(recite):
    choice = recite("story", stop=["", "now!", " THE END"], logprobs=True)
    assert (choice.message.content, choice.finish_reason) == ("Smile 🙂 now.", "stop")
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode() == "Smile 🙂 now."


def test_reasoning_is_kept_apart_from_the_reply(recite):
    message = recite("thought").message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four!")


def test_tool_calls_are_parsed(recite):
    choice = recite("calls", tools=TOOLS)
    assert calls_in(choice) == [("weather", {"city": "Orléans"}), ("wait", {"hours": 2})]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id
    assert first.type == "function"


def test_parallel_calls_can_be_turned_off(recite):
    choice = recite("calls", tools=TOOLS, parallel_tool_calls=False, max_tokens=150)
    assert calls_in(choice) == [("weather", {"city": "Orléans"})]
    assert choice.finish_reason == "tool_calls"


def test_a_reply_ends_with_its_only_call(server):
    def spent(**fields):
        reply = server.client().chat.completions.create(
            **fields_for("calls", tools=TOOLS, **fields)
        )
        return reply.usage.completion_tokens

    # The two calls are about as long as each other.
    assert spent(parallel_tool_calls=False) < 0.7 * spent()


def test_a_stop_string_does_not_break_a_required_call(recite):
    asked = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    choice = recite(None, reasoning_effort="none", stop=["\n", "city"], **asked)
    assert [(name, list(arguments)) for name, arguments in calls_in(choice)] == [
        ("weather", ["city"])
    ]


def test_without_tools_a_call_is_text(recite, server):
    choice = recite("calls")
    assert (choice.message.content, calls_in(choice)) == ("Let me look.\n" + server.calls, [])
    assert calls_in(recite("calls", tools=TOOLS, tool_choice="none", max_tokens=150)) == []


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", ["weather", "wait"]),
        ({"type": "function", "function": {"name": "wait"}}, ["wait"]),
    ],
)
@pytest.mark.parametrize(("script", "effort"), [(None, "none"), ("thought", None)])
def test_a_model_that_would_talk_is_made_to_call(recite, script, effort, tool_choice, names):
    asked = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    choice = recite(script, reasoning_effort=effort, **asked)
    assert getattr(choice.message, "reasoning_content", None) == (
        None if effort else "Two and two."
    )
    ((name, arguments),) = calls_in(choice)
    assert name in names
    assert arguments in [{"city": "Orléans"}, {"city": "Oslo"}, {"hours": 1}, {"hours": 2}]
    assert not choice.message.content
    assert choice.finish_reason == "tool_calls"


def test_a_choice_of_an_unknown_tool_is_refused(recite):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        recite("story", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "no"}})


def test_what_a_coding_agent_sends_reaches_the_template(server, recite):
    calls = recite("calls", tools=TOOLS).message.tool_calls
    made = [call.model_dump(include={"id", "type", "function"}) for call in calls]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "reasoning_content": "Hmm.", "tool_calls": made[:1]},
        {"role": "tool", "tool_call_id": calls[0].id, "content": [{"type": "text", "text": "Wet"}]},
        {"role": "system", "content": "Late."},
    ]
    tokens = server.json("/tokenize", {"messages": messages, "reasoning_effort": "none"})["tokens"]
    prompt = server.json("/detokenize", {"tokens": tokens})["prompt"]
    first_call = server.calls[: server.calls.index("</tool_call>")]
    for part in "system\nBe brief.", "<think>Hmm.</think>" + first_call, "tool\nWet", "Late.":
        assert part in prompt
    assert prompt.endswith("assistant\n<think></think>")

    extras = {"reasoning_effort": "high", "max_tokens": 32000, "store": False, "user": "agent"}
    assert recite("story", messages=messages, **extras).message.content == STORY
