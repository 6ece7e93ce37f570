"""The loss falls on a conversation's replies: the tokens that transformers finds with marks."""

import random
import re

import pytest
from transformers import AutoTokenizer

from data_support import IGNORED, assistant, model_folder, refusal, token_row, token_rows, user
from program import write_json_lines

# « and » stand for the generation marks.
TEMPLATES = {
    "chatml": (
        "qwen",
        """{% for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.role == 'assistant' %}«{{ m.content }}
{{- m.tool_calls | tojson if m.tool_calls }}<|im_end|>»
{%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}""",
    ),
    # As Qwen3: only replies after the last question keep their reasoning; the last gets a block.
    "reasoning": (
        "qwen",
        """{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- set state = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
  {%- if m.role == 'assistant' %}«
    {%- set parts = m.content.split('</think>') %}
    {%- set thought = parts[0].replace('<think>', '').strip() if parts | length > 1 else '' %}
    {%- if loop.index > state.question and (thought or loop.last) %}
      {{- '<think>\n' + thought + '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') }}
    {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>»
  {%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}""",
    ),
    # Its generation prompt opens a block that no reply has.
    "forced thinking": (
        "llama3",
        """{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ '\n' }}
{%- if m.role == 'assistant' %}«{{ m.content.split('</think>')[-1] | trim }}
{{- m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}»
{%- else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}[assistant]{{ '\n<think>\n' }}{% endif %}""",
    ),
    # As Mistral: no generation prompt, and the tools and rules move to the last question.
    "moving preamble": (
        "sentencepiece",
        """{{ bos_token }}{% set state = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}[Q]
    {%- if loop.index == state.question %}{{ tools | tojson if tools }}
      {{- messages[0].content if messages[0].role == 'system' }}
    {%- endif %} {{ m.content | trim }}[/Q]
  {%- elif m.role == 'tool' %}[R]{{ {'result': m.content} | tojson }}[/R]
  {%- elif m.tool_calls %}«[C]{{ m.tool_calls | tojson }}{{ eos_token }}»
  {%- elif m.role == 'assistant' %}« {{ m.content | trim }}{{ eos_token }}»{% endif %}
{%- endfor %}""",
    ),
    "no special tokens": (
        "llama3",
        """{% for m in messages %}{{ m.role | upper }}:
{%- if m.role == 'assistant' %}« {{ m.content }}
{{- m.tool_calls | tojson if m.tool_calls }}{{ '\n' }}»
{%- else %} {{ m.content + '\n' }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}""",
    ),
}

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
RESULT = {"role": "tool", "content": "3"}
SYSTEM = {"role": "system", "content": "The answer is the same."}
THOUGHT = "<think>\nThe ranks add\n</think>\n\n"
CONVERSATIONS = [
    [user("the answer"), assistant("the answer")],
    [SYSTEM, user("assistant"), assistant("assistant"), user("a"), assistant("a")],
    [user(" Why? \n"), assistant("\n 你好 😀 \n"), user("So?"), assistant(""), user("Well?")],
    [user("One"), assistant(THOUGHT + "So."), user("Two"), assistant(THOUGHT + "< that")],
    [user("One"), assistant("First."), assistant("Second."), user("Two"), assistant("Third.")],
    [user("Hi \ufdd00\ufdd0"), assistant("USER: Bye\nASSISTANT: no"), user("Bye"), assistant("no")],
    [user("Add"), assistant("", tool_calls=[CALL, CALL]), RESULT, RESULT, assistant("It is 3.")],
    [
        SYSTEM,
        user("Add"),
        assistant("", tool_calls=[CALL]),
        RESULT,
        assistant(THOUGHT + "Again.", tool_calls=[CALL]),
        RESULT,
        assistant("It is 3."),
        user("Thanks"),
        assistant("Any time."),
    ],
]


def random_conversation(seed):
    draw = random.Random(seed)
    words = ["the", " ", "\n", "user", "assistant", "é", "😀", ".", "<", "1"]

    def text():
        return "".join(draw.choices(words, k=draw.randrange(6)))

    messages = [SYSTEM] * draw.randrange(2)
    for _ in range(draw.randrange(1, 4)):
        messages.append(user(text()))
        if draw.random() < 0.3:
            messages += [assistant(text(), tool_calls=[CALL]), RESULT]
        messages.append(assistant(draw.choice(["", THOUGHT]) + text()))
    return messages


