"""Each kind of row gives the tokens that transformers' tokenizer does, as --dry-run shows."""

import csv
import json
import random
import sys

import pytest
from transformers import AutoTokenizer

from data_support import (
    CONFIG,
    IGNORED,
    assistant,
    dry_run,
    model_folder,
    refusal,
    token_row,
    token_rows,
    user,
)
from program import ROOT, SHARDLM, flags, run, write_json_lines
from small_runs import write_model
from text_support import CORPUS

STYLES = ["llama3", "qwen", "sentencepiece"]
TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}
{{- m.tool_calls | tojson if 'tool_calls' in m }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("chat"), "qwen", TEMPLATE)


@pytest.fixture
def config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize("style", STYLES)
def test_text_gets_one_bos_and_one_eos_which_is_learned(style, tmp_path):
    model = model_folder(tmp_path, style)
    tokenizer = AutoTokenizer.from_pretrained(model)
    bos, eos = tokenizer.bos_token or "", tokenizer.eos_token
    texts = [*CORPUS, ""]
    rows = token_rows(model, tmp_path, [{"text": text} for text in [*texts, f"{bos}The{eos}"]])
    for text, row in zip([*texts, "The"], rows, strict=True):
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        assert row == token_row(ids, [True] * len(ids))


@pytest.mark.parametrize("style", STYLES)
def test_a_completion_is_learned_with_the_space_that_joins_its_first_word(style, tmp_path):
    model = model_folder(tmp_path, style)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = [*tokenizer.encode("The ranks add their rows"), tokenizer.eos_token_id]
    prompt = len(tokenizer.encode("The ranks"))
    expected = token_row(ids, [index >= prompt for index in range(len(ids))])
    rows = [
        {"prompt": "The ranks", "completion": " add their rows"},
        {"prompt": "The ranks ", "completion": "add their rows"},
    ]
    assert token_rows(model, tmp_path, rows) == [expected, expected]


