"""What the tests of training data share: dry runs, and model folders that have no weights."""

import json

from program import flags, report, run, write_json_lines
from text_support import llama3_style, qwen_style, sentencepiece_style, write_folder

IGNORED = -100
CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}


def model_folder(folder, style, template=None):
    """The pad token is always the EOS token."""
    tokenizer, bos, eos = {
        "llama3": lambda: (llama3_style(), "<|begin_of_text|>", "<|eot_id|>"),
        "qwen": lambda: (qwen_style(), None, "<|im_end|>"),
        "sentencepiece": lambda: (sentencepiece_style(old_layout=True), "<s>", "</s>"),
    }[style]()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "pad_token": eos,
        "chat_template": template,
    }
    folder.mkdir(exist_ok=True)
    write_folder(folder, tokenizer, "llama", settings)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def dry_run(model, data, **values):
    return report("train", model=model, data=data, dry_run=True, **values)


def token_rows(model, folder, rows, **values):
    return dry_run(model, write_json_lines(folder / "rows.jsonl", rows), **values)["data"]


def refusal(model, data, **values):
    result = run("train", *flags(model=model, data=data, dry_run=True, **values))
    assert (result.returncode, result.stdout) == (2, "")
    return result.stderr


def token_row(ids, mask):
    labels = [token if learned else IGNORED for token, learned in zip(ids, mask, strict=True)]
    return {"input_ids": ids, "labels": [IGNORED, *labels[1:]]}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}
