"""`perplexity` holds a long text's ids and little else, and says so when memory runs out."""

import json
import os
import random
import subprocess

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from jobs import assert_one_error, start
from program import SHARDLM, flags, report, run

CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1, "vocab_size": 16}


@pytest.fixture(scope="module")
def word_model(tmp_path_factory):
    """A tiny model whose tokenizer knows a few words, the last of which the model lacks."""
    folder = tmp_path_factory.mktemp("words")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    model = folder / "model"
    values = {"from_scratch": True, "steps": 1, "batch_size": 1}
    result = run("train", *flags(model=folder, data=folder / "rows.jsonl", output=model, **values))
    assert result.returncode == 0, result.stderr
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "ebb": 1, "flood": 2, "beyond": 16}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    return model


def test_every_token_of_a_text_in_several_pieces_is_scored(word_model, tmp_path):
    words = random.Random(0).choices(["ebb", "flood", "slack-water"], k=20_000)
    (tmp_path / "text").write_text(" ".join(words))
    ids = Tokenizer.from_file(str(word_model / "tokenizer.json")).encode(" ".join(words)).ids
    result = report("perplexity", model=word_model, text=tmp_path / "text", max_length=100)
    assert result["targets"] == len(ids) - len(range(0, len(ids), 100))


def test_memory_stays_near_that_of_the_ids(word_model, tmp_path):
    def peak_mib(words):
        # The last token ends the run once all are read, which saves scoring them.
        (tmp_path / "text").write_text("ebb " * words + "beyond")
        arguments = flags(model=word_model, text=tmp_path / "text")
        with start(SHARDLM, "perplexity", *arguments, stdout=subprocess.DEVNULL) as job:
            assert "has token 16" in job.stderr.read()
            return os.wait4(job.pid, 0)[2].ru_maxrss / 1024

    assert peak_mib(2**19) < peak_mib(1) + 32


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tokenizer_that_runs_out_of_memory_gives_one_line(word_model, tmp_path, ranks):
    # One word has no place at which to cut it.
    (tmp_path / "text").write_text("e" * 2**25)
    arguments = flags(model=word_model, text=tmp_path / "text", ranks=ranks, threads=1)
    script = 'ulimit -v 600000 && exec "$@"'
    result = run("-c", script, "sh", SHARDLM, "perplexity", *arguments, program="sh")
    assert_one_error(result, 1, "out of memory")