def test_ids_need_no_tokenizer_and_lose_only_their_padding(config_alone):
    rows = [
        {"input_ids": [5, 6, 7], "labels": None},
        {"input_ids": [0, 5, 6, 0], "labels": [0, 5, 9, 0], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": [1, 2, 3, 4, 5], "labels": [IGNORED] * 4 + [5]},
    ]
    data = write_json_lines(config_alone / "d.jsonl", rows)
    result = dry_run(config_alone, data, eval_data=data, max_length=4, batch_size=2)
    totals = {"rows": 3, "tokens": 9, "targets": 3, "cut_rows": 1, "rows_without_targets": 1}
    totals["data"] = [
        {"input_ids": [5, 6, 7], "labels": [IGNORED, 6, 7]},
        {"input_ids": [5, 6], "labels": [IGNORED, 9]},
        {"input_ids": [1, 2, 3, 4], "labels": [IGNORED] * 4},
    ]
    assert result == {"max_length": 4, "steps_per_epoch": 1, **totals, "eval": totals}
    assert "5⟦ 6 7⟧" in run("train", *flags(model=config_alone, data=data, dry_run=True)).stdout


def test_every_form_of_a_conversation_gives_the_same_row_in_json_and_csv(chat_model, tmp_path):
    messages = [{"role": "system", "content": "S"}, user("a"), assistant("b")]
    messages += [user('c,\n\n"é"'), assistant("d")]
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": speakers[m["role"]], "value": m["content"]} for m in messages]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    alpaca = {"instruction": "c,", "input": '"é"', "output": "d", "history": [["a", "b"]]}
    rows = [
        {"messages": messages},
        {"messages": [m | {"tool_calls": None} for m in parts], "prompt": "a", "id": 7},
        {"conversations": sharegpt},
        {"conversations": sharegpt[1:], "system": "S"},
        {"prompt": messages[:2], "completion": messages[2:]},
        alpaca | {"system": "S", "text": "ignored"},
    ]
    actual = token_rows(chat_model, tmp_path, rows)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    assert actual[0]["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    assert actual == [actual[0]] * len(rows)

    array = tmp_path / "d.json"
    array.write_text(json.dumps(rows, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert dry_run(chat_model, array)["data"] == actual
    for delimiter in ",;\t":
        with (tmp_path / "d.csv").open("w", encoding="utf-8-sig", newline="") as file:
            columns = ["", *sorted({key for row in rows for key in row})]
            writer = csv.DictWriter(file, columns, delimiter=delimiter)
            writer.writeheader()
            for index, row in enumerate(rows):
                lists = {key: json.dumps(item) for key, item in row.items() if type(item) is list}
                writer.writerow(row | lists | {"": index})
        assert dry_run(chat_model, tmp_path / "d.csv")["data"] == actual


def test_sharegpt_function_calls_become_tool_calls(chat_model, tmp_path):
    call, tools = {"name": "add", "arguments": {"a": 1}}, [{"name": "add"}]
    turns = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "1")]
    called = assistant("", tool_calls=[{"type": "function", "function": call}])
    rows = [
        {"conversations": [{"from": f, "value": v} for f, v in turns], "tools": json.dumps(tools)},
        {"messages": [user("a"), called, {"role": "tool", "content": "1"}], "tools": tools},
    ]
    sharegpt, plain = token_rows(chat_model, tmp_path, rows)
    assert sharegpt == plain


def test_alpaca_on_a_model_with_no_template_is_a_prompt_and_a_completion(gpt2, tmp_path):
    rows = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {
            "prompt": "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n",
            "completion": "3",
        },
        {"instruction": "Greet.", "input": "", "output": "Hi"},
        {"prompt": "### Instruction:\nGreet.\n\n### Response:\n", "completion": "Hi"},
    ]
    actual = token_rows(gpt2, tmp_path, rows)
    assert actual[0::2] == actual[1::2]
    learned = [label for label in actual[0]["labels"] if label != IGNORED]
    assert AutoTokenizer.from_pretrained(gpt2).decode(learned) == "3<|endoftext|>"


@pytest.mark.parametrize("style", STYLES)
def test_a_book_is_trained_on_whole(style, tmp_path):
    model = model_folder(tmp_path, style)
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "\n".join(random.Random(0).choices(CORPUS, k=500)).rstrip()
    book = tmp_path / "book.txt"
    book.write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    bos = tokenizer.encode("")
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    for max_length in 100, 4096:
        step = max_length - len(bos)
        windows = [bos + ids[start : start + step] for start in range(0, len(ids), step)]
        result = dry_run(model, book, max_length=max_length)
        assert result["data"] == [token_row(window, [True] * len(window)) for window in windows]
        assert result["cut_rows"] == 0


def test_a_huge_row_is_cut_to_its_first_tokens_and_gets_no_eos(chat_model, tmp_path):
    texts = ["a" * 150_000, " ".join(CORPUS) * 100]
    data = write_json_lines(tmp_path / "d.jsonl", [{"text": text} for text in texts])
    result = dry_run(chat_model, data)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    assert [row["input_ids"] for row in result["data"]] == [
        tokenizer.encode(text)[:2048] for text in texts
    ]
    assert result["cut_rows"] == 2


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [1, 512]}, "the token id 512 is outside the model's vocabulary"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "the label -1 is outside"),
        ({"input_ids": [1, 2], "labels": [1]}, '"labels" has 1 items'),
        ({"input_ids": [1, 2.5]}, "input_ids[1] must be a whole number"),
        ({"input_ids": []}, '"input_ids" has no tokens'),
        ({"prompt": "a", "completion": None}, "a row needs"),
        ({"text": ["a"]}, '"text" must be a string'),
        ({"messages": []}, '"messages" has no messages'),
        ({"messages": [user("a")] * 10_001}, "this row has more than 10000 messages"),
        ({"messages": ["a"]}, 'messages[0] must have a "role"'),
        ({"messages": [user("a"), assistant(None)]}, "messages[1].content is missing"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0] must be"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(row, words, chat_model, tmp_path):
    data = write_json_lines(tmp_path / "d.jsonl", [{"text": "fine"}, row])
    assert f"d.jsonl:2: {words}" in refusal(chat_model, data)


