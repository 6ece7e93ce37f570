"""Gemma 4's chat format: prompts, replies, grammars and training rows. The template is our own, in
the manner of the published ones."""

import json
import random
import re

import gguf
import pytest
from transformers import AutoTokenizer

import gguf_folders
import llama_cpp
import served_models
import text_support
from data_support import CONFIG, IGNORED, assistant, token_rows, user
from gguf_models import rewrite
from program import flags, generate, run
from server import serve
from text_support import ask

Q = '<|"|>'
OPEN, CLOSE = "<|channel>thought\n", "<channel|>"
MARKERS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", CLOSE, Q]
MARKERS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]

# A call, its results and the next reply share one turn, and the text beside a call comes last.
TEMPLATE = r"""
{%- macro write(value) %}
  {%- if value is string %}<|"|>{{ value }}<|"|>
  {%- elif value is mapping %}{{ '{' }}{% for key, item in value | dictsort %}
    {{- key }}:{{ write(item) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}
  {%- elif value is sequence %}[{% for item in value %}
    {{- write(item) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- if enable_thinking or tools %}{{ '<|turn>system\n' }}
  {{- '<|think|>' if enable_thinking }}{{ write(tools) if tools }}{{ '<turn|>\n' }}
{%- endif %}
{%- set state = namespace(question=0, text='') %}
{%- for m in messages if m.role == 'user' %}{% set state.question = loop.index %}{% endfor %}
{%- set seen = namespace(questions=0) %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}<|tool_response>{{ write(m.content) }}<tool_response|>
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ state.text }}
      {{- '<turn|>\n' if state.text and loop.last }}
    {%- endif %}
  {%- elif m.role == 'assistant' %}
    {{- '<|turn>model\n' if loop.previtem.role != 'tool' }}
    {%- if m.reasoning_content and seen.questions == state.question %}
      {{- '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}
    {%- endif %}
    {%- for call in m.tool_calls or [] %}
      {{- '<|tool_call>call:' + call.function.name + write(call.function.arguments) }}<tool_call|>
    {%- endfor %}
    {%- set state.text = m.content.split('<channel|>')[-1] %}
    {%- if not m.tool_calls %}{{ state.text + '<turn|>\n' }}
    {%- elif loop.last %}{{ state.text }}<|tool_response>{% endif %}
  {%- else %}{% set seen.questions = seen.questions + (1 if m.role == 'user' else 0) %}
    {{- '<|turn>' + m.role + '\n' + m.content + '<turn|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
  {{- '<|turn>model\n' }}{{ '<|channel>thought\n<channel|>' if not enable_thinking }}
{%- elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\n' }}
{%- endif %}"""

