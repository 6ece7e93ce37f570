"""`serve` on a GPU against transformers on the CPU. The GPU bundle's `check` runs these."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import served_models
from server import serve
from test_gpu import DEVICE, needs_gpu
from test_reference import TOLERANCE, load, logits_of
from tiny_models import prompt_ids

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module", params=[1, 3])
def server(request, folder):
    with serve(folder, device=DEVICE, weights="f32", ranks=request.param, threads=1) as running:
        yield running


def complete(server, ids, **fields):
    defaults = {"prompt": ids, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    return server.json("/v1/completions", defaults | fields)


def assert_scores(scores, expected, chosen):
    assert scores["token_logprobs"][-len(chosen) :] == pytest.approx(chosen.tolist(), abs=TOLERANCE)
    best = [max(top.values()) for top in scores["top_logprobs"][-len(chosen) :]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=TOLERANCE)


def test_echo_scores_a_prompt_as_transformers_does(server, folder):
    ids = prompt_ids(150)
    [choice] = complete(server, ids, echo=True, max_tokens=0)["choices"]
    expected = logits_of(load(folder), ids[:-1]).log_softmax(-1)
    assert_scores(choice["logprobs"], expected, expected[range(len(ids) - 1), ids[1:]])


def test_requests_that_come_and_go_share_a_prefix_and_match_transformers(server, folder):
    prefix = prompt_ids(130)

    # A bias settles each reply, so the reference knows its tokens.
    def ask(index):
        ids = prefix + [index] * index
        reply = complete(server, ids, max_tokens=4 + 3 * index, logit_bias={str(index): 100})
        return ids, reply

    ask(0)
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(ask, range(1, 9)))
    model = load(folder)
    for index, (ids, reply) in enumerate(results, 1):
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
        count = reply["usage"]["completion_tokens"]
        assert count == 4 + 3 * index
        expected = logits_of(model, ids + [index] * (count - 1))[-count:].log_softmax(-1)
        assert_scores(reply["choices"][0]["logprobs"], expected, expected[:, index])


def assert_replies_fit_a_schema(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["red", "é"]}}}
    asked = {"messages": [{"role": "user", "content": "Hello"}], "response_format": form}
    # A random model's thought would never end.
    asked["chat_template_kwargs"] = {"enable_thinking": False}
    reply = server.json("/v1/chat/completions", asked | {"n": 4, "seed": 1, "max_tokens": 100})
    values = [json.loads(choice["message"]["content"]) for choice in reply["choices"]]
    assert len(values) == 4
    assert set(values) <= {"red", "é"}


def test_replies_fit_a_schema(server):
    assert_replies_fit_a_schema(server)


@pytest.mark.parametrize("weights", ["bf16", "q4"])
def test_narrow_weights_serve_a_request_alike_twice(weights, folder):
    with serve(folder, device=DEVICE, weights=weights, threads=1) as running:
        first, second = (complete(running, prompt_ids(40), max_tokens=30) for _ in range(2))
        assert first["choices"] == second["choices"]
        assert first["usage"]["completion_tokens"] == 30
        assert_replies_fit_a_schema(running)
