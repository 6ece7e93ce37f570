"""Holds shardlm to llama.cpp on the same GGUF files: the ids of some texts, and the perplexity.

llama-perplexity scores the second half of each window of the first text, and shardlm is scored on
the same tokens by the same formula.
"""

import argparse
import json
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from engines import output_of, print_header, print_row
from quality import FIRST_SCORED, SCORED, WINDOW


def their_ids(programs: Path, file: Path, text: Path) -> list[int]:
    flags = ("-f", text, "--ids", "--no-escape", "--log-disable")
    ids: list[int] = json.loads(output_of(programs / "llama-tokenize", "-m", file, *flags))
    return ids


def our_ids(programs: Path, file: Path, text: Path) -> list[int]:
    request = {"action": "encode", "text": text.read_bytes().decode(), "special": True}
    command = [programs / "text_tool", file]
    answers = subprocess.check_output(command, input=json.dumps([request]).encode())
    ids: list[int] = json.loads(answers)[0]
    return ids


def their_perplexity(given: argparse.Namespace, file: Path) -> float:
    flags = ("-f", given.texts[0], "-c", WINDOW, "--chunks", given.windows, "--no-escape")
    output = output_of(given.llama / "llama-perplexity", "-m", file, *flags)
    return float(re.findall(r"Final estimate: PPL = (\S+)", output)[0])


def our_perplexity(given: argparse.Namespace, file: Path, ids: list[int]) -> float:
    losses = []
    bos = their_ids(given.llama, file, Path(os.devnull))
    with tempfile.NamedTemporaryFile() as output:
        for tokens in np.array(ids[: given.windows * WINDOW]).reshape(-1, WINDOW):
            tokens[: len(bos)] = bos
            listed = ",".join(map(str, tokens))
            output_of(given.programs / "infer_tool", file, "own", listed, output.name)
            logits = np.memmap(output.name, np.float32, "r").reshape(WINDOW, -1)[FIRST_SCORED:-1]
            logits = logits - logits.max(1, keepdims=True)
            picked = logits[np.arange(SCORED), tokens[FIRST_SCORED + 1 :]]
            losses.append((np.log(np.exp(logits).sum(1, np.float64)) - picked).mean())
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path)
    add("--texts", nargs="+", type=Path, required=True)
    add("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    add("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--programs", type=Path, default=Path("build/release/bin"), help="text_tool, infer_tool")
    given = parser.parse_args()
    print_header("File", "Texts with the same ids", "llama.cpp", "shardlm", "Difference")
    for file in given.files:
        ids = [our_ids(given.programs, file, text) for text in given.texts]
        theirs = [their_ids(given.llama, file, text) for text in given.texts]
        same = sum(own == other for own, other in zip(ids, theirs, strict=True))
        reference, ours = their_perplexity(given, file), our_perplexity(given, file, ids[0])
        figures = (f"{reference:.3f}", f"{ours:.3f}", f"{ours / reference - 1:+.2%}")
        print_row(file.stem, f"{same} of {len(ids)}", *figures)


if __name__ == "__main__":
    main()
