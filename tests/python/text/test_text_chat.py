"""Rendered chat templates are byte-equal to transformers'."""

import json

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from text_support import ask, llama3_style, sentencepiece_style, tokenizer_by_the_file, write_folder

ARGUMENTS = {
    "z": "é<&>'\"\\\n\x01\x7f😀",
    "a": [1, -2.5, 1.0, 1e-7, 1e22, 0.1 + 0.2, 2**63, None, True, [], {}],
    "m": {"y": 1, "x": {"deep": ["er"]}},
}
CALL = {"type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}}
QUESTION = {"role": "user", "content": " \x1fWhy é<, then?\r\n"}
CONVERSATIONS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief. "}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nhm\n</think>\n\nSo. "}, QUESTION],
    [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "42", "name": "look_up"},
        {"role": "assistant", "content": "<think>sure</think> It is 42."},
    ],
    [QUESTION, QUESTION],
]

# Each uses the features of Jinja that one family's templates use.
TEMPLATES = {
    "alternating turns": """{% if messages[0]['role'] == 'system' %}
    {% set rules = messages[0]['content'] %}
    {% set turns = messages[1:] %}
{% else %}
    {% set turns = messages %}
{% endif %}
{{ bos_token }}
{% for turn in turns | selectattr('role', 'in', ['user', 'assistant']) %}
    {% if (turn.role == 'user') != (loop.index0 % 2 == 0) %}
        {{ raise_exception('turn ' ~ loop.index ~ ' is out of order') }}
    {% elif turn.role == 'user' %}
  Q: {{ rules + '\\n\\n' if rules is defined and loop.last }}{{ turn.content.strip() }}
    {% else %}
\t{# an answer #}
  A: {{ turn['content'] | trim + eos_token }}
    {% endif %}
{% endfor %}
""",
    "headers and tools": """{{- bos_token }}
{%- if tools is not none or documents is not none %}Unexpected{% endif %}
{%- if not today is defined %}{% set today = "some day" %}{% endif %}
{{- "Date: " + today + "\\n" }}
{%- for message in messages %}
    {{- '## ' + message.role | title + '\\n' }}
    {%- if 'tool_calls' in message %}
        {%- for key, value in message.tool_calls[0].function.arguments | items %}
            {{- key }}={{ value | tojson(indent=4) }}{{ ", " if not loop.last }}
        {%- endfor %}
    {%- elif message.content is mapping or message.content is iterable %}
        {{- message.content | tojson }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '## Assistant\\n' }}{% endif %}""",
    "reasoning": """
{%- macro tag(name, closing=false) %}<{{ '/' if closing }}{{ name }}>{% endmacro %}
{%- set state = namespace(asked=none) %}
{%- for message in messages[::-1] %}
    {%- if message.role != 'user' or message.content.startswith(('<a>', '<b>')) %}
        {%- continue %}
    {%- endif %}
    {%- set state.asked = (messages | length - 1) - loop.index0 %}
    {%- break %}
{%- endfor %}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if '</think>' in text and loop.index0 < state.asked %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {%- if loop.first or loop.previtem.role != message.role %}{{ tag(message.role) }}{% endif %}
    {{- text }}
    {%- for call in message.tool_calls %}{{ (call.function | tojson)[:-1] }}{% endfor %}
    {{- message.get('name', '') }}{{ tag(message.role, closing=true) }}
{% endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}quiet{% endif %}""",
    "generation marks": """{% set scope = 'outer' %}
{% for message in messages %}
  {% generation %}
  {% set scope = 'inner' %}
  é {{ message.content }} {{ loop.index }}
  {%- endgeneration -%}
  {{ scope }} {{ '{% generation %}' }} {% raw %}{% endgeneration %}{% endraw %}
{% endfor %}""",
}

