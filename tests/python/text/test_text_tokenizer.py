"""Token ids, decoded text and streamed text are those that tokenizer.json gives."""

import json
import random

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from text_support import (
    CORPUS,
    ask,
    gemma_style,
    llama3_style,
    qwen_style,
    sentencepiece_style,
    tokenizer_by_the_file,
    write_folder,
)

FRAGMENTS = [
    *["The", "ranks", " answer", "'s", "'LL", "a", "aaaa", "7", "12345", ".", " ,", "!?"],
    *[" ", "  ", "\n", "\r\n", "\t", "\0", "\x04", "\x7f", "\xa0", "\u3000", "\ufeff", "\ufffd"],
    *[
        "é",
        "e\u0301",
        "x\u0301s",
        "नमस्ते",
        "\u212a",
        "你好",
        "한",
        "мир",
        "😀",
        "👩\u200d🔬",
        "▁",
        "Ġ",
        "<0x41>",
    ],
    *["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"],
    *["<|begin_of_text|>", "<think>", "<new>", "<pad>", "<extra>", "<image>"],
    *["<bos>", "<mask>", "<end_of_turn>"],
]


def sample_texts():
    rng = random.Random(1)
    mixed = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(300)]
    return ["", *FRAGMENTS, *CORPUS, *mixed]


def old_sentencepiece():
    return sentencepiece_style(old_layout=True)


def new_sentencepiece():
    return sentencepiece_style(old_layout=False)


def without_post_processor():
    tokenizer = llama3_style()
    tokenizer.post_processor = None
    return tokenizer


def truncating_and_padding():
    tokenizer = llama3_style()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32, pad_token="<|eot_id|>")
    return tokenizer


def with_greedy_added_token():
    tokenizer = llama3_style()
    tokenizer.add_tokens([AddedToken("<new>", lstrip=True, rstrip=True)])
    return tokenizer


def word_level():
    words = ["<unk>", "The", "ranks", "answer", "a", "."]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def unigram():
    pieces = ["<unk>", "▁", "▁The", "▁answer", "ranks", "a", "aa", "."]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def added_in_config():
    """Llama 3's tokens as the settings list them, with one changed and one more."""
    saved = json.loads(llama3_style().to_str())["added_tokens"]
    by_id = {token.pop("id"): token for token in saved}
    by_id[max(by_id)]["rstrip"] = True
    by_id[max(by_id) + 1] = {"content": "<new>"}
    return {"added_tokens_decoder": dict(reversed(by_id.items()))}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
NEW_TOKENS = {
    "image_token": "<image>",
    "additional_special_tokens": ["<extra>", "<think>"],
    "pad_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True, "normalized": False},
}

