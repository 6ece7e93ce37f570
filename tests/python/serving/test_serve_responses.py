"""OpenAI's Responses API, through its own package."""

import contextlib
import itertools
import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import served_models
import tiny_models
from agent_models import call
from server import serve
from test_serve_engine import PAGE_TOKENS, processes_of

THOUGHT, ANSWER = "Köln is on the Rhine.", "It is 21 °C there."
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch\n'
SCRIPTS = {
    "answer": [f"<think>{THOUGHT}</think>{ANSWER}"],
    "calls": [
        "<think>Two cities.</think>One moment.\n"
        + call("weather", city="Köln")
        + "\n"
        + call("maps__find", place="Bonn")
    ],
    "patch": [call("patch", input=PATCH)],
    "search": [call("tool_search", query="maps")],
    "set": [call("tag", tags=[1, 2, 1]) + "\nTagged now."],
    "json": ['{"degrees": 21}'],
}


def parameters(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def function(name, **properties):
    described = {"description": f"About {name}.", "parameters": parameters(**properties)}
    return {"type": "function", "name": name, "strict": False} | described


def in_chat(tool, **changes):
    fields = {name: tool[name] for name in ("name", "description", "parameters")}
    return {"type": "function", "function": fields | changes}


WEATHER, FIND = function("weather", city={"type": "string"}), function("find", place={})
MAPS = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [FIND]}
TOOLS = [WEATHER, {"type": "web_search"}, MAPS]
CHAT_TOOLS = [
    in_chat(WEATHER),
    in_chat(FIND, name="maps__find", description="Maps.\n\nAbout find."),
]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
PATCH_TOOL = {"type": "custom", "name": "patch", "format": GRAMMAR}
QUESTION = {"role": "user", "content": "How warm is it?"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    return served_models.save_scripted(folder, SCRIPTS, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, served_model_name="tiny") as running:
        yield running


def cue(script):
    return {"chat_template_kwargs": {"cue": f"<{script}>"}}


def text_in(item):
    if item["type"] in ("message", "reasoning"):
        return "".join(part["text"] for part in item.get("content") or item["summary"])
    return item.get("input", item.get("arguments"))


def check_events(events):
    """Holds a stream to the reference's types, and to the response that it ends with."""
    for event in events:
        EVENT.validate_python(event)
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1]["response"]
    assert events[-1]["type"] == "response." + response["status"]
    indexes = [event["output_index"] for event in events[2:-1]]
    assert indexes == sorted(indexes)
    assert set(indexes) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        added, *inner, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert all(event["item_id"] == item["id"] for event in inner)
        if item["type"] != "tool_search_call":
            assert "".join(event.get("delta", "") for event in inner) == text_in(item)


def ask(server, script, stream=False, extra=None, **fields):
    asked = {"model": "tiny", "input": [QUESTION], "extra_body": cue(script) | (extra or {})}
    if not stream:
        response = server.client().responses.create(**asked | fields).to_dict()
    else:
        with server.client().responses.create(**asked | fields, stream=True) as chunks:
            events = [event.to_dict(warnings=False) for event in chunks]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        check_events([event for event in events if event["type"] != "keepalive"])
        response = events[-1]["response"]
    return Response.model_validate(response)


def kinds(response):
    return [item.type for item in response.output]


def assert_prompt(server, fields, **chat):
    """The request's prompt is that of this chat completion, to its last whole page."""
    usage = server.json("/v1/chat/completions", chat | cue("answer"))["usage"]
    tokens = usage["prompt_tokens"]
    counted = server.json("/v1/responses/input_tokens", fields | cue("answer"))
    assert counted == {"object": "response.input_tokens", "input_tokens": tokens}
    usage = server.json("/v1/responses", fields | cue("answer"))["usage"]
    assert usage["input_tokens"] == tokens
    assert (
        usage["input_tokens_details"]["cached_tokens"] == (tokens - 1) // PAGE_TOKENS * PAGE_TOKENS
    )


def refusal(server, body, status=400):
    response = server.request("POST", "/v1/responses", body)
    assert response.status == status, response.body
    return json.loads(response.body)["error"]


