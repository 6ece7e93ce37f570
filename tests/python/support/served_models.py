"""Tiny models with a tokenizer and a chat template: one random, and one that recites scripts."""

import itertools
import json
import math

from tokenizers import Tokenizer, decoders, models
from tokenizers import pre_tokenizers as pre

import tiny_configs
import tiny_models
import tiny_variants
from text_support import add_bos

BOS, EOS, OTHER_EOS = "<s>", "<|im_end|>", "<|endoftext|>"
CONTEXT = tiny_configs.CONTEXT

# The variable `cue` is the prompt's last token, which picks a script.
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call them in <tool_call></tool_call> tags.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}
{{- cue or "" }}{% endif %}"""

JSON_CALL = """<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>"""

XML_CALL = """<tool_call>
<function={{ call.function.name }}>
{% for name, value in call.function.arguments | items %}<parameter={{ name }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>"""

NAMED_CALL = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"


def spell(text):
    """Its bytes, in the byte-level alphabet."""
    letters = pre.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return letters[0][0]


def save_with_tokenizer(folder, words, call, markers=(), merges=(), **config):
    """Saves a model whose tokens are the bytes, `words` and some special ones, and returns their
    ids. Text is encoded as single bytes, but for the pairs in `merges`."""
    spellings = dict.fromkeys([*sorted(pre.ByteLevel.alphabet()), *words, *map("".join, merges)])
    numbered = {word: index for index, word in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(numbered, list(merges)))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=bool(merges))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, OTHER_EOS, "<|im_start|>", *markers])
    add_bos(tokenizer, BOS)
    ids = tokenizer.get_vocab()

    variant = tiny_variants.Variant(tiny_configs.llama(vocab_size=len(ids), **config))
    tiny_models.save(variant, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CALL", call))
    eos_ids = {"eos_token_id": [ids[EOS], ids[OTHER_EOS]]}
    (folder / "generation_config.json").write_text(json.dumps(eos_ids))
    return ids


def save_random(folder):
    save_with_tokenizer(folder, [], JSON_CALL)
    return folder


def cut_into_new_words(text, taken):
    """Three bytes at a time, or more where that word is taken, so that cuts fall anywhere."""
    rest, words = spell(text), []
    while rest:
        sizes = range(3, len(rest) + 1)
        size = next((n for n in sizes if rest[:n] not in taken and len(rest) - n not in (1, 2)), 0)
        while size == 0 or rest[:size] in taken:
            taken.remove(words[-1])
            rest = words.pop() + rest
            size = len(rest)
        words.append(rest[:size])
        taken.append(rest[:size])
        rest = rest[size:]
    return words


def save_scripted(folder, scripts, call=JSON_CALL, markers=(), **settings):
    """A model that follows the token `<NAME>` with scripts[NAME], and then with its second EOS. A
    script is a list of texts, and of `markers`, which are special tokens. `settings` are
    save_with_tokenizer's."""
    words, chains = [], []
    for name, script in scripts.items():
        parts = [[part] if part in markers else cut_into_new_words(part, words) for part in script]
        chains.append([f"<{name}>", *(word for part in parts for word in part), OTHER_EOS])
    cues = [chain[0] for chain in chains]
    width = 512 * math.ceil((260 + len(words) + len(cues) + len(markers)) / 512)
    config = {"hidden_size": width, "max_position_embeddings": 2 * CONTEXT}
    ids = save_with_tokenizer(folder, words, call, [*cues, *markers], **config | settings)

    def recite(tensors):
        # No layer adds anything, so the next token depends on the last one alone.
        for name, tensor in tensors.items():
            tensor.fill_(1 if name.endswith("norm.weight") else 0)
        columns = {}
        for chain in chains:
            for word, following in itertools.pairwise(chain):
                column = columns.setdefault(word, len(columns))
                tensors["model.embed_tokens.weight"][ids[word], column] = 1
                tensors["lm_head.weight"][ids[following], column] = 2
        return tensors

    tiny_models.edit_tensors(folder, recite)
    return folder