# The tokenizer, the model's family, tokenizer_config.json and any special_tokens_map.json.
BUILT = {
    "gemma3": (gemma_style, "gemma3_text", {"tokenizer_class": "GemmaTokenizer"}),
    "gemma3-no-class": (new_sentencepiece, "gemma3_text", {}),
    "llama2": (old_sentencepiece, "llama", LLAMA),
    "llama2-legacy": (old_sentencepiece, "llama", LLAMA | {"legacy": True}),
    "llama2-no-prefix-space": (new_sentencepiece, "llama", LLAMA | {"add_prefix_space": False}),
    "llama2-eos": (old_sentencepiece, "llama", LLAMA | {"add_eos_token": True, "legacy": None}),
    "llama2-no-bos": (new_sentencepiece, "llama", LLAMA | {"add_bos_token": False}),
    "llama2-no-class": (old_sentencepiece, "llama", {}),
    "mistral-old": (old_sentencepiece, "mistral", LLAMA),
    "mistral-new": (new_sentencepiece, "mistral", LLAMA | {"legacy": True}),
    "llama3": (llama3_style, "llama", GENERIC),
    "llama3-bos-in-config": (
        without_post_processor,
        "llama",
        GENERIC | {"add_bos_token": True, "bos_token": "<|begin_of_text|>"},
    ),
    "llama3-truncating": (truncating_and_padding, "llama", GENERIC),
    "llama3-greedy-token": (with_greedy_added_token, "llama", GENERIC),
    "llama3-added-in-config": (llama3_style, "llama", GENERIC | added_in_config()),
    "llama3-new-special-tokens": (llama3_style, "llama", GENERIC | NEW_TOKENS),
    "llama3-special-tokens-map": (llama3_style, "llama", GENERIC, {"eos_token": "<new>"}),
    "llama3-split-special": (llama3_style, "llama", GENERIC | {"split_special_tokens": True}),
    "gpt2-class": (llama3_style, "llama", {"tokenizer_class": "GPT2TokenizerFast"}),
    "gpt2-prefix-space": (qwen_style, "gpt2", {"add_prefix_space": True, "eos_token": "<think>"}),
    "qwen2": (qwen_style, "qwen2", {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None}),
    "qwen2-wrong-class": (llama3_style, "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
    "qwen2-new-special-tokens": (qwen_style, "qwen2", NEW_TOKENS),
    "qwen3": (qwen_style, "qwen3", {}),
    "qwen3-generic": (qwen_style, "qwen3", GENERIC),
    "qwen3_5": (qwen_style, "qwen3_5", {}),
    "qwen3_5-new-special-tokens": (qwen_style, "qwen3_5_moe", NEW_TOKENS),
    "qwen3_5-old-class": (qwen_style, "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
    "word-level": (word_level, "llama", GENERIC),
    "unigram": (unigram, "llama", GENERIC),
}
PUBLISHED = ["smollm2", "gpt2"]


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    if request.param in PUBLISHED:
        folder = request.getfixturevalue(request.param)
    else:
        build, *settings = BUILT[request.param]
        folder = write_folder(tmp_path_factory.mktemp("tokenizer"), build(), *settings)
    return folder, tokenizer_by_the_file(folder)


every_tokenizer = pytest.mark.parametrize("case", [*PUBLISHED, *BUILT], indirect=True)


def stream(prompt_ids, ids, stops=()):
    return {"action": "stream", "prompt_ids": prompt_ids, "ids": ids, "stops": stops}


@every_tokenizer
def test_ids_are_equal(case):
    folder, reference = case
    inputs = [(text, special) for text in sample_texts() for special in (True, False)]
    answers = ask(folder, [{"action": "encode", "text": t, "special": s} for t, s in inputs])
    for (text, special), ids in zip(inputs, answers, strict=True):
        assert ids == reference.encode(text, add_special_tokens=special), repr(text)


def test_the_default_models_digits_step_is_kept_though_its_class_has_none(smollm2):
    text = "Steps:\n\n1. a\n2. b\n\n 10. c"
    [ids] = ask(smollm2, [{"action": "encode", "text": text, "special": True}])
    assert ids == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    assert len(ids) == 15


def test_qwen3_5_keeps_its_own_pattern_though_it_names_qwen2s_class(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    marked = ["नमस्ते", "สวัสดี", "x\u0301s"]
    tokenizer.train_from_iterator([*CORPUS, *marked], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    write_folder(tmp_path, tokenizer, "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"})
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    texts = [*sample_texts(), *marked]
    answers = ask(tmp_path, [{"action": "encode", "text": t, "special": True} for t in texts])
    assert answers == [reference.encode(text).ids for text in texts]
    assert answers[-1] != AutoTokenizer.from_pretrained(tmp_path).encode(texts[-1])


@every_tokenizer
def test_any_ids_decode_alike_even_those_of_a_padded_vocabulary(case):
    folder, reference = case
    rng = random.Random(2)
    size = len(reference)
    inputs = [rng.choices(range(size), k=8) for _ in range(200)]
    inputs += [list(range(min(size, 300))), list(range(max(size - 20, 0), size + 20))]
    answers = ask(folder, [{"action": "decode", "ids": ids} for ids in inputs])
    assert answers == [reference.decode(ids, skip_special_tokens=True) for ids in inputs]


@every_tokenizer
def test_streamed_pieces_are_what_the_reply_adds_to_the_prompt(case):
    folder, reference = case
    texts = sample_texts()
    pairs = [
        (reference.encode(prompt), reference.encode(reply, add_special_tokens=False))
        for prompt, reply in zip(texts, reversed(texts), strict=True)
    ]
    answers = ask(folder, [stream(*pair) for pair in pairs])
    for (prompt, reply), pieces in zip(pairs, answers, strict=True):
        shown = reference.decode(prompt, skip_special_tokens=True) + "".join(pieces)
        assert shown == reference.decode(prompt + reply, skip_special_tokens=True)


@every_tokenizer
def test_the_token_count_is_never_under_its_bound(case):
    folder, reference = case
    repeated = [" ", "a", "\x04", "\u1fbe\u0308\u0301", "😀", "<|begin_of_text|>", "-"]
    texts = [part * 2000 + "<new><pad>" for part in repeated]
    bounds = ask(folder, [{"action": "min_token_count", "text": text} for text in texts])
    for text, bound in zip(texts, bounds, strict=True):
        assert bound <= len(reference.encode(text, add_special_tokens=False)), repr(text[:20])


like_the_real_ones = pytest.mark.parametrize(
    "case", [*PUBLISHED, "gemma3", "llama2", "mistral-old", "llama3", "qwen2"], indirect=True
)


@like_the_real_ones
def test_a_long_run_of_one_letter_is_encoded_and_a_huge_one_is_known_to_be_long(case):
    folder, reference = case
    ids, bound = ask(
        folder,
        [
            {"action": "encode", "text": "a" * 150_000, "special": True},
            {"action": "min_token_count", "text": "a" * 5_000_000},
        ],
    )
    assert ids == reference.encode("a" * 150_000)
    assert bound > 8192


@like_the_real_ones
def test_an_emoji_and_a_stop_string_are_never_sent_in_part(case):
    folder, reference = case
    prompt = reference.encode("Say")
    emoji = reference.encode("🦩", add_special_tokens=False)
    stop = "END\nof it"
    reply = reference.encode(f"yes{stop} and more", add_special_tokens=False)
    assert len(emoji) > 1
    assert len(reference.encode(stop, add_special_tokens=False)) >= 3

    emoji_pieces, cut_pieces = ask(folder, [stream(prompt, emoji), stream(prompt, reply, [stop])])
    assert [piece for piece in emoji_pieces if piece.strip()] == ["🦩"]
    assert "".join(cut_pieces).lstrip() == "yes"
