"""What the server refuses, and that it goes on serving."""

import contextlib
import json
import socket

import openai
import pytest

import served_models
from program import flags, run
from server import serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, ranks=3, allow_origin="HTTP://Friend.example:3000/") as running:
        yield running


def error_in(response, status):
    assert response.status == status, response.body
    error = json.loads(response.body)["error"]
    assert list(error) == ["message", "type", "param", "code"]
    assert error["type"] == ("server_error" if status >= 500 else "invalid_request_error")
    return error


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "messages", None),
        (CHAT, "temperature", 2.5),
        (CHAT, "temperature", "1"),
        (CHAT, "top_p", -0.1),
        (CHAT, "n", 0),
        (CHAT, "n", 129),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_tokens", 1.5),
        (CHAT, "stream", "yes"),
        (CHAT, "cache_salt", ""),
        (CHAT, "stop", ["a"] * 65),
        (CHAT, "stop", "a" * 1025),
        (CHAT, "top_logprobs", 2),
        (CHAT, "logit_bias", {"a": 1}),
        (CHAT, "logit_bias", {"260": 1}),
        (CHAT, "response_format", "json"),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", [260]),
        (COMPLETIONS, "prompt", [1, -1]),
        (COMPLETIONS, "prompt", [[]]),
        (COMPLETIONS, "prompt", ["a"] * 129),
        (COMPLETIONS, "logprobs", 21),
        ("/tokenize", "prompt", 7),
        ("/tokenize", "prompt", "a" * (2**20 + 1)),
        ("/detokenize", "tokens", [2**32]),
        ("/detokenize", "tokens", [1] * (2**17 + 1)),
        (CHAT, "tool_choice", "always"),
        (CHAT, "reasoning_effort", "some"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_refused_by_name(server, path, field, value):
    error = error_in(server.request("POST", path, BODIES[path] | {field: value}), 400)
    assert error["param"] == field
    assert field in error["message"]


@pytest.mark.parametrize(
    ("path", "field", "value", "neutral"),
    [
        (CHAT, "functions", [{"name": "f"}], []),
        (CHAT, "modalities", ["text", "audio"], ["text"]),
        (CHAT, "web_search_options", {}, None),
        (CHAT, "guided_regex", "a+", None),
        (CHAT, "typical_p", 0.5, 1.0),
        (CHAT, "echo", True, False),
        (CHAT, "thinking", {"type": "disabled"}, None),
        (COMPLETIONS, "suffix", "end", ""),
        (COMPLETIONS, "best_of", 2, 1),
    ],
)
def test_a_missing_feature_is_refused_unless_it_is_off(server, path, field, value, neutral):
    error = error_in(server.request("POST", path, BODIES[path] | {field: value}), 400)
    assert (error["param"], error["code"]) == (field, "unsupported_parameter")
    harmless = {"metadata": {"a": "b"}, "service_tier": "auto", "stop": None, "chat_id": "7"}
    server.json(path, BODIES[path] | harmless | {field: neutral})


def test_tokenize_refuses_what_would_render_otherwise(server):
    response = server.request("POST", "/tokenize", BODIES[CHAT] | {"chat_template": "{{ 1 }}"})
    assert error_in(response, 400)["param"] == "chat_template"


def test_other_servers_ways_to_say_none_are_taken(server):
    asked = {"prompt": "Hi", "max_tokens": -1, "logprobs": False, "ignore_eos": True}
    reply = server.json(COMPLETIONS, asked)
    assert reply["usage"]["total_tokens"] == server.json("/ranks")["context"]
    assert reply["choices"][0]["logprobs"] is None


def test_an_earlier_refusal_reads_as_its_text(server):
    def tokens_of(content):
        messages = [*BODIES[CHAT]["messages"], {"role": "assistant", "content": content}]
        return server.json("/tokenize", {"messages": messages})["tokens"]

    assert tokens_of([{"type": "refusal", "refusal": "No."}]) == tokens_of("No.")


def with_schema(schema):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return BODIES[CHAT] | {"response_format": form}


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"[]", 400, "must be an object"),
        (b'{"messages": [', 400, "not valid JSON"),
        (b'{"messages": "\xff"}', 400, "UTF-8"),
        (b"[" * 100_000, 400, "128 levels"),
        (b" " * (2**23 + 1), 413, "8388608 bytes"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}] * 16385}, 400, "16384"),
        ({"messages": PICTURE}, 400, "only text"),
        (with_schema({"type": "colour"}), 400, "colour"),
        (with_schema({"enum": list(range(100_000))}), 400, "schema"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused(server, body, status, cause):
    assert cause in error_in(server.request("POST", CHAT, body), status)["message"]


def test_a_schema_that_fails_during_the_reply_is_the_clients_fault(server):
    optional = {"type": "object", "properties": {f"p{index}": {} for index in range(600)}}
    asked = with_schema(optional) | {"reasoning_effort": "none", "max_tokens": 9}
    assert "point of the reply" in error_in(server.request("POST", CHAT, asked), 400)["message"]
    with pytest.raises(openai.APIError, match="point of the reply"):
        list(server.client().chat.completions.create(model="", stream=True, **asked))


def test_a_response_holds_only_so_many_log_probabilities(server):
    asked = {"prompt": [[7] * 500] * 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    assert "1048576" in error_in(server.request("POST", COMPLETIONS, asked), 400)["message"]


def test_unknown_routes_and_methods_are_refused(server):
    missing = error_in(server.request("POST", "/chat/completions", {}), 404)["message"]
    assert missing.endswith(
        "replies come from /v1/chat/completions, /v1/completions, /v1/embeddings, "
        "/v1/responses, /v1/messages"
    )
    response = server.request("GET", CHAT)
    error_in(response, 405)
    assert response.headers["Allow"] == "POST"


def test_a_connection_over_the_limit_gets_503_until_others_leave(folder):
    with serve(folder) as server:
        with contextlib.ExitStack() as held:
            for _ in range(512):
                held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            error_in(server.request("GET", "/health"), 503)
        server.wait_until(lambda: server.request("GET", "/health").status == 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://127.0.0.1:PORT"}, 200),
        ({"Origin": "http://localhost:PORT", "Host": "localhost:PORT"}, 200),
        # A site that has pointed its name at this machine.
        ({"Origin": "http://other.example:PORT", "Host": "other.example:PORT"}, 403),
        ({"Host": "other.example:PORT"}, 403),
        ({"Host": "127.0.0.1.other.example:PORT"}, 403),
        # A container, then proxies that keep the host and one that changes it.
        ({"Host": "host.docker.internal:PORT"}, 200),
        ({"Host": "chat.example"}, 200),
        ({"Origin": "https://chat.example", "Host": "chat.example"}, 200),
        ({"Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
    ids=str,
)
def test_only_the_servers_own_page_may_call_it(server, headers, status):
    headers = {name: text.replace("PORT", str(server.port)) for name, text in headers.items()}
    response = server.request("POST", CHAT, BODIES[CHAT], headers)
    assert response.status == status
    assert status == 200 or "--allow-origin" in error_in(response, 403)["message"]
    assert "Access-Control-Allow-Origin" not in response.headers


def test_an_allowed_origin_may_read_replies_and_errors(server):
    origin = {"Origin": "http://friend.example:3000"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-own"}
    preflight = server.request("OPTIONS", CHAT, headers=origin | asks)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "x-own")
    bodies = [BODIES[CHAT], BODIES[CHAT] | {"stream": True}, {}]
    for response in preflight, *(server.request("POST", CHAT, body, origin) for body in bodies):
        assert response.headers["Access-Control-Allow-Origin"] == origin["Origin"]


def test_all_but_the_page_and_the_health_check_needs_the_key(folder):
    with serve(folder, env={"SHARDLM_API_KEY": "sesame"}) as server:
        for key in "sesam", "sesame2", "Sesame":
            with pytest.raises(openai.AuthenticationError) as error:
                server.client(api_key=key).models.list()
            assert error.value.code == "invalid_api_key"
        for path in "/metrics", "/ranks", "/tokenizer_info", "/v1/models/x", *BODIES:
            method = "POST" if path in BODIES else "GET"
            error_in(server.request(method, path, BODIES.get(path)), 401)
        assert len(server.client(api_key="sesame").models.list().data) == 1

        page = server.request("GET", "/?from=bookmark")
        assert (page.status, page.headers.get_content_type()) == (200, "text/html")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "sesame" not in server.log()


def test_a_model_without_a_template_points_to_completions(tmp_path):
    (served_models.save_random(tmp_path) / "chat_template.jinja").unlink()
    with serve(tmp_path) as server:
        assert COMPLETIONS in error_in(server.request("POST", CHAT, BODIES[CHAT]), 400)["message"]
        assert server.json("/tokenizer_info")["chat_template"] is None


def test_a_port_in_use_and_an_origin_with_a_path_are_bad_input(server, folder):
    for flag, value in ("--port", server.port), ("--allow-origin", "http://friend.example/chat"):
        others = [] if flag == "--port" else ["--port", 0]
        result = run("serve", "--model", folder, flag, value, *others)
        assert result.returncode == 2
        assert f"{flag} {value}" in result.stderr


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", "", True), ("0.0.0.0", "sesame", False), ("localhost", "", False)],
)
def test_listening_beyond_loopback_without_a_key_gets_a_warning(folder, host, key, warns):
    # With no room for a cache, it ends before it has served anyone.
    arguments = flags(model=folder, host=host, port=0, kv_memory=0.001)
    result = run("serve", *arguments, env={"SHARDLM_API_KEY": key})
    assert "--kv-memory 0.001 is too little" in result.stderr
    assert ("warning: anyone who can reach" in result.stderr) == warns
