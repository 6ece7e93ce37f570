"""The routes, through the openai package, on 1 and 3 ranks of a tiny random model."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import served_models
from program import generate
from served_models import CONTEXT
from server import serve

HELLO = [{"role": "user", "content": "Hello, café"}]
NO_EOS = {"ignore_eos": True}
# Given the chance, a random model would never end its reasoning.
AT_ONCE = {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def reference(folder):
    """The log-probabilities of what follows each of the ids."""
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.fixture(scope="module", params=[1, 3])
def server(request, folder):
    with serve(folder, ranks=request.param, served_model_name="our/tiny") as running:
        running.ranks = request.param
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture
def chat(client):
    defaults = {"model": "our/tiny", "messages": HELLO, "max_tokens": 12, "seed": 1}
    return lambda **fields: client.chat.completions.create(**defaults | fields)


@pytest.fixture
def complete(client):
    defaults = {"model": "our/tiny", "prompt": "Once", "seed": 1}
    return lambda **fields: client.completions.create(**defaults | fields)


def greedy(reference, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(reference(ids)[-1].argmax()))
    return ids[len(prompt) :]


def test_a_chat_reply_and_its_log_probabilities_are_transformers(chat, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert prompt.count(tokenizer.bos_token_id) == 1
    ids = greedy(reference, prompt, 12)
    best = reference(prompt + ids)[len(prompt) - 1 : -1].topk(3).values

    reply = chat(temperature=0, logprobs=True, top_logprobs=3, extra_body=NO_EOS)
    (choice,) = reply.choices
    assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
    assert choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 12)
    assert reply.usage.total_tokens == len(prompt) + 12
    entries = choice.logprobs.content
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    torch.testing.assert_close(torch.tensor(tops), best, atol=1e-4, rtol=0)
    assert [entry.logprob for entry in entries] == [top[0] for top in tops]
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelled.decode(errors="replace") == tokenizer.decode(ids)


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("prompt", ["", "A naïve 🙂 prompt. " * 6], ids=["bos", "two pages"])
def test_echo_scores_the_prompt_as_transformers_does(
    complete, tokenizer, reference, prompt, max_tokens
):
    ids = tokenizer.encode(prompt)
    count = len(ids)
    ids += greedy(reference, ids, max_tokens)
    expected = reference(ids)[:-1]

    asked = {"prompt": prompt, "echo": True, "logprobs": 2, "temperature": 0}
    (choice,) = complete(**asked, max_tokens=max_tokens, extra_body=NO_EOS).choices
    assert choice.text == prompt + tokenizer.decode(ids[count:], skip_special_tokens=True)
    assert choice.finish_reason == "length"
    scores = choice.logprobs
    assert (scores.tokens[0], scores.token_logprobs[0], scores.top_logprobs[0]) == (
        "<s>",
        None,
        None,
    )
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1:] == pytest.approx(chosen, abs=1e-4)
    for position, top in enumerate(scores.top_logprobs[1:]):
        best = expected[position].topk(2).values.tolist()
        assert list(top.values())[:2] == pytest.approx(best, abs=1e-4)
        assert top[scores.tokens[position + 1]] == scores.token_logprobs[position + 1]
    for token, offset in zip(scores.tokens[1:count], scores.text_offset[1:count], strict=True):
        assert token.startswith("bytes:\\x") or choice.text.startswith(token, offset)


def test_prompts_may_be_text_ids_or_lists_of_either(complete, tokenizer):
    texts = ["One", "Another one"]
    ids = [tokenizer.encode(text) for text in texts]
    alone = [choice.text for text in texts for choice in complete(prompt=text, n=2).choices]
    assert len(set(alone)) == 4
    assert complete(prompt=ids[1]).choices[0].text == alone[2]
    for prompts in texts, ids:
        reply = complete(prompt=prompts, n=2, extra_body={"best_of": 2})
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == len(ids[0]) + len(ids[1])
    assert complete(prompt=ids[0], echo=True, max_tokens=0).choices[0].text == "<s>One"


def test_a_chat_stream_adds_up_to_the_whole_reply(chat):
    asked = {"n": 3, "max_tokens": 30, "logprobs": True, "top_logprobs": 1}
    whole = chat(**asked)
    *chunks, last = chat(**asked, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert entries == choice.logprobs.content
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_a_completion_stream_adds_up_to_the_whole_reply(complete):
    (whole,) = complete(echo=True, logprobs=1).choices
    parts = [chunk.choices[0] for chunk in complete(echo=True, logprobs=1, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    for name, values in whole.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values
    assert parts[-1].finish_reason == whole.finish_reason


def test_responses_pass_the_strict_checks_of_the_openai_types(server):
    asked = {"messages": HELLO, "max_tokens": 3, "logprobs": True}
    ChatCompletion.model_validate(server.json("/v1/chat/completions", asked), strict=True)
    scored = server.json("/v1/completions", {"prompt": "a", "logprobs": 0})
    Completion.model_validate(scored, strict=True)

    response = server.request("POST", "/v1/chat/completions", asked | {"stream": True})
    assert response.headers.get_content_type() == "text/event-stream"
    events = [event for event in response.body.decode().split("\n\n") if not event.startswith(":")]
    assert events[-2:] == ["data: [DONE]", ""]
    for event in events[:-2]:
        chunk = ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True)
        assert len(chunk.choices) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "presence_penalty": 1.5},
        {"temperature": 0.5, "top_k": 0, "min_p": 0.1, "frequency_penalty": -1},
        {"temperature": 0, "repetition_penalty": 0.3},
    ],
)
def test_the_samplers_are_those_of_generate(complete, folder, settings):
    settings = settings | NO_EOS | {"max_tokens": 40, "seed": 7}
    (expected,) = generate(folder, prompt="Once", **settings)
    (choice,) = complete(logprobs=0, extra_body=settings).choices
    assert choice.text == expected["text"]
    assert choice.logprobs.token_logprobs == pytest.approx(expected["logprobs"], abs=1e-6)


def test_without_a_seed_replies_differ(chat):
    assert len({chat(seed=None, extra_body=NO_EOS).choices[0].message.content for _ in "abc"}) > 1


def test_a_reply_is_the_same_alone_among_eight_and_from_a_warm_cache(chat):
    def ask(text):
        return chat(messages=[{"role": "user", "content": text * 30}], logprobs=True)

    alone = ask("alone ")
    with ThreadPoolExecutor(8) as pool:
        warm, *_ = pool.map(ask, ["alone ", *(f"other {index}" for index in range(7))])
    assert warm.choices == alone.choices
    assert alone.usage.prompt_tokens_details.cached_tokens < 64
    assert warm.usage.prompt_tokens_details.cached_tokens >= 128


@pytest.mark.parametrize("eos", [served_models.EOS, served_models.OTHER_EOS])
def test_a_bias_can_force_either_eos_and_ignore_eos_goes_on(chat, tokenizer, eos):
    bias = {str(tokenizer.convert_tokens_to_ids(eos)): 100}
    reply = chat(logit_bias=bias, logprobs=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == (
        "",
        "stop",
        [],
    )
    assert reply.usage.completion_tokens == 1
    assert chat(logit_bias=bias, extra_body=NO_EOS).usage.completion_tokens == 12


@pytest.mark.parametrize("limit", [None, 32000, 10**30])
def test_a_limit_beyond_the_context_is_clamped(chat, limit):
    messages = [{"role": "user", "content": "x" * (CONTEXT - 40)}]
    reply = chat(messages=messages, max_tokens=limit, extra_body=NO_EOS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_the_newer_name_of_the_limit_wins(chat):
    assert chat(max_completion_tokens=3, extra_body=NO_EOS).usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, 150_000])
def test_an_overlong_prompt_is_refused(chat, complete, length, stream):
    for ask, fields in [
        (chat, {"messages": [{"role": "user", "content": "a" * length}]}),
        (complete, {"prompt": "a" * length}),
        (complete, {"prompt": [[1], [5] * length]}),
    ]:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as error:
            ask(**fields, stream=stream)
        assert error.value.code == "context_length_exceeded"


def test_content_in_parts_and_a_developer_are_the_same_as_a_string_and_a_system(chat):
    parts = [{"type": "text", "text": "Hello, "}, {"type": "text", "text": "café"}]
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello, \ncafé"},
    ]
    modern = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert (
        chat(messages=modern, logprobs=True).choices == chat(messages=plain, logprobs=True).choices
    )


def test_a_reply_fits_its_schema(chat, complete):
    properties = {"colour": {"enum": ["red", "vert é"]}, "sure": {"type": "boolean"}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"type": "object"}},
    }
    choices = chat(response_format=form, n=4, max_tokens=200, **AT_ONCE).choices
    choices += complete(max_tokens=200, extra_body={"response_format": form}).choices
    for choice in choices:
        value = json.loads(choice.message.content if hasattr(choice, "message") else choice.text)
        assert (list(value), choice.finish_reason) == (list(properties), "stop")
        assert value["colour"] in properties["colour"]["enum"]
        assert isinstance(value["sure"], bool)


def test_a_json_object_is_one(chat, tokenizer):
    eager = {str(tokenizer.convert_tokens_to_ids(mark)): 6 for mark in '"}1'}
    form = {"type": "json_object"}
    reply = chat(response_format=form, logit_bias=eager, n=4, max_tokens=300, **AT_ONCE)
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in reply.choices)


def test_the_tokenizer_is_transformers(server, tokenizer):
    text = "naïve 🙂<|im_end|>"
    ids = tokenizer.encode(text)
    counted = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids}
    assert server.json("/tokenize", {"prompt": text}) == counted
    assert (
        server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"] == ids[1:]
    )
    assert server.json("/detokenize", {"tokens": ids}) == {"prompt": tokenizer.decode(ids)}
    chat_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.json("/tokenize", {"messages": HELLO})["tokens"] == chat_ids
    info = server.json("/tokenizer_info")
    for name in "bos_token", "eos_token", "pad_token", "chat_template":
        assert info[name] == getattr(tokenizer, name)


def test_the_model_is_listed_and_no_other_is_served(client, chat):
    (model,) = client.models.list()
    assert (model.id, model.object, model.max_model_len) == ("our/tiny", "model", CONTEXT)
    assert client.models.retrieve("our/tiny") == model
    for ask in lambda: client.models.retrieve("gpt-4"), lambda: chat(model="gpt-4"):
        with pytest.raises(openai.NotFoundError, match="our/tiny") as error:
            ask()
        assert error.value.code == "model_not_found"


def test_the_ranks_hold_every_head_once(server):
    ranks = server.json("/ranks")["ranks"]
    assert len(ranks) == server.ranks
    assert [head for rank in ranks for head in range(*rank["query_heads"])] == [0, 1, 2, 3]


def test_an_adapter_is_applied_as_peft_applies_it(folder, reference, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    adapted.requires_grad_(False).save_pretrained(tmp_path)
    ids = [5, 40, 41, 200, 7]
    expected = adapted(torch.tensor([ids])).logits[0].log_softmax(-1)[range(4), ids[1:]].tolist()
    assert reference(ids)[range(4), ids[1:]].tolist() != pytest.approx(expected, abs=1e-2)

    with serve(folder, ranks=3, adapter=tmp_path) as server:
        asked = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = server.json("/v1/completions", asked)["choices"]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
