"""A folder whose tokenizer is tiktoken's file, against transformers' conversion of it."""

import base64
import json
import random
import sys
import types

import pytest
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import gguf_folders
import text_support
from data_support import CONFIG, user
from program import flags, generate, run, write_json_lines
from text_support import CORPUS, ask

BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}
VOCABULARY = text_support.byte_level_style(3, []).get_vocab()
RANKS = {
    bytes(BYTES[letter] for letter in token): rank
    for token, rank in sorted(VOCABULARY.items(), key=lambda item: item[1])
}
LINES = [f"{base64.b64encode(token).decode()} {rank}" for token, rank in RANKS.items()]
ADDED = {"<|endoftext|>": True, "<|im_start|>": True, "<|im_end|>": True, "<think>": False}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def numbered(ids):
    return {
        str(len(RANKS) + offset): {"content": content, "special": special}
        for offset, (content, special) in zip(ids, ADDED.items(), strict=True)
    }


def save(folder, name="tiktoken.model", lines=LINES, **changes):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    settings |= {"added_tokens_decoder": numbered(range(4)), "chat_template": TEMPLATE}
    (folder / name).write_text("\n".join(lines) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def their_tokenizer(monkeypatch):
    """transformers needs the tiktoken package only to read the file's lines."""
    loader = types.SimpleNamespace(load_tiktoken_bpe=lambda path: RANKS)
    monkeypatch.setitem(sys.modules, "tiktoken.load", loader)
    return AutoTokenizer.from_pretrained


def random_texts():
    draw = random.Random(2)
    words = [*" ".join(CORPUS).split(" "), *ADDED, " ", "\n", "e\u0301", "हिन्दी", "'LL", "🦩"]
    return ["".join(draw.choices(words, k=draw.randrange(12))) for _ in range(100)]


def our_ids(folder, texts):
    return ask(folder, [{"action": "encode", "text": text, "special": True} for text in texts])


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_ids_are_transformers(name, their_tokenizer, tmp_path):
    texts = CORPUS + random_texts()
    theirs = their_tokenizer(save(tmp_path, name))
    assert our_ids(tmp_path, texts) == [theirs.encode(text) for text in texts]


@pytest.mark.parametrize("kind", [Qwen2Tokenizer, Qwen3_5Tokenizer])
def test_a_qwen_cuts_its_words_as_it_was_trained_to(kind, their_tokenizer, tmp_path):
    texts = CORPUS + random_texts()
    theirs = their_tokenizer(save(tmp_path, tokenizer_class=kind.__name__))
    # transformers' conversion drops these two steps of the class.
    own = kind().backend_tokenizer
    theirs.backend_tokenizer.normalizer = own.normalizer
    theirs.backend_tokenizer.pre_tokenizer = own.pre_tokenizer
    assert our_ids(tmp_path, texts) == [theirs.encode(text) for text in texts]


def test_added_tokens_keep_their_ids_and_a_bos_is_added_on_request(tmp_path):
    settings = {"added_tokens_decoder": numbered([0, 3, 4, 9]), "bos_token": "<s>"}
    save(tmp_path, add_bos_token=True, **settings)
    [ids] = our_ids(tmp_path, ["".join(ADDED)])
    assert [each - len(RANKS) for each in ids] == [10, 0, 3, 4, 9]
    assert ask(tmp_path, [{"action": "decode", "ids": ids}]) == ["<think>"]


def test_line_ends_blank_lines_and_order_do_not_matter(tmp_path):
    expected = our_ids(save(tmp_path), CORPUS)
    lines = ["", *(line.replace(" ", "\t") + " \r" for line in reversed(LINES)), ""]
    assert our_ids(save(tmp_path, lines=lines), CORPUS) == expected


def test_a_grammar_follows_its_tokens(tmp_path):
    request = {"action": "sample", "messages": [user("a")], "wanted": [], "favoured": []}
    request |= {"schema": {"enum": ["你好 ranks"]}, "eos_ids": [len(RANKS) + 2]}
    [reply] = ask(save(tmp_path), [request | {"vocab_size": len(RANKS) + 4}])
    assert json.loads(reply["content"]) == "你好 ranks"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lines": [*LINES[:5], "IQ=", *LINES[5:]]}, "line 6 is not a token in base64"),
        ({"lines": ["version https://git-lfs.github.com/spec/v1"]}, "line 1 is not"),
        ({"lines": [*LINES, "IQ== 999"]}, "repeats a token or a rank"),
        ({"lines": LINES[:300] + LINES[301:]}, "no token has the rank 300"),
        ({"lines": LINES[:100]}, "has no token"),
        ({"added_tokens_decoder": numbered([-1, 0, 1, 2])}, "does not fit tiktoken's file"),
        ({"added_tokens_decoder": numbered([0, 1, 2, 10**9])}, "does not fit tiktoken's file"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(changes, cause, tmp_path):
    [answer] = our_ids(save(tmp_path, **changes), ["a"])
    assert cause in answer["error"]


def test_sentencepieces_file_is_not_taken_for_one(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02")
    [answer] = our_ids(tmp_path, ["a"])
    assert "tokenizer.json: no such file" in answer["error"]


def test_a_trained_model_and_its_gguf_file_keep_the_tokenizer(their_tokenizer, tmp_path):
    folder = gguf_folders.save("qwen3", tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    theirs = their_tokenizer(save(folder, "tokenizer.model"))
    data = write_json_lines(tmp_path / "rows.jsonl", [{"text": text} for text in CORPUS])
    result = run("train", *flags(model=folder, data=data, output=tmp_path / "tuned", steps=1))
    assert result.returncode == 0, result.stderr
    file = gguf_folders.export(tmp_path / "model.gguf", model=tmp_path / "tuned")
    expected = theirs.apply_chat_template([user(CORPUS[1])]).input_ids
    for model in (tmp_path / "tuned", file):
        [reply] = generate(model, chat=True, prompt=CORPUS[1], max_tokens=1)
        assert reply["prompt_ids"] == expected
