"""What the tests of src/text share: the tool, and tokenizers trained in each family's style."""

import json
import subprocess
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

TOOL = Path(__file__).parents[3] / "build/release/bin/text_tool"

CORPUS = [
    "The ranks add their rows in one order, and the answer is the same on any number of them.",
    "It's 12345 tokens, isn't it? They'll say 2024 or 100000.",
    "def main():\n    return  [1, 2]\n\n\n",
    "Un café naïve, 你好世界, привет мир",
    "aaaaaaaaaaaaaaaa                ",
]


def ask(folder, requests):
    done = subprocess.run(
        [TOOL, folder], input=json.dumps(requests), capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def tokenizer_by_the_file(folder):
    """The steps of tokenizer.json, with the tokens that transformers adds or hides."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    theirs = AutoTokenizer.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    saved = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(theirs.backend_tokenizer.get_added_tokens_decoder().items()):
        own = saved.get(token.content, token)
        own.special |= token.special
        tokenizer.add_tokens([own])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, split_special_tokens=theirs.split_special_tokens
    )


def add_bos(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def sentencepiece_style(*, old_layout):
    """Llama 2 and Mistral. Older files put the word marks in with a normalizer."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.Metaspace()
    reserved = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator([line.replace("\n", " ") for line in CORPUS], trainer)
    trained = json.loads(tokenizer.to_str())["model"]

    merges = [tuple(pair) for pair in trained["merges"]]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(trained["vocab"], merges, **options))
    if old_layout:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    strip = decoders.Strip(" ", left=1)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(reserved[:3])
    add_bos(tokenizer, "<s>")
    return tokenizer


def gemma_style():
    """No word mark comes before the first word, and a turn ends in a token other than EOS."""
    tokenizer = sentencepiece_style(old_layout=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"])
    tokenizer.add_tokens(["\n", "\n\n"])
    add_bos(tokenizer, "<bos>")
    return tokenizer


def byte_level_style(digits, special_tokens, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    words = Regex(
        rf"(?i:'s|'ll)| ?\p{{L}}+|\p{{N}}{{1,{digits}}}|\s+(?!\S)|\s+|[^\s\p{{L}}\p{{N}}]+"
    )
    tokenizer.pre_tokenizer = pre.Sequence(
        [pre.Split(words, "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def llama3_style():
    tokenizer = byte_level_style(3, ["<|begin_of_text|>", "<|eot_id|>"], ignore_merges=True)
    add_bos(tokenizer, "<|begin_of_text|>")
    return tokenizer


def qwen_style():
    tokenizer = byte_level_style(1, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def write_folder(folder, tokenizer, family, config, special_tokens_map=None):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if special_tokens_map is not None:
        (folder / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    return folder
