"""Times a cold start: from starting a process until it prints the token after a short prompt.

Both engines read the same bf16 safetensors file, from the page cache. shardlm makes its format
from that, while transformers keeps bf16. As a program, this file is transformers' side.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from engines import appearing_whole
from shapes import Config

PROMPT_IDS = list(range(10, 26))


def random_folder(cache: Path, name: str, config: Config) -> Path:
    folder = cache / f"random-{name}"
    if not folder.exists():
        import torch_engine

        with appearing_whole(folder) as partial:
            torch_engine.build_transformers(config, "bf16", "cpu").save_pretrained(partial)
    return folder


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(2**20)
    for each in path.iterdir() if path.is_dir() else [path]:
        with each.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def first_line_of(*command: object) -> tuple[float, bytes]:
    """The seconds until a program's first line of output, and that line."""
    words = [str(word) for word in command]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(words)} ended with {process.returncode}")
    return seconds, line


def time_shardlm(program: Path, folder: Path, *flags: str) -> float:
    prompt = ("--prompt-ids", ",".join(map(str, PROMPT_IDS)))
    reply = ("--max-tokens", 1, "--temperature", 0, "--json")
    return first_line_of(program, "generate", "--model", folder, *prompt, *reply, *flags)[0]


def time_transformers(folder: Path, threads: int) -> tuple[float, float]:
    """The whole time, and the part of it after Python has imported everything."""
    seconds, line = first_line_of(sys.executable, __file__, folder, threads)
    return seconds, json.loads(line)["seconds_after_imports"]


def main() -> None:
    import torch
    import transformers

    folder, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    transformers.logging.disable_progress_bar()
    # Looking the class up imports its module.
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        type(transformers.AutoConfig.from_pretrained(folder))
    ]
    start = time.perf_counter()
    model = model_class.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.inference_mode():
        token = model(torch.tensor([PROMPT_IDS]), logits_to_keep=1).logits.argmax().item()
    seconds = time.perf_counter() - start
    print(json.dumps({"token": token, "seconds_after_imports": seconds}), flush=True)


if __name__ == "__main__":
    main()