EXPRESSIONS = [
    "'é<' | tojson",
    "data | tojson",
    "data | tojson(indent=2)",
    "data | tojson(indent=0)",
    "data | tojson(indent='\\t', sort_keys=true)",
    "data | tojson(indent=none, ensure_ascii=true)",
    "data | tojson(true)",
    "data | tojson(separators=(',', ':'))",
    "{2: 'b', 1: (3, 4), none: false} | tojson",
    "none, true, false, 3, 1.0, 7 / 2, 7 // 2, -7 % 3",
    "none",
    "true",
    "missing",
    "none ~ true ~ missing",
    "data.a[3]",
    "data.a[4] | string",
    "data.m",
    "[data.z, 'plain', \"it's\"]",
    "data.m.keys() | list, data.m.values() | list, data.m.items() | list",
    "data.m | dictsort, data.get('nothing')",
    "none is iterable, 'x' is iterable, 3 is iterable, missing is iterable",
    "'x' is sequence, data is sequence, data.a[1:] is sequence, none is sequence",
    "'x' is string, data is mapping, 1 is number, none is none, missing is none",
    "'é😀' | length, 'é😀x'[1], 'é😀x'[-2:], missing | length",
    "'\\u00e9\\x41\\t\\\\ \\' \\d'",
    "'a' 'b' * 2",
    "' a\\x1c'.strip(), ' a '.rstrip(), 'xxaxx'.lstrip('x'), 'xax' | trim('x'), none | trim",
    "' a  b '.split(), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', 1), 'a\\nb'.splitlines()",
    "'abc'.removeprefix('a'), 'abc'.removesuffix('x'), 'a=b=c'.partition('=')",
    "'ab cd'.title(), 'aB'.capitalize(), 'aB'.upper(), 'aB'.lower(), 'aa'.replace('a', 'b', 1)",
    "'éb'.find('b'), 'aa'.count('a'), 'ab'.endswith('b'), '-'.join(['a', 'b'])",
    "'{} and {name}'.format(1, name='x'), '%s=%d' | format('a', 2)",
    "messages | map(attribute='role') | join(', '), messages | rejectattr('data') | list",
    "['a', 'b'] | reject('equalto', 'a') | list + [1], range(3) | list, [3, 1] | sort | first",
    "'a\\nb' | indent(2), missing | default('d'), '3' | int + 1",
    "strftime_now('%Y') | int > 2000, strftime_now('%d %b, é%%') | length",
    "bos_token, eos_token, unk_token, pad_token is defined",
]


def render(messages, *, prompt=True, action="render"):
    return {"action": action, "messages": messages, "prompt": prompt}


def expected_text(folder, messages):
    reference = AutoTokenizer.from_pretrained(folder)
    return reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def check_conversations(folder):
    reference, encoder = AutoTokenizer.from_pretrained(folder), tokenizer_by_the_file(folder)
    inputs = [(messages, prompt) for messages in CONVERSATIONS for prompt in (True, False)]
    texts = ask(folder, [render(m, prompt=p) for m, p in inputs])
    id_lists = ask(folder, [render(m, prompt=p, action="encode_chat") for m, p in inputs])
    for (messages, prompt), text, ids in zip(inputs, texts, id_lists, strict=True):
        try:
            expected = reference.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt
            )
        except TemplateError as error:
            assert "out of order" in str(error)
            assert str(error) in text["error"]
            continue
        assert text == expected
        assert ids == encoder.encode(expected, add_special_tokens=False)


def llama2_folder(folder, special_tokens_map=None, **config):
    config["tokenizer_class"] = "LlamaTokenizer"
    tokenizer = sentencepiece_style(old_layout=True)
    return write_folder(folder, tokenizer, "llama", config, special_tokens_map)


def test_the_default_models_template_is_equal(smollm2):
    check_conversations(smollm2)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_in_each_familys_style_is_equal(tmp_path, name, line_end):
    source = TEMPLATES[name].replace("\n", line_end)
    check_conversations(llama2_folder(tmp_path, chat_template=source))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_prints_as_in_python(tmp_path, expression):
    source = "{% set data = messages[0].data %}{{ (" + expression + ") }}"
    folder = llama2_folder(tmp_path, chat_template=source)
    messages = [QUESTION | {"data": ARGUMENTS}]
    assert ask(folder, [render(messages)]) == [expected_text(folder, messages)]


