"""What a line of generate's --input may hold, and the result that it gets."""

import gzip
import json
import shutil
import time

import pytest

import tiny_models
from jobs import assert_one_error
from program import flags, generate, run, write_json_lines
from served_models import save_random, save_scripted
from server import serve

ASK = [{"role": "user", "content": "Tide?"}]
TIDE = {"type": "object", "properties": {"tide": {"enum": ["ebb", "flood"]}}, "required": ["tide"]}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("random"))


def run_job(model, folder, lines, **values):
    """Returns the process and the output's lines. An input's line is a row, or its bytes."""
    spelled = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_bytes(b"\n".join(spelled) + b"\n")
    arguments = flags(model=model, input=source, output=output, overwrite=True, **values)
    process = run("generate", *arguments)
    return process, output.read_bytes().splitlines() if output.exists() else None


def results_of(model, folder, lines, **values):
    process, results = run_job(model, folder, lines, **values)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    return [json.loads(result) for result in results]


def test_a_lines_settings_go_over_the_flags_as_if_it_ran_alone(model, tmp_path):
    usual = {"temperature": 1, "seed": 1, "max_tokens": 12, "top_k": 50, "presence_penalty": 1}
    settings = [
        {},
        {"seed": 2},
        {"temperature": 0, "presence_penalty": 0, "repetition_penalty": 1.5},
        {"top_k": 3, "max_tokens": 5},
        {"top_p": 0.2, "frequency_penalty": 2},
        {"min_p": 0.5, "ignore_eos": True},
    ]
    lines = [{"prompt": "Tide?"} | each for each in settings]
    results = results_of(model, tmp_path, lines, json=True, chat=True, **usual)
    assert len({result["text"] for result in results}) == len(settings)
    for result, each in zip(results, settings, strict=True):
        [alone] = generate(model, prompt="Tide?", chat=True, **usual | each)
        assert {key: result[key] for key in alone} == alone
    printed = generate(model, input=tmp_path / "in.jsonl", chat=True, **usual)
    assert printed == [{key: result[key] for key in printed[0]} for result in results]


def test_a_line_gets_the_servers_reply_to_the_same_body(model, tmp_path):
    letters = {str(token): 100 for token in range(64, 70)}
    settings = [
        {"logit_bias": letters, "max_completion_tokens": 30, "stop": ["ab", "cd"]},
        {
            "response_format": format_of(TIDE | {"additionalProperties": False}),
            "thinking_token_budget": 3,
        },
        {
            "response_format": format_of({"type": "integer", "minimum": 10, "maximum": 99}),
            "reasoning_effort": "none",
        },
        {"response_format": {"type": "json_object"}},
        {"chat_template_kwargs": {"cue": "At"}},
    ]
    bodies = [
        {"messages": ASK, "temperature": 1, "seed": 4, "max_tokens": 200} | each
        for each in settings
    ]
    results = results_of(model, tmp_path, bodies)
    with serve(model) as server:
        for body, result in zip(bodies, results, strict=True):
            [choice] = server.json("/v1/chat/completions", body)["choices"]
            assert result["text"] == (choice["message"]["content"] or "")
            assert result.get("reasoning_content") == choice["message"].get("reasoning_content")
            assert result["finish_reason"] == choice["finish_reason"]
    assert results[0]["finish_reason"] == "stop"
    assert json.loads(results[1]["text"]) in ({"tide": "ebb"}, {"tide": "flood"})
    assert 10 <= json.loads(results[2]["text"]) <= 99


def test_a_call_reaches_a_template_that_has_no_place_for_one_as_in_the_server(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    answer = {"role": "tool", "tool_call_id": "a", "content": "Six."}
    body = {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}, answer]}
    [result] = results_of(folder, tmp_path, [body], max_tokens=1, json=True)
    with serve(folder) as server:
        assert result["prompt_ids"] == server.json("/tokenize", body)["tokens"]


def test_a_thought_stands_apart_from_the_text(tmp_path):
    model = save_scripted(tmp_path / "model", {"a": ['<think>\nLow.\n</think>\n\n{"tide": "ebb"}']})
    plain = {"messages": ASK, "chat_template_kwargs": {"cue": "<a>"}}
    lines = [plain, plain | {"response_format": format_of(TIDE)}]
    results = results_of(model, tmp_path, lines)
    untouched, with_schema = generate(model, input=tmp_path / "in.jsonl")
    for result in *results, with_schema:
        assert (result["reasoning_content"], result["text"]) == ("Low.", '{"tide": "ebb"}')
    assert untouched["text"].startswith("<think>\nLow.")


def test_an_id_comes_back_as_it_was_spelled(tiny_model, tmp_path):
    ids = [
        b"123456789012345678901234567890",
        b"1.10",
        b"null",
        rb'"\u00e9, \":{ \\"',
        b'"\xc3\xa9"',
    ]
    lines = [b'{"a": {"id": [1, ":"]}, "id" : %s , "prompt_ids": [1]}' % each for each in ids]
    lines.append(b'{"prompt_ids": [1], "\\u0069d": {"a": [1, 2], "b": {}}}')
    _, results = run_job(tiny_model("llama"), tmp_path, [*lines, {"prompt_ids": [1]}], max_tokens=1)
    for number, each in enumerate([*ids, b'{"a":[1,2],"b":{}}'], start=1):
        assert results[number - 1].startswith(b'{"line":%d,"id":%s,"' % (number, each))
    assert "id" not in json.loads(results[-1])


