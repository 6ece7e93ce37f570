"""A call that a model made arrives as a call that fits its tool, and the schemas that clients'
libraries write are enforced."""

import datetime
import enum
import json
import pathlib
import re
from typing import Annotated, Literal

import pydantic
import pytest

import served_models
from program import generate
from server import serve

NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["text", "count"],
}
MILK = '{"text": "milk", "count": 3}'
THOUGHT = "<think>\nRed, or blue? Red.\n</think>\nThe door is red. It is shut."


def tagged(arguments):
    return f'<tool_call>\n{{"name": "note", "arguments": {arguments}}}\n</tool_call>'


SCRIPTS = {
    "unclosed": ["<think>\nA note will do.\n" + tagged(MILK)],
    "xml": [
        "<tool_call>\n<function=note>\n<parameter=text>\nend with </parameter> here\n</parameter>\n"
        "<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>"
    ],
    "raw": [tagged('{"count": 3, "text": "milk.\neggs"}')],
    "unfit": [tagged('{"text": "milk", "count": "three"}')],
    "spaced": [tagged('{\r\n\t"text":  "caf\\u00e9\nau lait", \n\n"count":\t3\r\n}')],
    "list": [
        '<tool_call>\n<function=note>\n<parameter=lines>\n["one\ntwo"]\n</parameter>\n\n'
        "<parameter=text>\nno end of the function\n</parameter>\n</tool_call>"
    ],
    "thought": [THOUGHT],
    "repeats": ["[4, 5, 4]"],
}


def tools(parameters=NOTE):
    return [{"type": "function", "function": {"name": "note", "parameters": parameters}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_scripted(tmp_path_factory.mktemp("m"), SCRIPTS)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as running:
        yield running


@pytest.fixture(scope="module")
def closers(folder):
    """A bias that makes a model which has left its script wind up."""
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return {str(ids[mark]): 5 for mark in '"}]'}


def ask(server, script, stream, **fields):
    completions = server.client().chat.completions
    asked = {
        "model": "",
        "messages": [{"role": "user", "content": "Go on."}],
        "seed": 1,
        "extra_body": {"chat_template_kwargs": {"cue": script and f"<{script}>"}},
    } | fields
    if not stream:
        return completions.create(**asked).choices[0]
    with completions.stream(**asked) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def only_arguments(choice):
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("note", "tool_calls")
    assert not choice.message.content
    return json.loads(call.function.arguments)


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_ends_a_thought_that_was_never_closed(server, stream, tool_choice):
    choice = ask(server, "unclosed", stream, tools=tools(), tool_choice=tool_choice)
    assert only_arguments(choice) == json.loads(MILK)
    assert choice.message.reasoning_content == "A note will do."


@both_ways
def test_an_xml_value_may_hold_its_closing_tag(server, stream):
    arguments = only_arguments(ask(server, "xml", stream, tools=tools()))
    assert arguments == {"text": "end with </parameter> here", "count": 3}


@both_ways
def test_a_raw_line_end_another_order_and_a_stop_string_break_no_call(server, stream):
    arguments = only_arguments(ask(server, "raw", stream, tools=tools(), stop=[".", "\n"]))
    assert arguments == {"text": "milk.\neggs", "count": 3}


@both_ways
def test_a_call_keeps_its_layout_and_the_escapes_of_a_string_with_bounds(server, stream):
    bounded = {
        "text": {"type": "string", "minLength": 12, "maxLength": 12},
        "count": {"type": "integer", "minimum": 1},
    }
    choice = ask(server, "spaced", stream, tools=tools(NOTE | {"properties": bounded}))
    assert only_arguments(choice) == {"text": "café\nau lait", "count": 3}


@both_ways
def test_json_in_an_xml_call_is_repaired_and_the_function_needs_no_end(server, stream):
    text = {"type": "string"}
    parameters = {"properties": {"text": text, "lines": {"type": "array", "items": text}}}
    arguments = only_arguments(ask(server, "list", stream, tools=tools(parameters)))
    assert arguments == {"lines": ["one\ntwo"], "text": "no end of the function"}


@both_ways
def test_a_call_that_is_cut_off_says_so(server, stream):
    choice = ask(server, "raw", stream, tools=tools(), max_tokens=20)
    assert choice.finish_reason == "length"
    (call,) = choice.message.tool_calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.function.arguments)


@both_ways
def test_a_call_fits_its_schema_under_auto(server, stream, closers):
    choice = ask(
        server, "unfit", stream, tools=tools(), parallel_tool_calls=False, logit_bias=closers
    )
    arguments = only_arguments(choice)
    assert (arguments["text"], type(arguments["count"])) == ("milk", int)


@both_ways
def test_a_pattern_with_a_lookahead_is_enforced_in_a_required_call(server, stream, closers):
    pattern = "^(?!tea)[a-z]+$"
    text = {"text": {"type": "string", "pattern": pattern}}
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    parameters = NOTE | {"properties": NOTE["properties"] | text}
    choice = ask(server, None, stream, tools=tools(parameters), logit_bias=closers, **asked)
    assert re.match(pattern, only_arguments(choice)["text"])


def test_a_call_in_devstrals_form_is_read(tmp_path):
    markers = ("[TOOL_CALLS]", "[ARGS]")
    scripts = {"call": ["[TOOL_CALLS]", "note", "[ARGS]", MILK]}
    served_models.save_scripted(tmp_path, scripts, served_models.NAMED_CALL, markers)
    with serve(tmp_path) as server:
        for stream in False, True:
            assert only_arguments(ask(server, "call", stream, tools=tools())) == json.loads(MILK)


@both_ways
def test_a_stop_string_does_not_cut_a_thought(server, stream):
    message = ask(server, "thought", stream, stop=".").message
    assert (message.reasoning_content, message.content) == ("Red, or blue? Red.", "The door is red")


def test_a_stop_string_cuts_no_thought_of_generate_but_any_text_of_a_completion(server, folder):
    (reply,) = generate(folder, prompt="<thought>", stop=".")
    assert reply["text"] == THOUGHT.removesuffix(". It is shut.")
    (choice,) = server.json("/v1/completions", {"prompt": "<thought>", "stop": "."})["choices"]
    assert choice["text"] == "<think>\nRed, or blue? Red"


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@both_ways
def test_a_set_arrives_without_repeats(server, stream):
    form = schema_format(pydantic.TypeAdapter(set[int]).json_schema())
    choice = ask(server, "repeats", stream, response_format=form)
    assert json.loads(choice.message.content) == [4, 5]


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Form(pydantic.BaseModel, extra="forbid"):
    path: pathlib.Path
    data: bytes
    day: datetime.date
    counts: dict[Colour, bool]
    pair: tuple[bool, None]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@both_ways
def test_the_schemas_of_pydantic_and_zod_get_replies_that_fit(server, stream, closers):
    def reply_for(schema):
        asked = {"response_format": schema_format(schema), "reasoning_effort": "none"}
        return ask(server, None, stream, logit_bias=closers, **asked).message.content

    Form.model_validate_json(reply_for(Form.model_json_schema()))
    text = {"type": "string"}
    record = {"type": "object", "propertyNames": text, "additionalProperties": text}
    pydantic.TypeAdapter(dict[str, str]).validate_json(reply_for(record), strict=True)
    assert isinstance(json.loads(reply_for(text | {"format": "uuid4"})), str)