@pytest.mark.parametrize("name", ["d.txt", "d.csv"])
def test_text_in_another_encoding_is_named_by_its_line(name, chat_model, tmp_path):
    (tmp_path / name).write_text("text\n" + "Some words\n" * 998 + "café\n", encoding="cp1252")
    message = refusal(chat_model, tmp_path / name)
    assert f"{name}:1000: " in message
    assert "not valid UTF-8" in message


def test_a_maximum_length_beyond_the_context_is_refused(config_alone):
    data = write_json_lines(config_alone / "d.jsonl", [{"input_ids": [1, 2]}])
    assert "4096, the model's context" in refusal(config_alone, data, max_length=4097)


def test_a_dry_run_marks_trained_tokens_and_escapes_control_characters(smollm2, tmp_path):
    rows = [{"prompt": "Say \x1b[2J\x9b⟦:\n", "completion": "😀 done"}]
    data = write_json_lines(tmp_path / "d.jsonl", rows)
    shown = run("train", *flags(model=smollm2, data=data, dry_run=True)).stdout
    assert "Say \\x1b[2J\\u009b\\u27e6:\\n\n⟦😀 done<|im_end|>⟧\n" in shown
    assert shown.split()[-5:] == ["Steps", "in", "an", "epoch", "1"]


def test_the_examples_are_ready_to_train_on(smollm2):
    examples = ROOT / "examples"
    result = dry_run(smollm2, examples / "chats.jsonl", eval_data=examples / "chats_eval.jsonl")
    for totals, rows in (result, 64), (result["eval"], 8):
        assert (totals["rows"], totals["cut_rows"], totals["rows_without_targets"]) == (rows, 0, 0)


@pytest.mark.parametrize("column", ["prompt", "completion"])
def test_messages_in_pythons_notation_are_refused_but_other_lists_are_text(
    chat_model, tmp_path, column
):
    def table(cell):
        with (tmp_path / "d.csv").open("w", newline="") as file:
            row = {"prompt": "a", "completion": "b", column: cell}
            csv.writer(file).writerows([row.keys(), row.values()])
        return tmp_path / "d.csv"

    assert f'd.csv:2: "{column}" is a list' in refusal(chat_model, table([user("Hi")]))
    assert dry_run(chat_model, table([{"name": "Ann", "role": "cook"}]))["rows"] == 1


@pytest.mark.parametrize(("end", "is_endless"), [("'<|im_end|>'", True), ("eos_token", False)])
def test_a_template_whose_replies_lack_the_eos_gets_a_notice(gpt2, tmp_path, end, is_endless):
    template = tmp_path / "chatml.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{{ " + end + " if m.role == 'assistant' else '<|im_end|>' }}\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    data = write_json_lines(tmp_path / "d.jsonl", [{"messages": [user("a"), assistant("b")]}])
    result = run("train", *flags(model=gpt2, data=data, chat_template=template, dry_run=True))
    assert result.returncode == 0, result.stderr
    assert ("will not stop" in result.stderr) == is_endless


def test_a_dry_runs_memory_does_not_grow_with_the_file(small_run):
    # A child starts with its parent's peak, so a small process stands between.
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def peak_mb(rows):
        row = json.dumps({"input_ids": [7] * 2000, "notes": "x" * 10000})
        small_run.data.write_text(f"{row}\n" * rows)
        arguments = small_run.arguments(model=model, dry_run=True, json=True)
        result = run("-c", measure, SHARDLM, *arguments, program=sys.executable)
        assert result.returncode == 0, result.stderr
        return int(result.stdout) / 1024

    model = write_model(small_run.model.with_name("long"), max_position_embeddings=2048)
    # The larger file has 24 MB more, and 12 MB more of ids.
    assert peak_mb(2000) < peak_mb(500) + 4