def test_a_bad_line_is_reported_in_its_place(model, tmp_path):
    good = {"prompt": "a", "options": ["b"], "reasoning": "c", "model": "d", "format": "e"}
    tool = {"type": "function", "function": {"name": "f"}}
    unparsed = [
        (b'{"prompt": "a', "not valid JSON at column"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\0"}', "zero byte"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b"[1]", "must be an object"),
        (b'{"prompt": "%s"}' % (b"a" * 2**24), "longer than 16 MiB"),
    ]
    refused = [
        ({"text": "a"}, '"prompt"'),
        ({"prompt": "a" * 600}, "context of 512"),
        ({"prompt_ids": [999]}, "out of range"),
        ({"messages": [{"role": "usr", "content": "a"}]}, '"usr"'),
        ({"prompt": "a", "system": "b"}, '"system" is not applied'),
        ({"prompt": "a", "temperature": "hot"}, "temperature must be a number"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, "out of range"),
        ({"prompt": "a", "max_new_tokens": 3}, "use max_tokens"),
        ({"prompt": "a", "guided_json": TIDE}, "use response_format"),
        ({"prompt": "a", "options": {"num_predict": 1}}, "a field of its own"),
        ({"prompt": "a", "format": "json"}, "column of your own, rename it"),
        ({"messages": ASK, "reasoning": {"effort": "none"}}, "use reasoning_effort"),
        ({"prompt": "a", "n": 2}, '"n" is not applied'),
        ({"prompt": "a", "reasoning_effort": "low"}, "--chat"),
        ({"messages": ASK, "tools": [tool]}, '"tools" is not applied'),
        ({"messages": ASK, "think": False}, "use reasoning_effort"),
        *[({"prompt": "a", "response_format": format_of({"type": "tide"})}, "schema")] * 2,
    ]
    bad = unparsed + [(row | {"id": "mine"}, words) for row, words in refused]
    lines = [each for line, _ in bad for each in (line, b"", good)]
    process, spelled = run_job(model, tmp_path, lines, max_tokens=2, ranks=2)
    results = [json.loads(result) for result in spelled]

    assert [result["line"] for result in results] == [
        n for n in range(1, len(lines) + 1) if n % 3 != 2
    ]
    assert {result["text"] for result in results[1::2]} == {
        generate(model, prompt="a", max_tokens=2)[0]["text"]
    }
    for result, (line, words) in zip(results[::2], bad, strict=True):
        assert words in result["error"]
        assert "text" not in result
        assert result.get("id") == (None if isinstance(line, bytes) else "mine")
    assert process.returncode == 0
    assert f'{len(bad)} with an "error". The first is {tmp_path}/in.jsonl:1: not' in process.stderr


def test_logits_that_are_not_finite_fail_their_line_alone(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama", tie_word_embeddings=False), tmp_path / "model")

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = float("nan")
        return tensors

    tiny_models.edit_tensors(model, spoil)
    lines = [{"prompt_ids": [token]} for token in (8, 9, 8)]
    first, failed, last = results_of(model, tmp_path, lines, max_tokens=1)
    assert "not finite" in failed["error"]
    assert first["logprobs"] == last["logprobs"]
    assert_one_error(
        run_job(model, tmp_path, lines[1:2])[0], 2, '1 of 1 lines, and 1 with an "error"'
    )


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([b"id,prompt", b"1,Tide?"], "JSON Lines"),
        ([b"[", b'{"prompt": "a"},', b'{"prompt": "b"}', b"]"], "JSON Lines"),
        ([{"question": "a"}] * 3, '"prompt"'),
        (['{"prompt": "a"}'.encode("utf-16")], "UTF-16"),
        ([b"PAR1\x15"], "Parquet"),
        ([b" "], "no prompts"),
    ],
)
def test_a_file_of_another_kind_is_refused_at_once(model, tmp_path, lines, words):
    process, results = run_job(model, tmp_path, lines)
    assert_one_error(process, 2, words)
    assert results is None


def test_a_packed_file_and_a_pipe_give_the_same_bytes(model, tmp_path):
    lines = [{"id": number, "prompt": "Tide?"} for number in range(3)]
    values = {"max_tokens": 4, "temperature": 1}
    _, expected = run_job(model, tmp_path, lines, **values)
    text = "\ufeff" + (tmp_path / "in.jsonl").read_text().replace("\n", "\r\n").strip()
    (tmp_path / "in.gz").write_bytes(gzip.compress(text.encode()))
    for index, source in enumerate([tmp_path / "in.gz", "-"]):
        output = tmp_path / "new" / f"{index}.jsonl"
        run("generate", *flags(model=model, input=source, output=output, **values), stdin=text)
        assert output.read_bytes().splitlines() == expected


def test_a_resumed_job_tells_the_template_the_date_of_its_start(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        '{{ strftime_now("%Y-%m-%d") }}{{ messages[0].content }}'
    )
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    arguments = flags(
        model=model, input=source, output=output, json=True, max_tokens=1, resume=True
    )
    before = time.time()
    # It is never the same day in both zones.
    for count, zone in enumerate(["EAST-14", "WEST+12"], start=1):
        write_json_lines(source, [{"messages": ASK}] * count)
        assert run("generate", *arguments, env={"TZ": zone}).returncode == 0
    first, second = (json.loads(line)["prompt_ids"] for line in output.read_text().splitlines())
    days = [
        time.strftime("%Y-%m-%d", time.gmtime(now + 14 * 3600)) for now in (before, time.time())
    ]
    # A raw prompt starts with a BOS.
    dated = [
        generate(model, prompt=day + "Tide?", max_tokens=1)[0]["prompt_ids"][1:] for day in days
    ]
    assert first == second
    assert first in dated