def marked(source):
    return source.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def unmarked(source):
    return source.replace("«", "{% if true %}").replace("»", "{% endif %}")


def expected_row(tokenizer, source, row):
    encoded = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        chat_template=marked(source),
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    return token_row(encoded["input_ids"], encoded["assistant_masks"])


def trained_text(tokenizer, row):
    return tokenizer.decode([label for label in row["labels"] if label != IGNORED])


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize("name", ["chatml", "no special tokens"])
def test_masks_match_transformers(name, form, tmp_path):
    style, source = TEMPLATES[name]
    model = model_folder(tmp_path, style, form(source))
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [
        {"messages": messages}
        for messages in CONVERSATIONS + [random_conversation(seed) for seed in range(40)]
    ]
    whole = token_rows(model, tmp_path, rows)
    cut = token_rows(model, tmp_path, rows, max_length=60)
    for row, actual, start in zip(rows, whole, cut, strict=True):
        expected = expected_row(tokenizer, source, row)
        assert trained_text(tokenizer, actual) == trained_text(tokenizer, expected), row
        assert actual == expected
        assert start == {key: values[:60] for key, values in expected.items()}


def expected_replies(tokenizer, source, row):
    """For each reply, the ids of its prompt and its turn, and the labels of its turn alone."""

    def render(messages, **options):
        template = source.replace("«", "{{ '«' }}").replace("»", "{{ '»' }}")
        return tokenizer.apply_chat_template(
            messages, tools=row.get("tools"), chat_template=template, tokenize=False, **options
        )

    messages = row["messages"]
    for index in [index for index, m in enumerate(messages) if m["role"] == "assistant"]:
        prompt = re.sub("[«»]", "", render(messages[:index], add_generation_prompt=True))
        turn = re.findall("«(.*?)»", render(messages[: index + 1]), re.S)[-1]
        encoded = tokenizer(prompt + turn, add_special_tokens=False, return_offsets_mapping=True)
        start = sum(end <= len(prompt) for _, end in encoded.offset_mapping)
        yield encoded.input_ids, encoded.input_ids[start:]


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize("name", ["reasoning", "moving preamble"])
def test_each_reply_is_learned_once_after_the_prompt_of_inference(name, form, tmp_path):
    style, source = TEMPLATES[name]
    model = model_folder(tmp_path, style, form(source))
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [
        {"messages": messages, "tools": TOOLS if RESULT in messages else None}
        for messages in CONVERSATIONS + [random_conversation(seed) for seed in range(40)]
        # Mistral's has no place for text beside a call.
        if name == "reasoning" or not any(m["content"] for m in messages if "tool_calls" in m)
    ]
    expected = [reply for row in rows for reply in expected_replies(tokenizer, source, row)]
    for row in token_rows(model, tmp_path, rows):
        labels = row["labels"]
        while any(label != IGNORED for label in labels):
            ids, turn = expected.pop(0)
            assert row["input_ids"][: len(ids)] == ids
            assert labels[: len(ids)] == [IGNORED] * (len(ids) - len(turn)) + turn
            labels = [IGNORED] * len(ids) + labels[len(ids) :]
    assert expected == []


@pytest.mark.parametrize("form", [marked, unmarked])
def test_a_thought_that_the_prompt_opens_is_learned_though_the_template_strips_it(form, tmp_path):
    model = model_folder(tmp_path, "llama3", form(TEMPLATES["forced thinking"][1]))
    replies = [assistant(THOUGHT + "So."), assistant("So.", thinking="The ranks add")]
    rows = [{"messages": [user("a"), reply]} for reply in [*replies, assistant("So.")]]
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template([user("a")], tokenize=False, add_generation_prompt=True)
    thoughts = ["The ranks add", "The ranks add", ""]
    for row, thought in zip(token_rows(model, tmp_path, rows), thoughts, strict=True):
        turn = f"{thought}\n</think>\n\nSo.<|eot_id|>"
        assert tokenizer.decode(row["input_ids"]) == prompt + turn
        assert trained_text(tokenizer, row).lstrip() == turn.lstrip()


