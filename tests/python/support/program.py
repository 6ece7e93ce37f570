"""Runs the built programs."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
BIN = Path(os.environ.get("SHARDLM_TEST_BIN", ROOT / "build" / "release" / "bin"))
SHARDLM = BIN / "shardlm"


def find_or_skip(*names, path=None):
    """The path of a system's program that has one of these names. CI installs them all."""
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    give_up = pytest.fail if os.environ.get("SHARDLM_TEST_NO_MISSING_PROGRAMS") else pytest.skip
    return give_up(f"needs {names[0]} on PATH")


def run(*arguments, program=SHARDLM, stdin="", env=None, timeout_s=120):
    """Runs to the end, whatever the exit code. `env` adds to the environment."""
    command = [str(part) for part in (program, *arguments)]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env={**os.environ, **(env or {})},
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout=timeout_s)
        except BaseException:
            # The whole group, so that the launcher goes too and takes its ranks along.
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def flags(**values):
    """flags(max_tokens=4, ignore_eos=True, split=[2, 1]) spells those as command-line flags."""
    arguments = []
    for name, value in values.items():
        if value is None or value is False:
            continue
        arguments.append("--" + name.replace("_", "-"))
        if isinstance(value, list | tuple):
            arguments.append(",".join(map(str, value)))
        elif value is not True:
            arguments.append(str(value))
    return arguments


def without_counts(result):
    """The length of a draft follows the clock."""
    return {key: value for key, value in result.items() if key not in ("drafted", "accepted")}


def generate_with_counts(model, **values):
    result = run("generate", *flags(model=model, json=True, **values))
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.split("\n") if line]


def generate(model, **values):
    """Runs `generate --json` with those flags, and returns a result for each prompt."""
    return [without_counts(result) for result in generate_with_counts(model, **values)]


def report(command, **values):
    """Runs a subcommand whose --json prints one object."""
    result = run(command, *flags(json=True, **values))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