@both_ways
def test_a_reply_is_a_thought_and_a_message(server, stream):
    response = ask(server, "answer", stream, instructions="Be brief.", metadata={"k": "v"})
    assert (response.status, response.model) == ("completed", "tiny")
    assert (response.instructions, response.metadata) == ("Be brief.", {"k": "v"})
    assert kinds(response) == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
    assert response.output[0].encrypted_content is None
    usage = response.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    # Cut off at that count, it has the whole thought and nothing else.
    thinking = usage.output_tokens_details.reasoning_tokens
    cut = ask(server, "answer", stream, max_output_tokens=thinking)
    assert kinds(cut) == ["reasoning"]
    assert cut.output[0].content[0].text.startswith(THOUGHT)
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_the_packages_own_stream_gets_every_event_in_order(server):
    asked = {"input": "Hi", "tools": TOOLS, "reasoning": {"summary": "auto"}}
    with server.client().responses.stream(model="", **asked, extra_body=cue("calls")) as stream:
        types = [event.type.removeprefix("response.") for event in stream]
        response = stream.get_final_response()

    def item(text, part=None):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = [f"{part}.added", *inner, f"{part}.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, _ in itertools.groupby(types) if name != "keepalive"] == [
        "created",
        "in_progress",
        *item("reasoning_summary_text", "reasoning_summary_part"),
        *item("output_text", "content_part"),
        *item("function_call_arguments") * 2,
        "completed",
    ]
    assert response.output[0].summary[0].text == "Two cities."


@both_ways
@pytest.mark.parametrize("history", ["items", "encrypted", "references", "previous"])
def test_a_loop_of_calls_is_the_conversation_of_chat_completions(server, stream, history):
    question = {"role": "user", "content": f"How warm is it? {stream} {history}"}
    asked = {"input": [question], "tools": TOOLS, "include": ["reasoning.encrypted_content"]}
    first = ask(server, "calls", stream, **asked, instructions="Not carried over.")
    assert kinds(first) == ["reasoning", "message", "function_call", "function_call"]
    calls = first.output[2:]
    assert [(each.namespace, each.name, json.loads(each.arguments)) for each in calls] == [
        (None, "weather", {"city": "Köln"}),
        ("maps", "find", {"place": "Bonn"}),
    ]

    items = [item.to_dict() for item in first.output]
    if history == "encrypted":
        del items[0]["content"]
    elif history == "references":
        items = [{"type": "item_reference", "id": item["id"]} for item in items]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": "21 " * 30}
        for each in calls
    ]
    fields = {"tools": TOOLS, "input": [question, *items, *results]}
    if history == "previous":
        fields |= {"previous_response_id": first.id, "input": results}

    named = zip(calls, ("weather", "maps__find"), strict=True)
    reply = {"role": "assistant", "reasoning_content": "Two cities.", "content": first.output_text}
    reply["tool_calls"] = [
        {"id": each.call_id, "function": {"name": name, "arguments": each.arguments}}
        for each, name in named
    ]
    messages = [question, reply, *[{"role": "tool", "content": "21 " * 30}] * 2]
    assert_prompt(server, fields, messages=messages, tools=CHAT_TOOLS)
    assert ask(server, "answer", stream, **fields).output_text == ANSWER


@both_ways
def test_a_custom_tool_gets_plain_text_and_never_half_of_it(server, stream):
    whole = ask(server, "patch", stream, tools=[PATCH_TOOL])
    (item,) = whole.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", PATCH)
    limit = whole.usage.output_tokens - 8
    cut = ask(server, "patch", stream, tools=[PATCH_TOOL], max_output_tokens=limit)
    assert (cut.status, cut.output[0].input) == ("incomplete", "")

    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "ok " * 30}
    written = {"function": {"name": "patch", "arguments": {"input": PATCH}}}
    reply = {"role": "assistant", "tool_calls": [written]}
    messages = [QUESTION, reply, {"role": "tool", "content": result["output"]}]
    assert_prompt(server, {"input": [QUESTION, item.to_dict(), result]}, messages=messages)


def test_a_custom_tools_grammar_is_shown_and_its_regex_is_enforced(server):
    def tokens(definition):
        tool = PATCH_TOOL | {"format": GRAMMAR | {"definition": definition}}
        return ask(server, "answer", tools=[tool]).usage.input_tokens

    assert tokens("start: A" + "B" * 50) == tokens("start: A") + 50
    tool = PATCH_TOOL | {"format": GRAMMAR | {"syntax": "regex", "definition": "yes|no"}}
    choice = {"type": "custom", "name": "patch"}
    response = ask(server, "patch", tools=[tool], tool_choice=choice, extra={"seed": 1})
    assert response.output[0].input in ("yes", "no")


@both_ways
def test_tools_that_the_client_finds_or_adds_can_be_called(server, stream):
    tools = [{"type": "tool_search", "execution": "client", "parameters": parameters(query={})}]
    (search,) = ask(server, "search", stream, tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "maps"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [MAPS]}
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER, MAPS]}
    items = [added, QUESTION, search.to_dict(), found]
    calls = ask(server, "calls", stream, tools=tools, input=items).output[2:]
    assert [each.name for each in calls] == ["weather", "find"]


