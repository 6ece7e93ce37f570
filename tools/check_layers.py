"""Checks the rules that keep the folders of src/ and the public headers apart."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer includes only itself and those before it.
LAYERS = (
    "base",
    "formats",
    "text",
    "device",
    "comm",
    "model",
    "infer",
    "train",
    "runtime",
    "measure",
    "serve",
    "launch",
    "remote",
    "api",
    "cli",
)
BACK_ENDS = ("device/cpu/", "device/cuda/")
SUFFIXES = {".h", ".cpp", ".cuh", ".cu"}

INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')
PUBLIC_HEADER = re.compile(r"\w+|mpi\.h|shardlm/\w+\.h")
CONDITIONAL = re.compile(r"\s*#\s*if")
# Streams, and calls that are not to a member, that print, exit, take signals or start processes.
PROCESS_CONTROL = re.compile(
    r"\b(?:std::(?:cout|cerr|clog)|stdout|stderr|STDOUT_FILENO|STDERR_FILENO)\b"
    r"|(?<![\w.>:])(?:std::|::)?"
    r"(?:printf|puts|putchar|perror|exit|_exit|_Exit|quick_exit|abort|terminate"
    r"|signal|sigaction|fork|system|popen|exec[lv]p?e?|posix_spawnp?)(?=\()"
)
COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL
)


def code_only(source: str) -> str:
    """Drops comments and literals, and keeps the line numbers."""
    return COMMENT_OR_LITERAL.sub(lambda match: "\n" * match[0].count("\n"), source)


def line_faults(name: str, line: str, code: str) -> Iterator[str]:
    layer = name.split("/")[0]
    if "#" in code and (include := INCLUDE.match(line)):
        delimiter, header = include.groups()
        folder = header.split("/")[0]
        if ".." in header.split("/"):
            yield f"name {header} by its path from src/"
        elif folder == "shardlm" and layer != "api":
            yield f"only api may include {header}"
        elif header == "shardlm/shardlm.h":
            yield f"include the parts of {header}, whose names would clash with the engine's"
        elif folder in LAYERS[LAYERS.index(layer) + 1 :]:
            yield f"{layer} may not include {header}, which is in a later layer"
        elif delimiter == "<" and header == "mpi.h" and layer not in ("comm", "launch", "api"):
            yield f"{layer} may reach MPI only through comm"
    if CONDITIONAL.match(code) and not name.startswith(BACK_ENDS):
        yield "only a back end may compile conditionally"
    if layer not in ("launch", "cli") and (use := PROCESS_CONTROL.search(code)):
        yield f"only launch and cli may use {use[0]}"


def public_line_faults(line: str, code: str) -> Iterator[str]:
    include = INCLUDE.match(line) if "#" in code else None
    if include and not (include[1] == "<" and PUBLIC_HEADER.fullmatch(include[2])):
        yield f"a public header may include only its like, mpi.h and standard C++, not {include[2]}"
    if CONDITIONAL.match(code):
        yield "a public header must be the same for every caller"


def numbered_lines(path: Path) -> Iterator[tuple[int, tuple[str, str]]]:
    source = path.read_text(encoding="utf-8")
    return enumerate(zip(source.split("\n"), code_only(source).split("\n"), strict=True), start=1)


def faults(src: Path) -> Iterator[str]:
    for path in sorted(src.rglob("*")):
        if path.suffix not in SUFFIXES:
            continue
        name = path.relative_to(src).as_posix()
        if name.split("/")[0] not in LAYERS:
            yield f"src/{name}:1: this file is in no known layer"
            continue
        for number, (line, code) in numbered_lines(path):
            for fault in line_faults(name, line, code):
                yield f"src/{name}:{number}: {fault}"


def public_faults(include: Path) -> Iterator[str]:
    for path in sorted(include.rglob("*.h")):
        for number, (line, code) in numbered_lines(path):
            for fault in public_line_faults(line, code):
                yield f"include/{path.relative_to(include)}:{number}: {fault}"


if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    sys.exit("\n".join([*faults(root / "src"), *public_faults(root / "include")]) or None)
