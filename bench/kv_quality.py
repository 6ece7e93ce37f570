"""Measures what an 8-bit KV cache adds to the KL divergence of q8 and q4 from shardlm's own f32."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from engines import output_of, print_header, print_row
from gguf_files import model_name
from tokenizers import Tokenizer

CASES = [(weights, cache) for weights in ("q8", "q4") for cache in ("bf16", "q8")]


def predict(tool: Path, model: Path, weights: str, cache: str, ids: list[int]) -> np.ndarray:
    """The log-probabilities at the second half of the positions."""
    with tempfile.NamedTemporaryFile() as output:
        output_of(tool, model, weights, ",".join(map(str, ids)), output.name, f"kv={cache}")
        logits = np.fromfile(output.name, np.float32).reshape(len(ids), -1)[len(ids) // 2 :]
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, np.float64, keepdims=True))
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="Hugging Face folders")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens")
    parser.add_argument("--tool", type=Path, default=Path("build/release/bin/infer_tool"))
    given = parser.parse_args()
    text = given.text.read_text()[: given.windows * 512 * 16]
    print_header("Model", "Weights", "With a bf16 cache", "With a q8 cache", "Added")
    for model in given.models:
        ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
        divergences = dict.fromkeys(CASES, 0.0)
        for start in range(0, given.windows * 512, 512):
            window = ids[start : start + 512]
            exact = predict(given.tool, model, "f32", "f32", window)
            for case in CASES:
                terms = np.exp(exact) * (exact - predict(given.tool, model, *case, window))
                divergences[case] += terms.sum(1, np.float64).mean() / given.windows
        for weights in ("q8", "q4"):
            wide, narrow = divergences[weights, "bf16"], divergences[weights, "q8"]
            cells = (f"{wide:.5f}", f"{narrow:.5f}", f"{narrow / wide - 1:.1%}")
            print_row(model_name(model), weights, *cells)


if __name__ == "__main__":
    main()
