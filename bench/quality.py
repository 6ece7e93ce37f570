"""Compares what q8, q6 and q4 lose with what llama.cpp's own files of about their sizes lose.

llama-perplexity tokenizes the text, and saves its f32 model's predictions for the second half of
each window. Every row is scored on those tokens and against those predictions, by its formula.
shardlm's f32 row shows how closely the two programs agree to begin with.
"""

import argparse
import hashlib
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import gguf_files
import numpy as np
from engines import appearing_whole, output_of, print_header, print_row

WINDOW = 512
FIRST_SCORED = WINDOW // 2
SCORED = WINDOW - 1 - FIRST_SCORED
# The saved predictions reach no lower, so the divergence leaves out the tokens below.
LEAST_LOG_PROBABILITY = -16
RIVALS = {"f32": [], "q8": ["Q8_0"], "q6": ["Q6_K"], "q4": ["Q4_K_M", "Q4_0", "IQ4_XS"]}


def read_predictions(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each window's tokens, and the log-probabilities at its scored positions."""
    with path.open("rb") as file:
        signature = file.read(8)
        window, vocabulary, windows = map(int, np.fromfile(file, np.int32, 3))
        if (signature, window) != (b"_logits_", WINDOW):
            raise SystemExit(f"{path} does not hold llama-perplexity's predictions; delete it")
        steps = ("steps", np.uint16, vocabulary + vocabulary % 2)
        layout = np.dtype([("scale", np.float32, (1,)), ("least", np.float32, (1,)), steps])
        for tokens in np.fromfile(file, np.int32, windows * WINDOW).reshape(windows, WINDOW):
            rows = np.fromfile(file, layout, SCORED)
            yield tokens, rows["least"] + rows["scale"] * rows["steps"][:, :vocabulary]


def added_bos(file: Path) -> int | None:
    """llama-perplexity puts it in place of each window's first token."""
    fields = gguf.GGUFReader(file).fields
    adds = fields.get("tokenizer.ggml.add_bos_token")
    return (
        int(fields["tokenizer.ggml.bos_token_id"].contents()) if adds and adds.contents() else None
    )


def score_shardlm(
    tool: Path, model: Path, weights: str, predictions: Path, bos: int | None
) -> tuple[float, float]:
    """Perplexity, and the mean KL divergence."""
    losses, divergences = [], []
    with tempfile.NamedTemporaryFile() as output:
        for tokens, exact in read_predictions(predictions):
            if bos is not None:
                tokens[0] = bos
            ids = ",".join(map(str, tokens))
            # As by default.
            output_of(tool, model, weights, ids, output.name, *["kv=q8"] * (weights == "q4"))
            logits = np.memmap(output.name, np.float32, "r").reshape(WINDOW, -1)[FIRST_SCORED:-1]
            ours = logits - logits.max(1, keepdims=True)
            ours -= np.log(np.exp(ours).sum(1, np.float64, keepdims=True))
            losses.append(-ours[np.arange(SCORED), tokens[FIRST_SCORED + 1 :]].mean())
            terms = np.exp(exact) * (exact - ours) * (exact > LEAST_LOG_PROBABILITY)
            divergences.append(terms.sum(dtype=np.float64) / SCORED)
    return math.exp(np.mean(losses)), float(np.mean(divergences))


def score_peer(programs: Path, file: Path, predictions: Path) -> tuple[float, float]:
    log = predictions.with_name(f"{predictions.stem}-{file.stem}.log")
    if not log.exists():
        flags = ("-c", WINDOW, "--kl-divergence-base", predictions, "--kl-divergence")
        log.write_text(output_of(programs / "llama-perplexity", "-m", file, *flags))
    found = re.search(r"Mean PPL\(Q\) +: +(\S+).*Mean +KLD: +(\S+)", log.read_text(), re.DOTALL)
    if not found:
        raise SystemExit(f"{log} has no figures; read it, then delete it")
    return float(found[1]), float(found[2])


def compare(model: Path, given: argparse.Namespace) -> None:
    def file_of(kind: str) -> Path:
        return gguf_files.converted_file(given.cache, model, kind, given.converter, given.llama)

    name = gguf_files.model_name(model)
    digest = hashlib.sha256(given.text.read_bytes()).hexdigest()[:8]
    predictions = given.cache / f"{name}-{digest}-{given.windows}.predictions"
    if not predictions.exists():
        with appearing_whole(predictions) as partial:
            output_of(
                given.llama / "llama-perplexity",
                *("-m", file_of("F32"), "-ctk", "f32", "-ctv", "f32", "-fa", "off"),
                *("-f", given.text, "-c", WINDOW, "--chunks", given.windows),
                *("--kl-divergence-base", partial),
            )

    def print_score(engine: str, size_mb: float, score: tuple[float, float]) -> None:
        print_row(name, engine, f"{size_mb:.1f}", f"{score[0]:.3f}", f"{score[1]:.5f}")

    bos = added_bos(file_of("F32"))
    for weights in given.formats:
        for kind in RIVALS[weights]:
            file = file_of(kind)
            tensors = gguf_files.tensor_bytes(file) / 2**20
            print_score(f"llama.cpp {kind}", tensors, score_peer(given.llama, file, predictions))
        flags = ("--model", model, "--weights", weights, "--json")
        [rank] = json.loads(output_of(given.programs / "shardlm", "plan", *flags))["ranks"]
        score = score_shardlm(given.programs / "infer_tool", model, weights, predictions, bos)
        print_score(f"shardlm {weights}", rank["weights_mb"], score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="Hugging Face folders")
    add("--text", type=Path, required=True)
    add("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    add("--formats", nargs="+", choices=RIVALS, default=list(RIVALS))
    add("--programs", type=Path, default=Path("build/release/bin"), help="shardlm and infer_tool")
    gguf_files.add_conversion_flags(parser)
    given = parser.parse_args()
    print_header("Model", "Weights", "MiB of tensors", "Perplexity", "KL divergence from f32")
    for model in given.models:
        compare(model, given)


if __name__ == "__main__":
    main()