@pytest.mark.parametrize(
    ("in_config", "in_file", "expected"),
    [
        (None, "file\n", "file"),
        ("config", "file\n\n", "file\n"),
        ("config", None, "config"),
        ([{"name": name, "template": name} for name in ("tool_use", "default")], None, "default"),
    ],
)
def test_the_template_comes_from_where_transformers_takes_it(
    tmp_path, in_config, in_file, expected
):
    folder = llama2_folder(tmp_path, chat_template=in_config)
    if in_file is not None:
        (folder / "chat_template.jinja").write_text(in_file)
    assert ask(folder, [render([QUESTION])]) == [expected_text(folder, [QUESTION])] == [expected]


@pytest.mark.parametrize(
    ("config", "special_tokens_map"),
    [
        ({"bos_token": None, "pad_token": "<p>", "image_token": "<i>"}, None),
        ({"eos_token": {"__type": "AddedToken", "content": "<e>", "lstrip": False}}, None),
        ({"extra_special_tokens": {"image_token": "<i>"}, "add_bos_token": True}, None),
        ({"eos_token": "<old>"}, {"eos_token": {"content": "<e>"}, "pad_token": "<p>"}),
        ({"eos_token": "<new>", "added_tokens_decoder": {}}, {"eos_token": "<e>"}),
    ],
)
def test_special_tokens_are_variables(tmp_path, config, special_tokens_map):
    source = "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ image_token }} {{ add_bos_token }}"
    folder = llama2_folder(tmp_path, special_tokens_map, chat_template=source, **config)
    assert ask(folder, [render([QUESTION])]) == [expected_text(folder, [QUESTION])]


def test_there_is_one_bos_when_the_template_and_the_tokenizer_each_add_it(tmp_path):
    tokenizer = llama3_style()
    config = {"bos_token": "<|begin_of_text|>", "chat_template": TEMPLATES["headers and tools"]}
    folder = write_folder(tmp_path, tokenizer, "llama", config)
    plain = {"action": "encode", "text": "Hello", "special": True}
    for ids in ask(folder, [plain, render([QUESTION], action="encode_chat")]):
        assert ids.count(tokenizer.token_to_id("<|begin_of_text|>")) == 1


@pytest.mark.parametrize(
    ("texts", "whole"), [(["red", "door"], "red\ndoor"), (["é<?"], "é<?"), (["", "a", ""], "a")]
)
def test_a_line_end_keeps_text_parts_apart(smollm2, texts, whole):
    parts = [{"type": "text", "text": text} for text in texts]
    expected = expected_text(smollm2, [{"role": "user", "content": whole}])
    assert ask(smollm2, [render([{"role": "user", "content": parts}])]) == [expected]


def test_a_call_to_a_tool_needs_no_content(tmp_path):
    folder = llama2_folder(tmp_path, chat_template="{{ messages | tojson }}")
    call = {"role": "assistant", "tool_calls": [CALL]}
    messages = [call, call | {"content": None}]
    assert ask(folder, [render(messages)]) == [json.dumps(messages, ensure_ascii=False)]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "at least one message"),
        (QUESTION, "must be a list"),
        (["hello"], "messages[0] must be an object"),
        ([QUESTION, {"content": "x"}], 'messages[1] must be an object with a string as its "role"'),
        ([{"role": "user"}], "messages[0].content is missing"),
        ([{"role": "user", "content": 3}], "messages[0].content must be a string or a list"),
        ([{"role": "user", "content": ["x"]}], "messages[0].content[0] must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text is supported"),
    ],
)
def test_messages_of_another_shape_are_refused_by_name(tmp_path, messages, complaint):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert complaint in ask(tmp_path, [render(messages)])[0]["error"]


def test_a_base_model_is_said_to_have_no_template(gpt2):
    answer = ask(gpt2, [render([QUESTION])])[0]
    assert "has no chat template" in answer["error"]
