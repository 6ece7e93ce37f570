"""Scripted models that lead a coding agent through a session, with each kind of cache."""

import functools
import json
from pydoc_data.topics import topics

from tokenizers import Tokenizer, models, trainers
from tokenizers import pre_tokenizers as pre

import served_models
import tiny_configs

CONTEXT = 131072
ASIDE = "A short title"

SMALL = {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 16,
}
KINDS = {
    "plain": tiny_configs.llama(**SMALL, num_hidden_layers=1),
    "recurrent": tiny_configs.qwen3_5(
        **SMALL, num_hidden_layers=2, linear_num_key_heads=1, linear_num_value_heads=1
    ),
    "windowed": tiny_configs.gemma3(
        **SMALL, num_hidden_layers=2, sliding_window=512, tie_word_embeddings=False
    ),
}

# Like Qwen3's, it drops the thoughts before the user's last message, so that a new message changes
# the middle of the prompt. Its last token is the cue: the number of replies so far, or for a
# request with no tools, such as one for a title, <aside>.
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call them in <tool_call></tool_call> tags.<|im_end|>
{% endif %}
{%- set seen = namespace(question=0, replies=0) %}
{%- for message in messages %}
{%- if message.role == "user" %}{% set seen.question = loop.index %}{% endif %}
{%- if message.role == "assistant" %}{% set seen.replies = seen.replies + 1 %}{% endif %}
{%- endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content and loop.index > seen.question -%}
<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ "<step" ~ ([seen.replies, LAST] | min) ~ ">" if tools else "<aside>" }}{% endif %}"""


@functools.cache
def english_merges():
    """An agent's prompt takes a third as many tokens with these as it has bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False)
    tokenizer.train_from_iterator(topics.values(), trainer)
    return [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def call(tool, /, **arguments):
    """As the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def save(folder, replies, kind="plain"):
    """A model that gives these texts as a conversation's replies in turn, and then repeats the
    last. Any request with no tools gets ASIDE."""
    scripts = {f"step{index}": [reply] for index, reply in enumerate(replies)} | {"aside": [ASIDE]}
    config = KINDS[kind] | {"max_position_embeddings": CONTEXT}
    del config["vocab_size"], config["hidden_size"]
    served_models.save_scripted(folder, scripts, merges=english_merges(), **config)
    template = TEMPLATE.replace("LAST", str(len(replies) - 1))
    (folder / "chat_template.jinja").write_text(template.replace("CALL", served_models.JSON_CALL))
    return folder
