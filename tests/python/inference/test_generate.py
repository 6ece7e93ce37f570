"""generate's inputs and outputs, as a user meets them."""

import json
import shutil

import pytest
import transformers

import tiny_configs
import tiny_models
from program import flags, generate, run, without_counts, write_json_lines

QUESTION = "What is the capital of France?"


def refusal(*arguments, **options):
    result = run("generate", *arguments, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = result.stderr.splitlines()
    return message


def test_a_chat_reply_streams_from_two_ranks_and_ends_at_eos(smollm2):
    options = {"prompt": QUESTION, "chat": True, "max_tokens": 100, "ranks": 2}
    [result] = generate(smollm2, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    messages = [{"role": "user", "content": QUESTION}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert result["prompt_ids"] == expected["input_ids"]
    assert (result["token_ids"][-1], result["finish_reason"]) == (tokenizer.eos_token_id, "stop")
    assert result["text"] == tokenizer.decode(result["token_ids"][:-1])
    assert "Paris" in result["text"]

    streamed = run("generate", *flags(model=smollm2, **options))
    assert streamed.stdout == result["text"] + "\n"
    assert "tokens/s" in streamed.stderr


def test_no_byte_of_a_stop_string_over_three_tokens_is_printed(smollm2):
    options = {"prompt": "one two three four", "max_tokens": 10}
    [whole] = generate(smollm2, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    stop = tokenizer.decode(whole["token_ids"][2:5])[1:]
    expected = whole["text"][: whole["text"].index(stop)]

    assert run("generate", *flags(model=smollm2, stop=stop, **options)).stdout == expected + "\n"
    [stopped] = generate(smollm2, stop=stop, **options)
    assert (stopped["text"], stopped["finish_reason"]) == (expected, "stop")


def test_every_kind_of_line_runs_as_a_batch_in_input_order(smollm2, tmp_path):
    rows = [
        {"prompt": "Once upon a time", "id": 7},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]},
        {"prompt_ids": [504, 3575]},
    ]
    path = write_json_lines(tmp_path / "batch.jsonl", rows)
    # The chat reply ends first.
    assert generate(smollm2, input=path, max_tokens=16) == [
        {"id": 7} | generate(smollm2, prompt="Once upon a time", max_tokens=16)[0],
        *generate(smollm2, prompt=QUESTION, chat=True, max_tokens=16),
        *generate(smollm2, prompt_ids=[504, 3575], max_tokens=16),
    ]


def test_standard_input_reads_like_the_flag_however_it_was_saved(smollm2):
    arguments = flags(model=smollm2, json=True, max_tokens=1, ranks=2)
    piped = run("generate", *arguments, stdin="\ufeffun café\r\ndeux\r\n")
    assert [without_counts(json.loads(piped.stdout))] == generate(
        smollm2, prompt="un café\ndeux", max_tokens=1
    )


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"prompt_ids": [1]}\r\n\r\n  \r\n{"prompt_ids": [2, 3]}\r\n\r\n',
        '{"prompt_ids": [1]}\r{"prompt_ids": [2, 3], "prompt": null}',
    ],
)
def test_a_batch_file_as_people_save_it_reads_like_a_clean_one(tiny_model, tmp_path, text):
    path = tmp_path / "batch.jsonl"
    path.write_bytes(text.encode())
    results = generate(tiny_model("llama"), input=path, max_tokens=1)
    assert [result["prompt_ids"] for result in results] == [[1], [2, 3]]


def test_without_a_tokenizer_the_reply_is_ids(tiny_model):
    options = {"prompt_ids": [1, 2], "max_tokens": 3}
    [result] = generate(tiny_model("llama"), **options)
    printed = run("generate", *flags(model=tiny_model("llama"), **options)).stdout
    assert printed == ",".join(map(str, result["token_ids"])) + "\n"


def test_filling_the_context_finishes_with_length(tiny_model):
    prompt = tiny_models.prompt_ids(tiny_configs.CONTEXT - 2)
    [result] = generate(tiny_model("gpt2"), prompt_ids=prompt, max_tokens=1000)
    assert (len(result["token_ids"]), result["finish_reason"]) == (2, "length")


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt_ids": [1, 211]}, "token id 211 is out of range"),
        ({"prompt_ids": [1, -1]}, "--prompt-ids"),
        ({"prompt_ids": [1] * 512}, "context of 512"),
        ({"prompt": "text"}, "tokenizer.json"),
        ({"prompt_ids": [1], "stop": "text"}, "tokenizer.json"),
        ({"prompt_ids": [1], "prompt": "text"}, "only one of"),
        ({"prompt_ids": [1], "top_p": 1.5}, "--top-p"),
        ({"input": "missing.jsonl"}, "missing.jsonl"),
        ({"prompt_ids": [1], "output": "out.jsonl"}, "give --input too"),
        ({"input": "in.jsonl", "resume": True}, "--resume needs --output"),
    ],
)
def test_a_bad_request_gets_one_message(tiny_model, ranks, options, words):
    assert words in refusal(*flags(model=tiny_model("llama"), ranks=ranks, **options))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt_ids": [1', "JSON"),
        ("[1, 2]", "must be an object"),
        ("{", "JSON Lines"),
        ('{"text": "a"}', '"prompt"'),
        ('{"prompt_ids": [1.5]}', "whole number"),
        ('{"prompt_ids": [4294967297]}', "whole number"),
        ('{"prompt_ids": [999]}', "out of range"),
        ('{"prompt_ids": []}', "empty"),
        ('{"prompt_ids": [1], "temperature": -1}', "temperature is -1"),
    ],
)
def test_a_bad_line_is_named(tiny_model, tmp_path, line, words):
    path = tmp_path / "batch.jsonl"
    path.write_text(f'{{"prompt_ids": [1]}}\n\n{line}\n')
    message = refusal(*flags(model=tiny_model("llama"), input=path))
    assert f"{path}:3" in message
    assert words in message


@pytest.mark.parametrize("letters", [150_000, 20_000_000])
def test_very_many_letters_are_refused_for_the_context(gpt2, letters):
    message = refusal(*flags(model=gpt2, ranks=2), stdin="a" * letters, timeout_s=60)
    assert "context of 1024 is too short" in message


def test_weights_that_are_not_numbers_are_reported(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")

    def spoil(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight"][0, 0] = float("nan")
        return tensors

    tiny_models.edit_tensors(model, spoil)
    assert "not finite" in refusal(*flags(model=model, prompt_ids=[1, 2], ranks=2))


def test_prompt_ids_get_past_a_damaged_tokenizer(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    expected = generate(model, prompt_ids=[1], max_tokens=2)
    (model / "tokenizer.json").write_text("{")
    assert generate(model, prompt_ids=[1], max_tokens=2) == expected
    assert "tokenizer.json" in refusal(*flags(model=model, prompt="text"))


def test_a_batch_in_plain_text_has_a_heading_for_each_reply(smollm2):
    lines = '{"prompt": "one two three"}\n{"prompt": "red green"}\n'
    arguments = flags(model=smollm2, input="-", max_tokens=3)
    rows = run("generate", *arguments, "--json", stdin=lines).stdout.splitlines()
    first, second = (json.loads(row)["text"] for row in rows)
    printed = run("generate", *arguments, stdin=lines).stdout
    assert printed == f"==> 1 <==\n{first}\n==> 2 <==\n{second}\n"