NOTE = {
    "type": "object",
    "required": ["n"],
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
        "text": {"type": "string", "maxLength": 8},
        "unit": {"enum": ["m", "km", None]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "day": {"type": "string", "format": "date"},
        "a:b": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "x"}], "minItems": 1, "maxItems": 1},
    },
}
SCHEMAS = {"note": NOTE, "note_all": {"type": "object"}, "wait": {"properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
REQUEST = {"messages": [user("q")], "tools": TOOLS} | THINKING
RESULT = {"role": "tool", "content": "done"}


def call(name, **arguments):
    return {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}


def written(head_and_arguments):
    return f"<|tool_call>call:{head_and_arguments}<tool_call|>".replace("«", Q).replace("»", Q)


def calls_of(reply):
    return [(each["name"], json.loads(each["arguments"])) for each in reply["calls"]]


def save_text_files(folder):
    tokenizer = text_support.gemma_style()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_text_files(tmp_path_factory.mktemp("gemma4"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def tokenizer(base):
    return AutoTokenizer.from_pretrained(base)


def their_prompt(tokenizer, messages, **options):
    options |= {"tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, tools=TOOLS, **options)


@pytest.mark.parametrize("effort", ["none", "high"])
def test_prompts_are_transformers(effort, base, tokenizer):
    calling = assistant("", reasoning_content="Hm.", tool_calls=[call("note", n=1, text="é")])
    messages = [user("a"), calling, RESULT, assistant("b"), user("c"), calling, RESULT]
    starts = [messages[:count] for count in (1, 3, 5, 7)]
    request = {"action": "prompt", "tools": TOOLS, "reasoning_effort": effort}
    assert ask(base, [request | {"messages": start} for start in starts]) == [
        their_prompt(tokenizer, start, enable_thinking=effort == "high") for start in starts
    ]


def test_a_turn_that_the_template_closes_after_a_result_is_followed_by_a_new_one(base, tokenizer):
    messages = [user("a"), assistant("Wait.", tool_calls=[call("wait")]), RESULT]
    request = {"action": "prompt", "messages": messages, "tools": TOOLS}
    plain, thinking = (their_prompt(tokenizer, messages, enable_thinking=on) for on in (0, 1))
    assert plain.endswith("Wait.<turn|>\n")
    assert ask(base, [request, request | THINKING]) == [
        plain + "<|turn>model\n" + OPEN + CLOSE,
        thinking.removesuffix(OPEN) + "<|turn>model\n",
    ]


def test_no_ones_text_becomes_a_marker(base, tokenizer):
    def markers_with(text):
        reply = assistant("", reasoning_content=text, tool_calls=[call("note", text=text)])
        tool = {"type": "function", "function": {"name": "note", "description": text}}
        messages = [user(text), reply, {"role": "tool", "content": text}]
        [ids] = ask(base, [{"action": "prompt_ids", "messages": messages, "tools": [tool]}])
        return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in MARKERS]

    assert markers_with("".join(MARKERS)) == markers_with("a")


def test_a_key_that_is_part_of_a_marker_leaves_the_markup_alone(base, tokenizer):
    # A changed letter in "channel" sorts it after "chat", which moves the quotes.
    conversations = [
        [user("a"), assistant("", tool_calls=[call("f", channel="x", chat={"a": "}" * n})]), RESULT]
        for n in range(8)
    ]
    request = {"action": "prompt_ids", "tools": TOOLS}
    assert ask(base, [request | {"messages": messages} for messages in conversations]) == [
        tokenizer.encode(their_prompt(tokenizer, messages), add_special_tokens=False)
        for messages in conversations
    ]


REPLIES = {
    OPEN + "Hm.\n" + CLOSE + "Yes <b>": ("Hm.", "Yes <b>"),
    OPEN + CLOSE + CLOSE + "Yes": ("", "Yes"),
    "One." + OPEN + "Hm." + CLOSE + " Two.": ("Hm.", "One. Two."),
    OPEN + "Hm.\n" + written("wait{}"): ("Hm.", "", "wait", "{}"),
    OPEN + written("wait{}") + "?" + CLOSE + "No": (written("wait{}") + "?", "No"),
    "So. " + written("note_all{a b:None, «c»:[1,],}"): (
        ("", "So.", "note_all", '{"a b": null, "c": [1]}')
    ),
    written('note{"text":"a\\"}",n:1}') + "Done": ("", "Done", "note", '{"text": "a\\"}", "n": 1}'),
    f"<|tool_call>call:note{{text:{Q}cut <|": ("", "", "note", '{"text": "cut <|'),
    written("notes{}"): ("", written("notes{}")),
}


def test_a_reply_comes_back_as_a_thought_content_and_calls(base):
    answers = ask(base, [REQUEST | {"action": "parse", "reply": reply} for reply in REPLIES])
    for answer, (reply, expected) in zip(answers, REPLIES.items(), strict=True):
        calls = [part for each in answer["calls"] for part in each.values()]
        assert (answer["reasoning"], answer["content"], *calls) == expected, reply


def sample(base, tokenizer, requests):
    ends = tokenizer.convert_tokens_to_ids(["<turn|>", "<|tool_response>"])
    closers = tokenizer.convert_tokens_to_ids([Q, CLOSE, "]", "<0x7D>", "<0x22>"])
    common = {"action": "sample", "eos_ids": ends, "vocab_size": len(tokenizer), "wanted": []}
    return ask(base, [common | {"favoured": ends + closers} | REQUEST | each for each in requests])


def random_value(draw, depth):
    text = "".join(draw.choices(["a", " ", "\n", '"', "\\", "<|", '"|>', "}", ",", "é"], k=3))
    values = [text.replace(Q, ""), None, True, draw.randrange(-9, 99), draw.random() * 1e-7]
    if depth > 0:
        items = [random_value(draw, depth - 1) for _ in range(draw.randrange(3))]
        values += [items, dict(zip(["é", "a b"], items, strict=False))] * 2
    return draw.choice(values)


def test_any_call_that_the_template_writes_is_allowed_and_read_back(base, tokenizer):
    draw = random.Random(4)
    expected = [{"x": random_value(draw, 3), "y": random_value(draw, 1)} for _ in range(30)]
    requests = []
    for index, arguments in enumerate(expected):
        calls = [call("note_all", **arguments), call("wait")]
        reply = assistant("", reasoning_content="Hm.", tool_calls=calls)
        text = tokenizer.apply_chat_template([user("q"), reply], tokenize=False)
        wanted = tokenizer.encode(text.split("<|turn>model\n")[1], add_special_tokens=False)
        requests.append({"wanted": wanted, "tool_choice": ["auto", "required"][index % 2]})
    replies = sample(base, tokenizer, requests)
    for arguments, request, reply in zip(expected, requests, replies, strict=True):
        assert (reply["ids"], reply["reasoning"]) == (request["wanted"], "Hm.")
        assert calls_of(reply) == [("note_all", arguments), ("wait", {})]


def test_the_grammar_holds_a_reply_to_its_tools_and_its_schema(base, tokenizer):
    forms = {
        "auto": {},
        "required": {"tool_choice": "required"},
        "named": {"tool_choice": {"type": "function", "function": {"name": "wait"}}},
        "schema": {"tools": None, "schema": {"type": "array"}},
    }
    thought = OPEN + "Hm.\n" + CLOSE
    calling = {"auto", "required"}
    # Each reply, and the forms that let it pass.
    replies = {
        thought + "Yes": {"auto"},
        thought + '["a"]': {"auto", "schema"},
        thought + written("wait{}"): calling | {"named"},
        "So." + written("wait{}") + "Done": {"auto"},
        written("wait{}") * 2: calling,
        written("note{unit:«km»,code:«ab»,day:«2024-02-29»,n:9,«a:b»:[true]}"): calling,
        written('note{n:1,unit:null,pair:["x"]}'): calling,
        **{
            written("note{" + wrong + "}"): set()
            for wrong in ("", "n:10", "n:«1»", "n:1,n:1", "n:1,m:1", "n:1,unit:«cm»")
        },
        **{
            written("note{n:1," + wrong + "}"): set()
            for wrong in ("text:«123456789»", "code:«ad»", "day:«2023-02-29»", "text:a")
        },
    }
    cases = [
        (name, reply, tokenizer.encode(reply + "<turn|>", add_special_tokens=False))
        for name in forms
        for reply in replies
    ]
    requests = [forms[name] | {"wanted": ids, "max_tokens": len(ids)} for name, _, ids in cases]
    for (name, reply, ids), answer in zip(cases, sample(base, tokenizer, requests), strict=True):
        assert (answer["ids"] == ids) == (name in replies[reply]), (name, reply, answer["text"])


def test_a_random_models_calls_fit_their_tool(base, tokenizer):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    begun = tokenizer.encode("<|tool_call>call:note{", add_special_tokens=False)
    requests = [
        {"seed": seed, "tool_choice": choice, "tools": strict, "wanted": begun}
        | {"favoured": tokenizer.convert_tokens_to_ids(["<turn|>", ",", "]"])}
        for seed in range(15)
        for choice in ("auto", "required")
    ]
    seen = set()
    for reply in sample(base, tokenizer, requests):
        (_, arguments), *_ = calls_of(reply)
        seen |= arguments.keys()
        assert arguments["n"] in range(10)
        assert len(arguments.get("text", "")) <= 8
        assert arguments.get("unit") in ("m", "km", None)
        assert re.fullmatch("[a-c]{2}", arguments.get("code", "aa"))
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", arguments.get("day", "2000-01-01"))
        assert arguments.get("pair", ["x"]) == ["x"]
    assert seen == NOTE["properties"].keys()


def test_a_strict_tool_whose_top_level_cannot_be_enforced_is_refused(base, tokenizer):
    function = {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    strict, lenient = sample(
        base,
        tokenizer,
        [
            {"tools": [{"type": "function", "function": function | {"strict": on}}]}
            | {"tool_choice": "required"}
            for on in (True, False)
        ],
    )
    assert "only as a plain object" in strict["error"]
    assert calls_of(lenient)[0][0] == "f"


def learned(base, tokenizer, folder, given):
    """Each row's text, with what is learned between « and »."""
    texts = []
    for row in token_rows(base, folder, [given]):
        pieces = [
            tokenizer.decode([token]) if label == IGNORED else f"«{tokenizer.decode([token])}»"
            for token, label in zip(row["input_ids"], row["labels"], strict=True)
        ]
        texts.append("".join(pieces).replace("»«", ""))
    return texts


ASKED = "<|turn>user\na<turn|>\n<|turn>model\n"
THINKS = "<|turn>system\n<|think|><turn|>\n"
WAIT = written("wait{}")
DONE = f"{Q}done{Q}<tool_response|>"
ROWS = {
    "no thought": (
        [user("a"), assistant("b"), user("a"), assistant("c")],
        [f"{ASKED}{OPEN}{CLOSE}«b<turn|>»", f"{ASKED}b<turn|>\n{ASKED}{OPEN}{CLOSE}«c<turn|>»"],
    ),
    "a thought in the content": (
        [user("a"), assistant(f"{OPEN}Hm.\n{CLOSE}b")],
        [f"{THINKS}{ASKED}«{OPEN}Hm.\n{CLOSE}b<turn|>»"],
    ),
    "thoughts around a call": (
        [
            user("a"),
            assistant("", thinking="Hm.", tool_calls=[call("wait")]),
            RESULT,
            assistant("b", thinking="So."),
        ],
        [
            f"{THINKS}{ASKED}«{OPEN}Hm.\n{CLOSE}{WAIT}<|tool_response>»{DONE}"
            f"{OPEN}«So.\n{CLOSE}b<turn|>»\n"
        ],
    ),
    "no thought after a result": (
        [
            user("a"),
            assistant("", thinking="Hm.", tool_calls=[call("wait")]),
            RESULT,
            assistant("b"),
        ],
        [f"{THINKS}{ASKED}«{OPEN}Hm.\n{CLOSE}{WAIT}<|tool_response>»{DONE}{OPEN}«{CLOSE}b<turn|>»"],
    ),
    "text beside a call": (
        [user("a"), assistant("So.", tool_calls=[call("wait")]), RESULT, assistant("b")],
        [
            f"{ASKED}{OPEN}{CLOSE}«{WAIT}So.<|tool_response>»",
            f"{ASKED}{WAIT}<|tool_response>{DONE}So.<turn|>\n<|turn>model\n{OPEN}{CLOSE}«b<turn|>»",
        ],
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_each_reply_is_learned_after_the_prompt_that_it_would_get(name, base, tokenizer, tmp_path):
    messages, expected = ROWS[name]
    texts = learned(base, tokenizer, tmp_path, {"messages": messages})
    assert [text.rstrip("\n") for text in texts] == [text.rstrip("\n") for text in expected]


def test_both_sides_of_a_pair_get_one_prompt_if_only_one_thinks(base, tokenizer, tmp_path):
    pair = {"prompt": [user("a")], "chosen": [assistant("b", thinking="Hm.")]}
    assert learned(base, tokenizer, tmp_path, pair | {"rejected": [assistant("c")]}) == [
        f"{THINKS}{ASKED}«{OPEN}Hm.\n{CLOSE}b<turn|>\n»",
        f"{THINKS}{ASKED}«c<turn|>\n»",
    ]


def test_a_gguf_file_has_llama_cpps_gemma4_vocabulary(tokenizer, tmp_path):
    folder = save_text_files(gguf_folders.save("gemma3", tmp_path / "model", vocab_size=448))
    file = gguf_folders.export(tmp_path / "model.gguf", model=folder)
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    types = dict(
        zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"], strict=True)
    )
    assert fields["tokenizer.ggml.model"] == "gemma4"
    assert (types["<turn|>"], types[Q]) == (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    texts = [*text_support.CORPUS, written("note{text:« the ranks»}") + "<|tool_response>"]
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    as_ollama = {"model": "llama", "pre": "gemma4", "add_space_prefix": None}
    as_ollama["scores"] = list(map(float, range(448)))
    changes = {f"tokenizer.ggml.{key}": value for key, value in as_ollama.items()}
    questions = [{"action": "encode", "text": text, "special": False} for text in texts]
    for each in (file, rewrite(file, tmp_path / "ollama.gguf", **changes)):
        assert ask(each, questions) == ids
    with llama_cpp.serving(file) as server:
        assert [server.ids_of(text) for text in texts] == [tokenizer.encode(text) for text in texts]
    assert ask(file, [{"action": "decode", "ids": each} for each in ids]) == [
        tokenizer.decode(each, skip_special_tokens=True) for each in ids
    ]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A token has one follower, so its one string ends in a quote that is spelled out. Its config
    does not name the end of the calls."""
    folder = tmp_path_factory.mktemp("reciter")
    script = ["<|channel>", "thought\nLet me see.\n", CLOSE, "The ranks.", "<|tool_call>"]
    script += ["call:note{n:7,text:", Q, 'é\n"x' + Q + "}", "<tool_call|>"]
    script += ["<|tool_response>", "made up"]
    served_models.save_scripted(folder, {"muse": script}, markers=MARKERS)
    cued = TEMPLATE + "{{ '<muse>' if add_generation_prompt }}"
    (folder / "chat_template.jinja").write_text(cued)
    return folder


def test_serve_gives_the_same_parts_streamed_or_not(reciter):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    options = {"model": str(reciter), "messages": [user("q")], "temperature": 0, "tools": tools}
    with serve(reciter) as server:
        client = server.client()
        [whole] = client.chat.completions.create(**options).choices
        with client.chat.completions.stream(**options) as stream:
            [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Let me see.", "The ranks.")
        [made] = message.tool_calls
        assert json.loads(made.function.arguments) == {"n": 7, "text": 'é\n"x'}
        assert (made.function.name, choice.finish_reason) == ("note", "tool_calls")


def test_the_terminal_shows_the_thought_in_tags(reciter):
    shown = "<think>\nLet me see.\n</think>\n\nThe ra"
    options = {"temperature": 0, "stop": "nks"}
    assert run("chat", *flags(model=reciter, **options), stdin="q\n").stdout == shown + "\n"
    options |= {"chat": True, "prompt": "q"}
    assert run("generate", *flags(model=reciter, **options)).stdout == shown + "\n"
    assert generate(reciter, **options)[0]["text"] == shown
