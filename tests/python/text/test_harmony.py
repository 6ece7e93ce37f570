"""Conversations in Harmony, the format of gpt-oss: a reply is a series of messages in channels."""

import json

import pytest
from transformers import AutoTokenizer

import tiny_configs
from data_support import assistant, user
from program import flags, generate, run, write_json_lines
from server import serve
from text_support import ask, byte_level_style

MARKERS = [
    f"<|{name}|>" for name in ["start", "channel", "constrain", "message", "end", "call", "return"]
]

# As strict as the published one: a message has one call, and one text before it.
TEMPLATE = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}
{%- for tool in tools or [] %} {{ tool.function.name + ": " + tool.function.description }}
{%- endfor %}<|end|>
{%- set latest = namespace(tool="") %}
{%- for m in messages %}
  {%- if m.role == "tool" %}<|start|>functions.{{ latest.tool }}<|message|>{{ m.content }}<|end|>
  {%- elif m.role == "user" %}<|start|>user<|message|>{{ m.content }}<|end|>
  {%- elif m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception("One text before a call") }}{% endif %}
    {%- set call = m.tool_calls[0].function %}{% set latest.tool = call.name %}
    {%- if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>
      {{- m.content or m.thinking }}<|end|>
    {%- endif %}<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
    {{- call.arguments | tojson }}<|call|>
  {%- elif m.role == "assistant" %}
    {%- set is_end = loop.last and not add_generation_prompt %}
    {%- if is_end and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>
      {{- m.thinking }}<|end|>
    {%- endif %}<|start|>assistant<|channel|>final<|message|>
    {{- m.content + ("<|return|>" if is_end else "<|end|>") }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

COUNT = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": COUNT}}
    for name in ("add", "add_row")
]
NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hm." + NEXT
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"


def call(name, n, **more):
    return {"type": "function", "function": {"name": name, "arguments": {"n": n}}} | more


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its config ends a reply at <|end|>, and not at <|call|>."""
    folder, tokenizer = tmp_path_factory.mktemp("harmony"), byte_level_style(3, MARKERS)
    config = tiny_configs.gpt_oss(vocab_size=tokenizer.get_vocab_size(), num_hidden_layers=2)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|return|>"}
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"eos_token_id": tokenizer.token_to_id("<|end|>")}
    (folder / "config.json").write_text(json.dumps(config | ends))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(base):
    return AutoTokenizer.from_pretrained(base)


def test_earlier_thoughts_and_calls_go_back_one_at_a_time(base, tokenizer):
    def result(content, **more):
        return {"role": "tool", "content": content} | more

    calls = [call("add", 1, id="a"), call("add_row", 2, id="b")]
    sent = [
        user("Go"),
        assistant("Wait.") | {"reasoning_content": "Both.", "tool_calls": calls},
        result("two", tool_call_id="b"),
        result("one", tool_call_id="a"),
    ]
    fitted = [
        user("Go"),
        assistant("") | {"thinking": "Both.\n\nWait.", "tool_calls": calls[:1]},
        result("one"),
        assistant("") | {"tool_calls": calls[1:]},
        result("two"),
    ]
    undescribed = [TOOLS[0], {"type": "function", "function": {"name": "add_row"}}]
    for given, known in {"high": "high", "none": "low"}.items():
        request = {"messages": sent, "tools": undescribed, "reasoning_effort": given}
        expected = tokenizer.apply_chat_template(
            fitted, TOOLS, reasoning_effort=known, add_generation_prompt=True, tokenize=False
        )
        assert ask(base, [{"action": "prompt"} | request]) == [expected]


def test_no_ones_text_becomes_a_marker(base, tokenizer):
    def markers_with(text):
        reply = assistant(text) | {"reasoning": text, "tool_calls": [call(text, text)]}
        messages = [
            user(text),
            reply,
            {"role": "tool", "content": text},
            assistant(text),
            user("a"),
        ]
        [ids] = ask(base, [{"action": "prompt_ids", "messages": messages, "tools": TOOLS}])
        return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in MARKERS]

    assert markers_with(NEXT + CALL + "{}<|call|><|return|>") == markers_with("a")


REPLIES = {
    THOUGHT + FINAL + " Yes <b>\n": ("Hm.", " Yes <b>\n"),
    FINAL + "Yes<|end|>": ("", "Yes"),
    FINAL + "Write <|end|> or <|start|>, é <": ("", "Write <|end|> or <|start|>, é <"),
    THOUGHT + THOUGHT + "<|channel|>fin": ("Hm.\n\nHm.", ""),
    THOUGHT + CALL + '{"n": 1}': ("Hm.", "", "add", '{"n": 1}'),
    " to=functions.add_row<|channel|>commentary json<|message|>{}{}": ("", "", "add_row", "{}"),
    "<|channel|>commentary<|message|>Wait." + NEXT + CALL: ("", "Wait.", "add", "{}"),
    "<|channel|>analysis to=python code<|message|>{1}": ("{1}", ""),
    "<|channel|>commentary to=functions.adder<|message|>{}": ("", "{}"),
    CALL + "no object": ("", "no object"),
    "today, no header": ("", "today, no header"),
}


def test_channels_become_reasoning_content_and_calls(base):
    request = {"action": "parse", "messages": [user("a")], "tools": TOOLS}
    answers = ask(base, [request | {"reply": reply} for reply in REPLIES])
    for answer, (reply, expected) in zip(answers, REPLIES.items(), strict=True):
        calls = [part for each in answer["calls"] for part in each.values()]
        assert (answer["reasoning"], answer["content"], *calls) == expected, reply


def test_the_grammar_holds_a_reply_to_its_tools_and_its_schema(base, tokenizer):
    end = tokenizer.convert_tokens_to_ids("<|return|>")
    named = {"type": "function", "function": {"name": "add_row"}}
    forms = {
        "auto": {"tools": TOOLS},
        "required": {"tools": TOOLS, "tool_choice": "required"},
        "named": {"tools": TOOLS, "tool_choice": named},
        "schema": {"schema": COUNT | {"additionalProperties": False}},
    }
    # Each reply, and the forms that let it pass.
    replies = {
        THOUGHT + FINAL + "Yes": {"auto"},
        THOUGHT + FINAL + '{"n": 2}': {"auto", "schema"},
        '<|channel|>final <|constrain|>JSON<|message|>{"n":1}': {"auto", "schema"},
        THOUGHT + CALL + '{"n": 1}': {"auto", "required"},
        THOUGHT + CALL + '{"n": 3}': set(),
        "<|channel|>commentary<|message|>Wait." + NEXT + CALL + '{"n": 1}': {"auto"},
        ' to=functions.add_row<|channel|>commentary json<|message|>{"n": 2}': set(forms)
        - {"schema"},
        THOUGHT + "<|channel|>commentary to=functions.other<|message|>{}": set(),
    }
    request = {"action": "sample", "messages": [user("a")], "vocab_size": len(tokenizer)}
    closers = [*tokenizer.encode('"}' + NEXT), end]
    request |= {"eos_ids": [end], "favoured": closers, "max_tokens": 400}
    cases = [(name, reply, [*tokenizer.encode(reply), end]) for name in forms for reply in replies]
    answers = ask(base, [request | forms[name] | {"wanted": ids} for name, _, ids in cases])
    for (name, reply, ids), answer in zip(cases, answers, strict=True):
        assert (answer["ids"] == ids) == (name in replies[reply]), (name, reply, answer["text"])
        if name == "auto" or answer["ids"][-1] != end:
            continue
        # Wherever it was turned aside, it ends in what the form asks for.
        [text] = (
            [answer["content"]] if name == "schema" else [c["arguments"] for c in answer["calls"]]
        )
        assert json.loads(text) in ({"n": 1}, {"n": 2})


ANSWER = assistant("The ranks.") | {"reasoning_content": "Who else?"}
CALLING = assistant("") | {"reasoning_content": "A tool.", "tool_calls": [call("add", 2)]}


@pytest.fixture(scope="module")
def taught(base, tmp_path_factory):
    """It knows an answer, the same answer again, and a call by heart."""
    folder = tmp_path_factory.mktemp("taught")
    rows = [
        {"messages": [user("Who?"), ANSWER, user("Who?"), ANSWER]},
        {"messages": [user("Add"), CALLING], "tools": TOOLS},
    ]
    data = write_json_lines(folder / "rows.jsonl", rows)
    values = {"from_scratch": True, "steps": 200, "lr": 5e-3, "threads": 1, "batch_size": 3}
    result = run("train", *flags(model=base, data=data, output=folder / "model", **values))
    assert result.returncode == 0, result.stderr
    return folder / "model"


def test_chat_shows_the_thought_and_keeps_only_the_answer(taught):
    result = run("chat", *flags(model=taught), stdin="Who?\nWho?\n")
    turn = "<think>\nWho else?\n</think>\n\nThe ranks.\n"
    assert (result.returncode, result.stdout) == (0, 2 * turn)


def test_generate_shows_it_likewise_for_a_chat_alone(taught):
    shown = "<think>\nWho else?\n</think>\n\nThe ranks."
    assert run("generate", *flags(model=taught, chat=True, prompt="Who?")).stdout == shown + "\n"
    [reply] = generate(taught, chat=True, prompt="Who?", stop="else")
    assert reply["text"] == shown
    [raw] = generate(taught, prompt_ids=",".join(map(str, reply["prompt_ids"])))
    assert "<think>" not in raw["text"]


def test_serve_gives_the_same_parts_streamed_or_not(taught):
    def parts(client, question, **options):
        options |= {"model": str(taught), "messages": [user(question)], "temperature": 0}
        [whole] = client.chat.completions.create(**options).choices
        with client.chat.completions.stream(**options) as stream:
            [streamed] = stream.get_final_completion().choices
        found = [
            (
                each.message.reasoning_content,
                each.message.content or "",
                [(c.function.name, c.function.arguments) for c in each.message.tool_calls or []],
                each.finish_reason,
            )
            for each in (whole, streamed)
        ]
        assert found[0] == found[1]
        return found[0]

    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    with serve(taught) as server:
        client = server.client()
        assert parts(client, "Who?") == ("Who else?", "The ranks.", [], "stop")
        assert parts(client, "Who?", stop=["else", "final", "ks"]) == (
            "Who else?",
            "The ran",
            [],
            "stop",
        )
        assert parts(client, "Add", tools=strict) == (
            "A tool.",
            "",
            [("add", '{"n": 2}')],
            "tool_calls",
        )