def test_the_default_models_replies_are_learned_through_the_end_of_turn(smollm2, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    messages = [user("Hi"), assistant("Hi there."), user("Bye"), assistant("Bye now.")]
    [row] = token_rows(smollm2, tmp_path, [{"messages": messages}])
    assert row["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    assert trained_text(tokenizer, row) == "Hi there.<|im_end|>Bye now.<|im_end|>"


def test_marks_decide_and_are_taken_through_the_end_of_turn(tmp_path):
    source = """{% for m in messages %}{{ m.role }}:
{%- if loop.last %}«{{ m.content }}»{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"""
    model = model_folder(tmp_path, "qwen", marked(source))
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    [row] = token_rows(model, tmp_path, [{"messages": messages}])
    assert trained_text(AutoTokenizer.from_pretrained(model), row) == "d<|im_end|>"


@pytest.mark.parametrize("form", [marked, unmarked])
def test_replies_in_a_prompt_or_with_no_weight_are_not_learned(form, tmp_path):
    model = model_folder(tmp_path, "qwen", form(TEMPLATES["chatml"][1]))
    rows = [
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]},
        {"messages": [user("a")]},
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    trained = [trained_text(tokenizer, row) for row in token_rows(model, tmp_path, rows)]
    assert trained == ["d<|im_end|>", "d<|im_end|>", ""]


def test_a_template_that_hides_where_a_reply_is_gets_refused(tmp_path):
    source = "{% for m in messages | reverse %}{{ m.content | length }}{{ m.content }}{% endfor %}"
    model = model_folder(tmp_path, "qwen", source)
    data = write_json_lines(tmp_path / "d.jsonl", [{"messages": CONVERSATIONS[1]}])
    assert "d.jsonl:1: cannot tell where the chat template puts" in refusal(model, data)


def test_a_tool_call_that_the_template_drops_is_refused(smollm2, tmp_path):
    data = write_json_lines(tmp_path / "d.jsonl", [{"messages": CONVERSATIONS[-1]}])
    assert "leaves out the tool call of messages[2]" in refusal(smollm2, data)


def test_a_message_that_the_template_drops_is_refused(tmp_path):
    model = model_folder(tmp_path, "qwen", unmarked(TEMPLATES["moving preamble"][1]))
    for messages, words in [
        ([user("a"), SYSTEM, assistant("b")], 'messages[1], whose role is "system"'),
        ([user("a"), assistant("Wait.", tool_calls=[CALL])], "the text of messages[1], beside"),
    ]:
        rows = [{"messages": [user("a"), {"role": "GPT ", "content": "b"}]}, {"messages": messages}]
        message = refusal(model, write_json_lines(tmp_path / "d.jsonl", rows))
        assert f"d.jsonl:2: the chat template leaves out {words}" in message


def test_rows_do_not_change_with_the_date(tmp_path):
    model = model_folder(tmp_path, "qwen", "{{ strftime_now('%d %b %Y %H:%M') }}")
    [row] = token_rows(model, tmp_path, [{"messages": [user("a")]}])
    assert AutoTokenizer.from_pretrained(model).decode(row["input_ids"]) == "01 Jan 2025 00:00"


def test_a_template_file_serves_a_model_with_none_and_overrides_another(tmp_path):
    source = "{{ bos_token }}" + TEMPLATES["no special tokens"][1].replace("»", "{{ eos_token }}»")
    template = tmp_path / "mine.jinja"
    template.write_text("\ufeff" + unmarked(source), newline="\r\n")
    row = {"messages": CONVERSATIONS[1]}
    base = model_folder(tmp_path / "base", "llama3")
    assert "--chat-template FILE" in refusal(base, write_json_lines(tmp_path / "d.jsonl", [row]))

    tokenizer = AutoTokenizer.from_pretrained(base)
    for model in base, model_folder(tmp_path / "chat", "llama3", "{{ messages }}"):
        [actual] = token_rows(model, tmp_path, [row], chat_template=template)
        assert actual == expected_row(tokenizer, source, row)
        assert actual["input_ids"].count(tokenizer.bos_token_id) == 1