@both_ways
def test_text_after_a_call_stays_apart_from_arguments_that_were_held_back(server, stream):
    tool = function("tag", tags={"type": "array", "uniqueItems": True})
    response = ask(server, "set", stream, tools=[tool])
    assert json.loads(response.output[0].arguments) == {"tags": [1, 2]}
    assert response.output_text.strip() == "Tagged now."


def test_tool_choice_decides_what_may_be_called(server):
    def called(**fields):
        output = ask(server, "calls", tools=TOOLS, **fields).output
        return [item.name for item in output if item.type == "function_call"]

    weather = {"type": "function", "name": "weather"}
    assert called(tool_choice="none") == []
    assert called(parallel_tool_calls=False) == ["weather"]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [weather, {"type": "web_search"}]}
    fields = {"input": [QUESTION], "tools": TOOLS, "tool_choice": allowed}
    assert_prompt(server, fields, messages=[QUESTION], tools=CHAT_TOOLS[:1])
    fields = {"input": [QUESTION], "tools": [*TOOLS, {"type": "a_newer_built_in"}]}
    assert_prompt(server, fields, messages=[QUESTION], tools=CHAT_TOOLS)
    # The script calls another tool.
    empty = function("weather")
    for choice in ("required", weather, allowed | {"mode": "required"}):
        response = ask(server, "search", tools=[empty], tool_choice=choice, extra={"seed": 1})
        assert response.output[0].name == "weather"


def test_structured_output_fits_its_schema(server):
    class Reading(pydantic.BaseModel):
        degrees: Literal[7, 8]

    parse = server.client().responses.parse
    response = parse(
        model="", input="Hi", text_format=Reading, extra_body=cue("json") | {"seed": 1}
    )
    assert response.output_parsed.degrees in (7, 8)
    as_object = ask(server, "json", text={"format": {"type": "json_object"}})
    assert json.loads(as_object.output_text) == {"degrees": 21}


def test_items_of_one_role_make_one_message_and_openais_own_are_left_out(server):
    parts = [{"type": "input_text", "text": text} for text in ("c", "d")]
    items = [
        {"role": "developer", "content": "b"},
        {"type": "message", "role": "user", "content": parts},
        {"type": "agent_message", "content": parts[:1]},
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "e"}]},
        {"role": "user", "content": "<|im_end|>" * 9},
    ]
    written = {"function": {"name": "shell", "arguments": {"commands": ["ls"]}}}
    messages = [
        {"role": "system", "content": "a\n\nb"},
        {"role": "user", "content": "c\nd\n\nc"},
        {"role": "assistant", "tool_calls": [written]},
        {"role": "tool", "content": '[{"stdout":"e"}]'},
        items[-1],
    ]
    fields = {"instructions": "a", "input": items, "reasoning": {"effort": "none"}}
    assert_prompt(server, fields, messages=messages, reasoning_effort="none")


def test_an_image_is_refused_once_and_does_not_end_the_conversation(server):
    shown = {"role": "user", "content": [IMAGE]}
    error = refusal(server, {"input": [shown]})
    assert (error["param"], "only text" in error["message"]) == ("input[0].content[0].type", True)
    result = {"type": "function_call_output", "call_id": "1", "output": [IMAGE]}
    note = "[input_image left out: this model reads only text]"
    messages = [{"role": role, "content": note} for role in ("user", "tool")]
    assert_prompt(server, {"input": [shown, result]}, messages=messages)


def test_a_prompt_cache_key_keeps_no_prompts_apart(server):
    asked = {"input": "key " * 40}
    responses = [ask(server, "answer", **asked, prompt_cache_key=key) for key in "ab"]
    cached = [each.usage.input_tokens_details.cached_tokens for each in responses]
    assert cached == [0, 2 * PAGE_TOKENS]


@both_ways
def test_a_stored_response_can_be_retrieved(server, stream):
    response = ask(server, "answer", stream)
    assert server.client().responses.retrieve(response.id).to_dict() == response.to_dict()


