"""Calls a test's function where packages from pip can be imported."""

import json
import os
import sys
import tempfile
from pathlib import Path

from program import run
from small_runs import REFERENCES, TRANSFORMERS

CALL = """
import json, pathlib, runpy, sys
file, name, result = sys.argv[1:]
function = runpy.run_path(file)[name]
pathlib.Path(result).write_text(json.dumps(function(*json.load(sys.stdin))))
"""


def call_beside(packages, function, *arguments):
    """Runs a top-level function, which does its own imports, in another process. Its arguments and
    its result travel as JSON, and paths as strings."""
    with tempfile.TemporaryDirectory() as scratch:
        file, result = Path(function.__code__.co_filename), Path(scratch, "result.json")
        folders = [packages, Path(__file__).parent, *sorted(file.parents[1].iterdir())]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "HF_HOME": scratch,
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "USE_HUB_KERNELS": "NO",
        }
        called = run(
            *("-c", CALL, file, function.__name__, result),
            program=sys.executable,
            stdin=json.dumps(arguments, default=str),
            env=environment,
            timeout_s=600,
        )
        assert called.returncode == 0, called.stderr
        return json.loads(result.read_text())


def with_references(function, *arguments):
    """With the packages of env/references.txt."""
    with tempfile.TemporaryDirectory() as packages:
        for package in REFERENCES.iterdir():
            # transformers would try to import it.
            if not package.name.startswith("deepspeed"):
                Path(packages, package.name).symlink_to(package)
        return call_beside(packages, function, *arguments)


def with_newer_transformers(function, *arguments):
    """With those of env/transformers.txt."""
    assert TRANSFORMERS.is_dir(), f"{TRANSFORMERS} is missing; ./dev test installs it"
    return call_beside(TRANSFORMERS, function, *arguments)


def import_pyarrow():
    """With its Parquet and its codecs. Nothing else in the tests' process looks for it."""
    sys.path.append(str(REFERENCES))
    try:
        import pyarrow.parquet
    finally:
        sys.path.remove(str(REFERENCES))
    return pyarrow


def dataset_of(rows):
    """For such a function. With these versions, datasets fails to fingerprint a table in memory."""
    from datasets import Dataset
    from pyarrow import Table

    return Dataset(Table.from_pylist(rows), fingerprint="rows")
