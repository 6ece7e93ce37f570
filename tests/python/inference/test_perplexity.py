"""`perplexity` against transformers."""

import math

import pytest
import torch
from transformers import AutoTokenizer

from program import flags, report, run
from test_reference import TEXT, load, logits_of


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT + "\n" + TEXT[::-1][:200])
    return path


@pytest.mark.parametrize(("name", "window", "ranks"), [("gpt2", 100, 1), ("smollm2", None, 2)])
def test_the_loss_is_that_of_transformers(request, text, name, window, ranks):
    folder = request.getfixturevalue(name)
    ids, model = AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids, load(folder)
    size = window or 1024
    losses = []
    for first in range(0, len(ids) - 1, size):
        part = ids[first : first + size]
        log_probabilities = logits_of(model, part)[:-1].log_softmax(-1)
        losses += (-log_probabilities.gather(1, torch.tensor(part[1:])[:, None])).flatten().tolist()
    result = report(
        "perplexity", model=folder, text=text, weights="f32", max_length=window, ranks=ranks
    )
    assert result["targets"] == len(losses)
    assert result["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_a_file_from_windows_scores_the_same(smollm2, tmp_path):
    results = []
    for content in ("One line.\nAnother.\n", "\ufeffOne line.\r\nAnother.\r\n"):
        (tmp_path / "text").write_bytes(content.encode())
        results.append(report("perplexity", model=smollm2, text=tmp_path / "text"))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("content", "values", "words"),
    [
        (b"", {}, "two tokens"),
        (b"caf\xe9 au lait", {"ranks": 2}, "UTF-8"),
        (b"a " * 50_000 + b"\xe9", {}, "100000"),
        (b"a b c", {"max_length": 1025}, "context of 1024"),
    ],
    ids=["empty", "latin-1", "late latin-1", "window"],
)
def test_bad_input_is_named(gpt2, tmp_path, content, values, words):
    (tmp_path / "text").write_bytes(content)
    result = run("perplexity", *flags(model=gpt2, text=tmp_path / "text", **values))
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