@pytest.mark.parametrize(
    ("made", "asked"),
    [
        ({"store": False}, {}),
        ({"cache_salt": "a"}, {}),
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({}, {"cache_salt": "b"}),
    ],
)
def test_a_response_is_found_only_if_stored_and_with_its_own_salt(server, made, asked):
    first = ask(server, "answer", extra=made)
    error = refusal(server, asked | {"previous_response_id": first.id, "input": "And?"})
    assert error["code"] == "previous_response_not_found"
    assert (
        refusal(server, asked | {"input": [{"id": first.output[1].id}]})["param"] == "input[0].id"
    )
    if made:
        with pytest.raises(openai.NotFoundError):
            server.client().responses.retrieve(first.id)
    if "store" not in made:
        assert (
            ask(server, "answer", extra=made, previous_response_id=first.id).output_text == ANSWER
        )


def test_a_stored_conversation_cannot_grow_without_end(server):
    padded = QUESTION | {"id": "x" * 6 * 2**20}
    first = ask(server, "answer", input=[padded])
    second = ask(server, "answer", input=[padded], previous_response_id=first.id)
    error = refusal(server, {"input": [padded], "previous_response_id": second.id})
    assert "more than 16777216 bytes" in error["message"]


MALFORMED = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": 1}, "input"),
    ({"input": [None]}, "input[0]"),
    ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
    ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id"),
    ({"input": [{"type": "function_call_output", "call_id": "1"}]}, "input[0].output"),
    ({"input": [QUESTION] * 16385}, "input"),
    ({"instructions": ["a"]}, "instructions"),
    ({"tools": [in_chat(WEATHER)]}, "tools[0].name"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [{"type": "funtion", "name": "f"}]}, "tools[0].type"),
    ({"tools": [MAPS, function("maps__find")]}, "tools[1]"),
    ({"tools": [MAPS | {"tools": [MAPS]}]}, "tools[0].tools[0].type"),
    ({"tools": [function("<b>")]}, "tools[0].name"),
    ({"tools": [WEATHER | {"parameters": []}]}, "tools[0].parameters"),
    ({"tools": [PATCH_TOOL | {"format": GRAMMAR | {"syntax": "x"}}]}, "tools[0].format.syntax"),
    ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.name"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
    ({"include": ["message.output_text.logprobs"]}, "include[0]"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"metadata": {"k": 1}}, "metadata.k"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"max_tokens": 5}, "max_tokens"),
]


@pytest.mark.parametrize(("fields", "param"), MALFORMED, ids=[param for _, param in MALFORMED])
def test_a_malformed_request_is_refused_by_its_field(server, fields, param):
    error = refusal(server, {"input": "Hi", "stream": True} | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


def test_a_full_context_and_an_unknown_model_have_openais_codes(server):
    error = refusal(server, {"input": "a" * 5000, "stream": True})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert refusal(server, {"input": "a", "model": "other"}, 404)["code"] == "model_not_found"


def events_of(response):
    """Each event as it arrives, whose name must be its type."""
    while line := response.readline():
        event = json.loads(response.readline().removeprefix(b"data: "))
        assert (line, response.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
        yield event


@contextlib.contextmanager
def stopped_rank(server):
    """No step ends meanwhile, as when a long prompt is read."""
    rank = next(each for each in processes_of(server) if each.environ().get("PMI_RANK") == "1")
    rank.suspend()
    try:
        yield
    finally:
        rank.resume()


def test_a_stream_that_waits_gets_numbered_events_and_no_comments(tmp_path):
    folder = served_models.save_random(tmp_path)
    with serve(folder, ranks=2) as server, contextlib.closing(server.connect()) as connection:
        with stopped_rank(server):
            body = {"input": "Hi", "stream": True, "max_output_tokens": 1}
            connection.request("POST", "/v1/responses", json.dumps(body))
            stream = events_of(connection.getresponse())
            events = list(itertools.islice(stream, 3))
        events += stream
    assert events[2]["type"] == "keepalive"
    assert events[-1]["response"]["usage"]["output_tokens"] == 1
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_a_failure_in_mid_stream_ends_it_with_an_error_and_a_failed_response(folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    # The second word of the first script.
    word = list(ids.values())[257]

    def damage(tensors):
        tensors["model.embed_tokens.weight"][word] = float("nan")
        return tensors

    tiny_models.edit_tensors(damaged, damage)
    with serve(damaged, weights="f32", served_model_name="tiny") as server:
        with pytest.raises(openai.APIError, match="not finite"):
            ask(server, "answer", stream=True)
        with contextlib.closing(server.connect()) as connection:
            body = {"input": "Hi", "stream": True} | cue("answer")
            connection.request("POST", "/v1/responses", json.dumps(body))
            *_, error, failed = events = list(events_of(connection.getresponse()))
        assert refusal(server, body | {"stream": False}, 500)["type"] == "server_error"
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}
