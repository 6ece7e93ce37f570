"""What the server keeps apart, logs and counts, and how it ends a stream."""

import contextlib
import json
import re
import signal

import pytest

import served_models
from served_models import CONTEXT
from server import serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LOG_LINE = re.compile(r"^\S+Z (.*) time=[\d.]+ms$", re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as running:
        yield running


def cached_tokens(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def hang_up_after_a_token(server, prompt):
    # With so many choices, it is far from done by then.
    body = {"prompt": prompt, "n": 128, "max_tokens": -1, "ignore_eos": True, "logprobs": 20}
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        while not response.readline().startswith(b"data"):
            pass


def test_a_cache_salt_keeps_prefixes_apart(server):
    asked = {"messages": [{"role": "user", "content": "s" * 300}], "max_tokens": 1}
    salts = ["north", "south", None, "north", "south", None]
    cached = [cached_tokens(server.json(CHAT, asked | {"cache_salt": salt})) for salt in salts]
    assert cached == [0, 0, 0, 256, 256, 256]


def test_a_model_that_sets_no_top_k_is_sampled_whole(server):
    def draws(**fields):
        asked = {"prompt": [5], "n": 128, "max_tokens": 1, "logprobs": 0, "temperature": 2}
        choices = server.json(COMPLETIONS, asked | {"seed": 1} | fields)["choices"]
        return [choice["logprobs"]["tokens"][0] for choice in choices]

    assert draws() == draws(top_k=0)
    assert len(set(draws())) > 50


def test_a_prompt_that_fills_the_context_is_scored(server):
    asked = {"max_tokens": 0, "echo": True, "logprobs": 0}

    def scores(prompt):
        (choice,) = server.json(COMPLETIONS, asked | {"prompt": prompt})["choices"]
        return choice["logprobs"]["token_logprobs"]

    # The tokenizer adds a BOS to a text.
    for prompt in [7] * CONTEXT, "a" * (CONTEXT - 1):
        full = scores(prompt)
        assert (len(full), full[:-1]) == (CONTEXT, scores(prompt[:-1]))
        for more in {"prompt": prompt + prompt[:1]}, {"prompt": prompt, "max_tokens": 1}:
            assert server.request("POST", COMPLETIONS, asked | more).status == 400


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(folder):
    with serve(folder) as server:
        server.json(COMPLETIONS, {"prompt": "secret", "max_tokens": 3, "ignore_eos": True})
        server.request("POST", COMPLETIONS, b'{"prompt": secret')
        server.request("POST", CHAT, {"model": "secret", "messages": []})
        server.request("SECRET", "/secret?secret")
        server.request("GET", "/v1/models/secret")
        hang_up_after_a_token(server, "secret")
        server.wait_until(lambda: " 499 " in server.log())
        log = server.log()
    *lines, last = [line for line in LOG_LINE.findall(log) if "/health" not in line]
    nothing = "prompt_tokens=0 cached_tokens=0 completion_tokens=0"
    assert lines == [
        f"POST {COMPLETIONS} 200 prompt_tokens=7 cached_tokens=0 completion_tokens=3",
        f"POST {COMPLETIONS} 400 {nothing}",
        f"POST {CHAT} 404 {nothing}",
        "- unknown 404",
        "GET /v1/models/NAME 404",
    ]
    assert re.match(f"POST {COMPLETIONS} 499 prompt_tokens=7 .* completion_tokens=[1-9]", last)
    assert "secret" not in log.lower()


def test_the_metrics_agree_with_the_usage_and_with_what_was_sent(server):
    before = server.metrics()

    def grown(name):
        return server.metrics().get(f"shardlm_{name}", 0) - before.get(f"shardlm_{name}", 0)

    asked = {"prompt": [9] * 100, "n": 4, "max_tokens": 2, "ignore_eos": True}
    assert [cached_tokens(server.json(COMPLETIONS, asked)) for _ in "ab"] == [0, 64]
    assert (grown("prompt_tokens_total"), grown("cached_prompt_tokens_total")) == (200, 64)
    assert grown("generated_tokens_total") == 16

    for bad in {"prompt": []}, asked | {"temperature": 9}:
        assert server.request("POST", COMPLETIONS, bad).status == 400
    hang_up_after_a_token(server, asked["prompt"])
    server.wait_until(lambda: grown('requests_total{outcome="cancelled"}') == 128)
    assert (grown("prompt_tokens_total"), grown("cached_prompt_tokens_total")) == (300, 128)
    assert grown('requests_total{outcome="invalid"}') == 2
    responses = f'http_responses_total{{route="{COMPLETIONS}",status="%d"}}'
    assert [grown(responses % status) for status in (200, 400, 499)] == [2, 2, 1]


def test_a_request_does_not_wait_for_the_schemas_of_others(folder):
    names = [f"p{index}" for index in range(2000)]
    schema = {"type": "object", "properties": {name: {} for name in names}, "required": names}
    asked = {"prompt": "a", "max_tokens": 1}
    hard = asked | {"response_format": {"type": "json_object", "schema": schema}}
    with serve(folder) as server, contextlib.ExitStack() as others:
        for _ in range(12):
            connection = others.enter_context(contextlib.closing(server.connect()))
            connection.request("POST", COMPLETIONS, json.dumps(hard))
        server.json(COMPLETIONS, asked)
        server.json(COMPLETIONS, asked | {"response_format": {"type": "json_object"}})
        # In order of arrival, nearly all of the others would have come first.
        assert server.metrics()["shardlm_generated_tokens_total"] < 8


def test_sigterm_lets_a_stream_that_is_read_late_finish(folder):
    body = {"prompt": [1], "n": 8, "max_tokens": -1, "logprobs": 20, "ignore_eos": True}
    with serve(folder) as server, contextlib.closing(server.connect()) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        server.wait_until(lambda: server.metrics()["shardlm_requests_running"] == 0)
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: "stopping" in server.log())
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(120) == 0
