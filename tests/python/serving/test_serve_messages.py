"""Anthropic's Messages API through its own package, from a model that recites."""

import contextlib
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

import agent_models
import served_models
import tiny_models
from agent_models import call
from data_support import assistant, user
from server import serve

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
CONTEXT = 1024
THOUGHT = "The forecast will tell, and after that I can wait for it."
REPLIES = [
    f"<think>{THOUGHT}</think>Let me look.\n"
    + call("weather", city="Paris")
    + call("wait", hours=[1, 2])
    + " Soon.",
    "It rains. THE END of it",
    call("later", hours=[2]),
]
ADAPTIVE = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": f"The {name}.", "input_schema": schema}


HOURS = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
TOOLS = [tool("weather", city={"enum": ["Paris", "Oslo"]}), tool("wait", hours=HOURS)]
ASKED = {"model": "m", "max_tokens": 200, "messages": [user("Rain?")]}


def text(words, **more):
    return {"type": "text", "text": words} | more


def result(content, call_id="a", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | more


def after_a_call(*blocks):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    return [user("Rain?"), assistant([use]), user(list(blocks))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agent_models.save(tmp_path_factory.mktemp("m"), REPLIES)
    with serve(folder, served_model_name="m", api_key="secret", max_context=CONTEXT) as running:
        yield running


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    """Returns the message. The package's own helper puts a stream's together."""
    messages = server.anthropic_client().messages
    ours = {"seed": 1, "cache_salt": request.node.name}

    def create(**fields):
        fields = ASKED | {"tools": TOOLS, "thinking": ADAPTIVE, "extra_body": ours} | fields
        if request.param == "whole":
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def shown(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


def assert_same_prompt(server, asked, as_chat):
    """Chat Completions reads it first, so the whole pages that are then reused are the same. A
    last message fills the page where the two might differ."""
    padding = [assistant("Yes."), user("Go on. " * 40)]
    salt = {"cache_salt": json.dumps(as_chat)[-1000:], "max_tokens": 1}
    functions = [
        {"name": each["name"], "description": each["description"], "parameters": schema}
        for each in as_chat.get("tools", [])
        for schema in [each["input_schema"]]
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    chat = {"messages": as_chat["messages"] + padding, "tools": tools}
    tokens = server.json("/v1/chat/completions", chat | salt)["usage"]["prompt_tokens"]
    asked = asked | {"messages": asked["messages"] + padding}
    usage = server.json(MESSAGES, asked | salt)["usage"]
    assert usage["cache_read_input_tokens"] == (tokens - 1) // 64 * 64
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == tokens
    assert server.json(COUNT, asked) == {"input_tokens": tokens}


def chat_after_a_call(*messages, **fields):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    calls = {"tool_calls": [{"id": "a", "type": "function", "function": function}]}
    return [user("Rain?"), assistant("") | calls | fields, *messages]


def test_a_loop_of_tool_calls(ask):
    first = ask()
    calls = [("weather", {"city": "Paris"}), ("wait", {"hours": [1, 2]})]
    assert shown(first) == [THOUGHT, "Let me look.", *calls, " Soon."]
    assert (first.stop_reason, first.model, first.role) == ("tool_use", "m", "assistant")
    ids = [block.id for block in first.content if block.type == "tool_use"]
    assert len(set(ids)) == 2

    results = user([result("Wet", ids[0]), result([text("Done")], ids[1])])
    second = ask(messages=[*ASKED["messages"], assistant(first.content), results])
    assert (shown(second), second.stop_reason) == ([REPLIES[1]], "end_turn")
    read = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens == (read - 1) // 64 * 64 > 0


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_events_of_a_stream_come_in_order_under_their_names(server, display):
    asked = ASKED | {"tools": TOOLS, "thinking": ADAPTIVE | {"display": display}, "stream": True}
    steps = []
    for lines in server.request("POST", MESSAGES, asked).body.decode().strip().split("\n\n"):
        name, data = lines.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        step = (event.get("delta", {}).get("type", event["type"]), event.get("index"))
        steps += [step] * (event["type"] != "ping" and step not in steps[-1:])
    deltas = [["thinking", "signature"], ["text"], ["input_json"], ["input_json"], ["text"]]
    blocks = [
        (name, index)
        for index, kinds in enumerate(deltas)
        for name in ("content_block_start", *(f"{k}_delta" for k in kinds), "content_block_stop")
    ]
    ending = [("message_delta", None), ("message_stop", None)]
    assert steps == [("message_start", None), *blocks, *ending]


def test_a_thought_that_is_not_shown_still_comes_back_to_the_model(ask, server):
    def tokens_after(message):
        history = [*ASKED["messages"], assistant(message.content), user([result("Wet")])]
        return server.anthropic_client().messages.count_tokens(model="m", messages=history)

    hidden, open_one = ask(thinking=ADAPTIVE | {"display": "omitted"}), ask()
    assert shown(hidden) == ["", *shown(open_one)[1:]]
    whole = tokens_after(open_one)
    assert tokens_after(hidden) == whole
    hidden.content[0].signature = "another server's"
    assert tokens_after(hidden).input_tokens < whole.input_tokens


def test_thinking_keeps_to_its_budget(ask):
    def thought_under(**thinking):
        thought, made = ask(thinking=thinking, tool_choice={"type": "tool", "name": "wait"}).content
        assert (THOUGHT.startswith(thought.thinking), made.name) == (True, "wait")
        return thought.thinking

    # The token that ends this model's <think> has the first letters of the thought.
    assert len(thought_under(type="disabled")) < 3
    assert 12 <= len(thought_under(type="enabled", budget_tokens=4)) < 20


def test_tool_choice(ask):
    one = ask(tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert shown(one)[2:] == [("weather", {"city": "Paris"})]
    assert shown(ask(tool_choice={"type": "none"})) == [agent_models.ASIDE]
    forced = ask(messages=after_a_call(result("Wet")), tool_choice={"type": "any"})
    assert {block.type for block in forced.content} - {"thinking"} == {"tool_use"}


def test_a_thought_can_be_prefilled(ask):
    begun = assistant([{"type": "thinking", "thinking": "So", "signature": ""}])
    # Off its script the model repeats the first token.
    message = ask(messages=[user("A"), begun], max_tokens=3, extra_body={"temperature": 0})
    assert [(block.type, block.thinking) for block in message.content] == [("thinking", "!!!")]


def test_a_stop_sequence_is_reported(ask):
    message = ask(messages=after_a_call(result("Wet")), stop_sequences=["never", " THE END"])
    assert shown(message) == ["It rains."]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " THE END")


def test_a_call_that_is_cut_off_is_not_passed_off_as_whole(ask):
    whole = ask(tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    cut = ask(max_tokens=whole.usage.output_tokens - 4)
    assert (cut.stop_reason, shown(cut)[-1]) == ("max_tokens", ("weather", {}))


def test_no_tokens_only_fill_the_cache(ask):
    message = ask(max_tokens=0)
    assert (message.content, message.usage.output_tokens) == ([], 0)
    assert message.stop_reason == "max_tokens"


def test_a_format_holds_the_reply_and_its_prefill_together(ask):
    schema = TOOLS[0]["input_schema"] | {"additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": schema}, "effort": "low"}
    [reply] = shown(ask(tools=[], output_config=config))
    assert json.loads(reply) in ({"city": "Paris"}, {"city": "Oslo"})
    start = '{"city": "Os'
    [rest] = shown(ask(tools=[], output_config=config, messages=[user("A"), assistant(start)]))
    assert json.loads(start + rest) == {"city": "Oslo"}


def test_a_full_context_is_told_as_agents_expect(ask, server):
    def question_of(tokens):
        messages = [user("\a")]
        used = server.json(COUNT, {"messages": messages, "tools": TOOLS})["input_tokens"]
        return [user("\a" * (1 + tokens - used))]

    assert ask(messages=question_of(CONTEXT - 5)).stop_reason == "model_context_window_exceeded"
    words = f"prompt is too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        ask(messages=question_of(CONTEXT))


def test_system_text_reaches_the_model_without_the_billing_line(server):
    billing = "x-anthropic-billing-header: cc_version=1; cch=a1b2c;"
    cached = {"cache_control": {"type": "ephemeral"}}
    late = {"role": "system", "content": "Late."}
    sent = [user("a"), user([text("b", **cached)]), late, assistant([]), user("c")]
    sent.insert(3, {"role": "system", "content": "Gone.", "clear_at": "next_user_message"})
    expected = [{"role": "system", "content": "One.\nTwo."}, user("a\nb"), late, user("c")]
    for system in [text(billing), text("One.", **cached), text("Two.")], f"{billing}\nOne.\nTwo.":
        assert_same_prompt(server, {"system": system, "messages": sent}, {"messages": expected})


def test_what_is_not_text_does_not_end_a_session(server):
    paper = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Dry."}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    sent = after_a_call(result([IMAGE, paper], is_error=True), pdf)
    sent[1]["content"].insert(0, {"type": "redacted_thinking", "data": "a"})
    sent[1]["content"].insert(0, {"type": "server_tool_use", "id": "b", "name": "web_search"})
    note = "[{} left out: this model reads only text]".format
    outcome = {"role": "tool", "content": f"Error: {note('image')}\nNotes\nDry."}
    expected = chat_after_a_call(outcome, user(note("document")))
    search = {"type": "web_search_20250305", "name": "web_search"}
    asked = {"messages": sent, "tools": [search, *TOOLS]}
    assert_same_prompt(server, asked, {"messages": expected, "tools": TOOLS})


def test_a_deferred_tool_is_described_where_it_is_found_and_can_be_called(server, ask):
    later = tool("later", hours=HOURS)
    tools = [TOOLS[0], later | {"defer_loading": True}, TOOLS[1]]
    sent = after_a_call(result([{"type": "tool_reference", "tool_name": "later"}]))
    function = {"name": "later", "description": "The later.", "parameters": later["input_schema"]}
    offer = "You can now call this tool: " + json.dumps(function, separators=",:")
    expected = chat_after_a_call({"role": "tool", "content": offer})
    asked = {"messages": sent, "tools": tools}
    assert_same_prompt(server, asked, {"messages": expected, "tools": TOOLS})
    reply = ask(messages=[*sent, assistant("Found."), user("Use it.")], tools=tools)
    assert shown(reply) == [("later", {"hours": [2]})]


def error_in(response):
    body = json.loads(response.body)
    assert (body["type"], list(body["error"])) == ("error", ["type", "message"])
    return response.status, *body["error"].values()


MALFORMED = [
    ({"max_tokens": None}, "max_tokens is missing"),
    ({"messages": []}, "messages must have at least one"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
    ({"messages": [user(1)]}, "messages[0].content must be a string or a list"),
    ({"messages": [user([{"text": "a"}])]}, "messages[0].content[0].type is missing"),
    ({"messages": [user([IMAGE])]}, "reads only text"),
    ({"messages": [assistant([result("a")])]}, 'is "tool_result"'),
    ({"messages": after_a_call(result("a", None))}, "content[0].tool_use_id is missing"),
    ({"system": [text(1)]}, "system[0].text must be a string"),
    ({"tools": [{"name": "a"}]}, "tools[0].input_schema is missing"),
    ({"tools": TOOLS * 2}, "two functions named weather"),
    ({"tool_choice": "auto"}, "tool_choice must be an object"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "no"}}, "not among the tools"),
    ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens is missing"),
    ({"output_config": {"effort": "all"}}, "output_config.effort must be"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "schema"),
    ({"stop_sequences": [1], "stream": True}, "stop_sequences[0] must be a string"),
]


def test_a_malformed_request_gets_anthropics_error(server):
    for body, cause in [*((ASKED | fields, cause) for fields, cause in MALFORMED), (b"{", "body")]:
        status, kind, message = error_in(server.request("POST", MESSAGES, body))
        assert (status, kind) == (400, "invalid_request_error"), message
        assert cause in message
    for path in MESSAGES, COUNT:
        unknown = server.request("POST", path, ASKED | {"model": "claude"})
        assert error_in(unknown)[:2] == (404, "not_found_error")
    assert error_in(server.request("POST", MESSAGES + "/batches", {}))[0] == 404
    large = server.request("POST", MESSAGES, headers={"Content-Length": str(1 << 30)})
    assert error_in(large)[:2] == (413, "request_too_large")


def test_the_key_may_come_in_either_header(server):
    assert [model.id for model in server.anthropic_client().models.list()] == ["m"]
    assert server.anthropic_client(api_key="old", auth_token="secret").messages.create(**ASKED)
    with pytest.raises(anthropic.AuthenticationError, match=r"authentication_error.*x-api-key"):
        server.anthropic_client(api_key="secre").messages.create(**ASKED)


def test_a_silent_stream_gets_pings_and_a_failing_one_an_error_event(tmp_path):
    folder = agent_models.save(tmp_path, REPLIES)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][vocabulary[served_models.spell("\a")]] = math.nan
        return tensors

    tiny_models.edit_tensors(folder, spoil)
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    # Off its script the model never ends a string, and a set is sent only once it is whole.
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 1, "uniqueItems": True}
    endless = ASKED | {"max_tokens": 10**9, "temperature": 0, "thinking": {"type": "disabled"}}
    endless |= {"output_format": {"type": "json_schema", "schema": schema}, "stream": True}
    with serve(folder, served_model_name="m", draft="off") as server:
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", MESSAGES, json.dumps(endless))
            assert b"event: ping\n" in connection.getresponse()
        stream = server.anthropic_client().messages.create(
            **ASKED | {"messages": [user("\a")]}, stream=True
        )
        with pytest.raises(anthropic.APIStatusError, match=r"api_error.*not finite"):
            list(stream)


def test_a_soak_gives_each_client_its_own_reply_and_leaks_no_pages(tmp_path):
    def asked(index):
        question = f"{'Rain? ' * (index % 30)}{index}"
        return {"messages": [user(question)], "max_tokens": 1 + index % 12, "seed": index}

    def send(index):
        [kind] = random.Random(index).choices(["whole", "stream", "leave", "bad"], [4, 4, 1, 1])
        body = asked(index)
        if kind == "bad":
            fields, _ = MALFORMED[index % len(MALFORMED)]
            assert error_in(server.request("POST", MESSAGES, body | fields))[0] == 400
        elif kind == "leave":
            with contextlib.closing(server.connect()) as connection:
                connection.request("POST", MESSAGES, json.dumps(body | {"stream": True}))
        elif kind == "whole":
            blocks = server.json(MESSAGES, body)["content"]
            assert "".join(block["text"] for block in blocks) == expected[index]
        else:
            ours = {"seed": body.pop("seed")}
            with client.messages.stream(model="m", **body, extra_body=ours) as stream:
                assert "".join(stream.text_stream) == expected[index]

    def as_chat(index):
        body = asked(index) | {"reasoning_effort": "none"}
        return server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    folder = served_models.save_random(tmp_path)
    with serve(folder, served_model_name="m") as server, ThreadPoolExecutor(16) as clients:
        client = server.anthropic_client()
        expected = list(map(as_chat, range(300)))
        list(clients.map(send, range(len(expected))))
        server.wait_until(lambda: server.metrics()['shardlm_kv_pages{state="used"}'] == 0)
