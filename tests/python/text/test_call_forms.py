"""Templates in the manner of SmolLM3, Granite 3, OLMo 3 and Ministral 3: their prompts, and their
models' thoughts and calls. The templates here are our own."""

import json

import pytest
from transformers import AutoTokenizer

import served_models
import text_support
from program import flags, run
from text_support import ask

TURNS = "{%% for m in messages %%}{{ m.role }}:{{ m.content }}%s|{%% endfor %%}assistant:"
CALLS = "{%% for c in m.tool_calls or [] %%}{%% set f = c.function %%}%s{%% endfor %%}"
KEYWORDS = (
    "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
    "{{ '' if loop.last else ', ' }}{% endfor %})\n"
)
PYTHON = "{% if m.tool_calls %}<function_calls>" + CALLS % KEYWORDS + "</function_calls>{% endif %}"
# A template, and a reply with a thought and two calls.
FORMS = {
    "asks for tags": (
        'Use <think>, then <tool_call>{"name": N, "arguments": A}</tool_call>' + TURNS % "",
        '<think>Hm.</think><tool_call>\n{"name": "note", "arguments": {"text": "a, b)", "n": 2}}\n'
        '</tool_call>\n<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>',
    ),
    "asks for a list": (
        "Use <think>, then <|tool_call|> and a list" + TURNS % "",
        '<think>Hm.</think><|tool_call|>[{"name": "note", "arguments": {"text": "a, b)", "n": 2}}, '
        '{"name": "wait", "arguments": {}}]',
    ),
    "python": (
        "Use <think>" + TURNS % PYTHON,
        '<think>Hm.</think><function_calls>note(text="a, b)", n=2)\nwait()</function_calls>',
    ),
    "brackets": (
        "Use [THINK]"
        + TURNS % (CALLS % "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        '[THINK]Hm.[/THINK][TOOL_CALLS]note[ARGS]{"text": "a, b)", "n": 2}[TOOL_CALLS]wait[ARGS]{}',
    ),
}
NOTE = {
    "type": "object",
    "required": ["n"],
    "additionalProperties": False,
    "properties": {
        "text": {"type": "string", "maxLength": 8},
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
}
SCHEMAS = {"note": NOTE, "wait": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
QUESTION = {"role": "user", "content": "q"}
REQUEST = {"messages": [QUESTION], "tools": TOOLS}


def save(folder, form):
    tokenizer = text_support.qwen_style()
    tokenizer.add_special_tokens(["<|tool_call|>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.jinja").write_text("{{ tools | tojson }}" + FORMS[form][0])
    return tokenizer


def sample(folder, tokenizer, requests):
    eos = tokenizer.token_to_id("<|im_end|>")
    common = {"action": "sample", "eos_ids": [eos], "vocab_size": tokenizer.get_vocab_size()}
    common |= {"wanted": [], "favoured": [eos]} | REQUEST
    return ask(folder, [common | request for request in requests])


def calls_of(reply):
    return [(call["name"], json.loads(call["arguments"])) for call in reply["calls"]]


@pytest.mark.parametrize("form", FORMS)
def test_the_template_gets_the_tools_and_earlier_calls_stay(form, tmp_path):
    save(tmp_path, form)
    call = {"id": "a", "type": "function", "function": {"name": "note", "arguments": {"n": 7}}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    later = [QUESTION, called, {"role": "tool", "tool_call_id": "a", "content": "done"}]
    request = REQUEST | {"action": "prompt"}
    first, second = ask(tmp_path, [request, request | {"messages": later}])
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert first == theirs.apply_chat_template([QUESTION], tools=TOOLS, tokenize=False)
    assert second.startswith(first)
    turn, rest = second.removeprefix(first).split("|tool:")
    [reply] = ask(tmp_path, [REQUEST | {"action": "parse", "reply": turn}])
    assert (calls_of(reply), rest) == ([("note", {"n": 7})], "done|assistant:")


@pytest.mark.parametrize("form", FORMS)
def test_a_reply_in_its_own_form_is_allowed_and_comes_back_in_parts(form, tmp_path):
    tokenizer = save(tmp_path, form)
    wanted = tokenizer.encode(FORMS[form][1] + "<|im_end|>").ids
    choices = [{"wanted": wanted, "tool_choice": choice} for choice in ("auto", "required")]
    for reply in sample(tmp_path, tokenizer, choices):
        assert (reply["ids"], reply["reasoning"], reply["content"]) == (wanted, "Hm.", "")
        assert calls_of(reply) == [("note", {"text": "a, b)", "n": 2}), ("wait", {})]


@pytest.mark.parametrize("form", ["asks for a list", "python"])
def test_a_random_models_calls_fit_their_tools(form, tmp_path):
    tokenizer = save(tmp_path, form)
    begun = FORMS[form][1].split("note")[0] + ("note(" if form == "python" else 'note"')
    starts = {"required": begun.split("</think>")[0] + "</think>", "auto": begun}
    requests = [
        {"seed": seed, "tool_choice": choice, "wanted": tokenizer.encode(start).ids}
        for seed in range(20)
        for choice, start in starts.items()
    ]
    for reply in sample(tmp_path, tokenizer, requests):
        assert reply["calls"], reply
        for name, arguments in calls_of(reply):
            assert arguments.keys() <= SCHEMAS[name]["properties"].keys()
            assert name == "wait" or arguments["n"] in range(10)
            assert len(arguments.get("text", "")) <= 8
            assert set(arguments.get("flags", [])) <= {True, False}


def test_python_that_names_no_tool_stays_content(tmp_path):
    save(tmp_path, "python")
    texts = ["See <function_calls>nod(n=1)</function_calls>", "<function_calls>wait()"]
    texts.append(texts[1] + "</function_calls> wait()")
    stray, unclosed, followed = ask(
        tmp_path, [REQUEST | {"action": "parse", "reply": text} for text in texts]
    )
    assert (stray["content"], stray["calls"]) == (texts[0], [])
    assert calls_of(unclosed) == calls_of(followed) == [("wait", {})]
    assert followed["content"].strip() == "wait()"


def test_tools_go_into_a_system_message_that_has_a_field_for_them(tmp_path):
    tokenizer = save(tmp_path, "asks for a list")
    field = "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(TURNS % field)
    call = {"id": "a", "type": "function", "function": {"name": "wait", "arguments": {}}}
    later = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
    listed = '<|tool_call|>[{"name": "wait", "arguments": {}}]<|/tool_call|>'
    functions = json.dumps([tool["function"] for tool in TOOLS])
    assert ask(tmp_path, [REQUEST | {"action": "prompt", "messages": later}]) == [
        f"system:<|tool|>{functions}<|/tool|>|user:q|assistant:{listed}|assistant:"
    ]
    wanted = tokenizer.encode(listed + "<|im_end|>").ids
    choices = [{"wanted": wanted, "tool_choice": choice} for choice in ("auto", "required")]
    for reply in sample(tmp_path, tokenizer, choices):
        assert (reply["ids"], reply["content"], calls_of(reply)) == (wanted, "", [("wait", {})])


def test_tags_around_a_response_are_dropped_where_the_template_asks_for_them(tmp_path):
    save(tmp_path, "asks for a list")
    texts = ["<think>Hm.</think>\n<response>A <response>\n</response>", "Say <response></response>"]
    requests = [REQUEST | {"action": "parse", "reply": text} for text in texts]
    kept = ["<response>A <response>\n</response>", texts[1]]
    assert [reply["content"] for reply in ask(tmp_path, requests)] == kept
    (tmp_path / "chat_template.jinja").write_text("<think> <response></response>" + TURNS % "")
    assert [reply["content"] for reply in ask(tmp_path, requests)] == ["A <response>", texts[1]]


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(tmp_path):
    save(tmp_path, "python")
    (tmp_path / "chat_template.jinja").write_text(
        "{% if enable_thinking and reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
        "{{ raise_exception('No') }}{% endif %}{{ reasoning_effort }}"
    )
    nearest = {"none": "none", "minimal": "low", "low": "low", "high": "xhigh", "max": "xhigh"}
    request = {"action": "prompt", "messages": [QUESTION]}
    prompts = ask(tmp_path, [request | {"reasoning_effort": effort} for effort in nearest])
    assert prompts == list(nearest.values())


def test_chat_shows_a_thought_whose_markers_are_control_tokens(tmp_path):
    script = {"muse": ["[THINK]", "Let me see.", "[/THINK]", "The ranks."]}
    served_models.save_scripted(tmp_path, script, markers=["[THINK]", "[/THINK]"])
    turns = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text("Use [THINK]" + turns + "<muse>")
    result = run("chat", *flags(model=tmp_path, temperature=0), stdin="Who?\n")
    assert result.stdout == "<think>\nLet me see.\n</think>\n\nThe ranks.\n"
