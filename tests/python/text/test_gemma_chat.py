"""Conversations in Gemma's form: BOS comes from the template, the system message joins the first
question, the assistant is called "model", and its turn ends in a token other than EOS."""

import json

import pytest
from transformers import AutoTokenizer

import tiny_configs
from data_support import assistant, token_rows, user
from program import flags, run, write_json_lines
from server import serve
from test_data_masks import expected_row, unmarked
from text_support import gemma_style

TEMPLATE = """{{ bos_token }}
{%- set rules = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if rules else 0:] %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
  {%- if m.role == 'user' %}<start_of_turn>user{{ '\n' + (rules if loop.first else '') }}
    {{- m.content | trim }}<end_of_turn>
  {%- else %}<start_of_turn>{{ 'model\n' }}«{{ m.content | trim }}<end_of_turn>»
  {%- endif %}{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<start_of_turn>{{ 'model\n' }}{% endif %}"""

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION, ANSWER = "Who is it?", "The ranks 🦩"
CONVERSATION = [SYSTEM, user(QUESTION), assistant(ANSWER)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("gemma"), gemma_style()
    config = tiny_configs.gemma3(vocab_size=tokenizer.get_vocab_size() + 1)
    stop_ids = [tokenizer.token_to_id(token) for token in ("<eos>", "<end_of_turn>")]
    settings = {"tokenizer_class": "GemmaTokenizer", "chat_template": unmarked(TEMPLATE)}
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return folder


@pytest.fixture(scope="module")
def taught(base, tmp_path_factory):
    """It knows the conversation by heart."""
    folder = tmp_path_factory.mktemp("taught")
    data = write_json_lines(folder / "rows.jsonl", [{"messages": CONVERSATION}])
    values = {"from_scratch": True, "steps": 80, "lr": 5e-3, "threads": 1}
    result = run("train", *flags(model=base, data=data, output=folder / "model", **values))
    assert result.returncode == 0, result.stderr
    return folder / "model"


def test_replies_are_learned_through_the_end_of_their_turn(base, tmp_path):
    conversations = [
        CONVERSATION,
        [user(" model\n"), assistant("\n model\n\n你好 "), user("So?"), assistant("")],
        [SYSTEM, user("a"), assistant("a"), user("a"), assistant("a"), user("a")],
    ]
    rows = [{"messages": messages} for messages in conversations]
    tokenizer = AutoTokenizer.from_pretrained(base)
    assert token_rows(base, tmp_path, rows) == [
        expected_row(tokenizer, TEMPLATE, row) for row in rows
    ]


def test_chat_stops_at_the_end_of_the_turn(taught):
    result = run("chat", *flags(model=taught, system=SYSTEM["content"]), stdin=QUESTION + "\n")
    assert (result.returncode, result.stdout) == (0, ANSWER + "\n")


def test_serve_does_too_and_passes_on_what_the_template_refuses(taught):
    tokenizer = AutoTokenizer.from_pretrained(taught)
    prompt = tokenizer.apply_chat_template(CONVERSATION[:2], add_generation_prompt=True).input_ids
    assert prompt.count(tokenizer.bos_token_id) == 1
    with serve(taught) as server:
        reply = server.json(
            "/v1/chat/completions", {"messages": CONVERSATION[:2], "temperature": 0}
        )
        refused = server.request("POST", "/v1/chat/completions", {"messages": [user("a")] * 2})
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert (refused.status, b"Take turns" in refused.body) == (400, True)
