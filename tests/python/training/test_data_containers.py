"""The same rows give the same tokens in Parquet, compressed, or as a folder of shards."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from data_support import assistant, dry_run, model_folder, refusal, token_rows, user
from program import SHARDLM, flags, run, write_json_lines
from references import import_pyarrow
from small_runs import read_json_lines

pa = import_pyarrow()

TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}
{{- m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
WORDS = [
    "the",
    " answer",
    " ",
    "\n",
    "\r\n",
    '"',
    "\\",
    ",",
    "é",
    "你好",
    "😀",
    "\t",
    "\x7f",
    " 12",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), "qwen", TEMPLATE)


def text_of(generator):
    return "a" + "".join(generator.choices(WORDS, k=generator.randint(0, 12)))


def call(**arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


def random_rows(generator, count):
    """Of every kind that may share a file, so that each column has nulls."""

    def text():
        return text_of(generator)

    def reply():
        calls = [None, call(port=text()), call(hour=generator.randint(0, 23), depths=[0.1, 2.5])]
        calls = generator.choice(calls)
        return assistant(text(), **{"tool_calls": calls} if calls else {})

    kinds = [
        lambda: {"text": text()},
        lambda: {"prompt": text(), "completion": text()},
        lambda: {"input_ids": generator.choices(range(300), k=generator.randint(1, 9))},
        lambda: {"messages": [user(text()), reply(), user(text()), reply()]},
        lambda: {"instruction": text(), "output": text(), "history": [[text(), text()]]},
    ]
    return [generator.choice(kinds)() for _ in range(count)]


def write_parquet(path, rows, **options):
    columns = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in columns})
    path.parent.mkdir(parents=True, exist_ok=True)
    pa.parquet.write_table(table, path, **options)
    return path


def zstd(data):
    return pa.compress(data, codec="zstd", asbytes=True)


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_reads_as_json_lines_however_it_was_written(model, tmp_path, codec):
    generator = random.Random(codec)
    rows = random_rows(generator, 150)
    expected = token_rows(model, tmp_path, rows)
    for _ in range(4):
        options = {
            "row_group_size": generator.choice([1, 7, 1000]),
            "data_page_size": generator.choice([64, 1 << 20]),
            "write_batch_size": generator.choice([3, 1024]),
            "data_page_version": generator.choice(["1.0", "2.0"]),
            "use_dictionary": generator.random() < 0.5,
            "use_compliant_nested_type": generator.random() < 0.5,
            "write_page_checksum": generator.random() < 0.5,
        }
        path = write_parquet(tmp_path / "rows", rows, compression=codec, **options)
        assert dry_run(model, path)["data"] == expected, options


def test_parquet_columns_of_every_type(model, tmp_path):
    message = {"role": "assistant", "content": "Six.", "tool_calls": call(b=1, a=None)}
    columns = {
        "Question": pa.array([b"Tide?"], pa.binary()),
        "reply": pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(message)], pa.json_())),
        "system": pa.array(["Be brief."], pa.large_string()).dictionary_encode(),
        "tools": pa.array([[[("depth", 0.1)]]], pa.list_(pa.map_(pa.string(), pa.float32()))),
        "weight": pa.array([1], pa.uint8()),
        "images": pa.array([[]], pa.list_(pa.binary())),
        "context": pa.nulls(1),
        "day": [datetime.datetime(2020, 1, 1)],
        "price": [decimal.Decimal("1.5")],
        "embedding": [b"\xff" * (20 << 20)],
    }
    pa.parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    row = {"prompt": "Tide?", "completion": [message], "system": "Be brief."}
    read = dry_run(model, tmp_path / "rows.parquet", columns="prompt=question,completion=reply")
    assert read["data"] == token_rows(model, tmp_path, [row | {"tools": [{"depth": 0.1}]}])


def test_bad_parquet_is_named_with_its_row(model, tmp_path):
    def cause(rows, **options):
        return refusal(model, write_parquet(tmp_path / "d.parquet", rows, **options))

    rows = [{"text": "a"}] * 4
    assert "d.parquet, row 5: a row needs" in cause([*rows, {"text": None}], row_group_size=2)
    assert "but it has: q, a. Columns of other names" in cause([{"q": "a", "a": "b"}])
    assert "only text is learned" in cause([{"text": "a", "image": {"bytes": b"\xff"}}])

    path = write_parquet(tmp_path / "d.parquet", rows, compression="none", write_page_checksum=True)
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    assert "d.parquet: cannot be read as Parquet, and may be damaged" in refusal(model, path)
    path.write_bytes(whole.replace(b"\x01\0\0\0a", b"\x01\0\0\0b", 1))
    assert "d.parquet, row 1: cannot be read as Parquet" in refusal(model, path)


def text_forms(generator):
    rows = [{"prompt": text_of(generator), "completion": text_of(generator)} for _ in range(50)]
    table = io.StringIO()
    csv.writer(table).writerows([["My rows"], rows[0], *(row.values() for row in rows)])
    return {
        "rows.jsonl": "\ufeff" + "".join(json.dumps(row) + "\r\n" for row in rows),
        "rows.json": json.dumps(rows, indent=2),
        "rows.CSV": table.getvalue(),
        "book.txt": "".join(text_of(generator) for _ in range(20000)),
    }


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstd)])
def test_every_text_format_may_be_compressed(model, tmp_path, suffix, compress):
    generator = random.Random(2)
    for name, text in text_forms(generator).items():
        data, plain, packed = text.encode(), tmp_path / name, tmp_path / (name + suffix)
        plain.write_bytes(data)
        # As `cat` joins two.
        cut = generator.randrange(len(data))
        packed.write_bytes(compress(data[:cut]) + compress(data[cut:]))
        assert dry_run(model, packed) == dry_run(model, plain)
        packed.write_bytes(compress(data)[:-5])
        assert f"{packed}: cannot be read as" in refusal(model, packed)

    packed.write_bytes(compress(b'{"text": "a"}\n\n{"text": 5}\n'))
    assert f'{packed}:3: "text" must be a string' in refusal(model, packed)
    packed.write_bytes(compress(compress(b"a")))
    assert "is packed twice" in refusal(model, packed)


def test_an_archive_is_not_taken_for_text(model, tmp_path):
    with tarfile.open(tmp_path / "rows.tar.gz", "w:gz") as archive:
        archive.add(write_json_lines(tmp_path / "rows.jsonl", [{"text": "a"}]), "rows.jsonl")
    assert "is a tar archive" in refusal(model, tmp_path / "rows.tar.gz")


def lay_out(folder, names):
    """Each file has one row, of its place in `names`."""
    for number, name in enumerate(names):
        path, row = folder / name, {"input_ids": [1, number]}
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            write_parquet(path, [row])
        else:
            line = json.dumps(row).encode()
            path.write_bytes(gzip.compress(line) if name.endswith(".gz") else line)
    return folder


def numbers_in(shown):
    return [row["input_ids"][1] for row in shown["data"]]


CLUTTER = [
    *("README.md", "LICENSE.txt", ".gitattributes", "dataset_info.json", "load.py", "_SUCCESS"),
    *(".cache/huggingface/download/a.json", "__MACOSX/a.jsonl", "data/._a.parquet"),
    *("out/metrics.jsonl", "out/tensorboard/events"),
]
SHARD = "data/{}-0000{}-of-00002.parquet"
FOLDERS = [
    (["b/a.jsonl", "a.jsonl.gz", "b.json", "urls.txt"], [1, 2, 0], [1, 2, 0]),
    ([SHARD.format("train", 1), SHARD.format("train", 0), SHARD.format("test", 0)], [1, 0], [2]),
    (["train/b/0.jsonl", "train/a/0.jsonl", "dev/0.jsonl", "test/0.jsonl"], [1, 0], [2]),
    (["math_train.jsonl", "code_train.jsonl", "math_test.jsonl"], [1, 0], [2]),
    (["latest.jsonl", "eval.jsonl"], [0], [1]),
    (["test-1.jsonl", "test-2.jsonl"], [0, 1], [0, 1]),
]


@pytest.mark.parametrize(("names", "trained", "evaluated"), FOLDERS)
def test_a_folder_gives_the_shards_of_one_split_in_order(
    model, tmp_path, names, trained, evaluated
):
    folder = lay_out(tmp_path / "set", names + CLUTTER)
    arguments = flags(model=model, data=folder, eval_data=folder, dry_run=True, json=True)
    result = run("train", *arguments)
    shown = json.loads(result.stdout)
    assert (numbers_in(shown), numbers_in(shown["eval"])) == (trained, evaluated)
    left_out = [name for number, name in enumerate(names) if number not in trained]
    assert all(name in result.stderr for name in left_out)
    assert ("is also trained on" in result.stderr) == (trained == evaluated)
    assert bool(result.stderr) == bool(left_out or trained == evaluated)


UNCLEAR = [
    ([SHARD.format("train_sft", 0), SHARD.format("train_prefs", 0)], "several splits or subsets"),
    (["main/train.jsonl", "socratic/train.jsonl"], "main/train.jsonl, socratic/train.jsonl"),
    (["train.jsonl", "statistics.json"], "several splits or subsets"),
    (["valid.jsonl", "test.jsonl"], "several splits or subsets"),
    (["rows.jsonl", "rows.parquet"], "several formats"),
    ([], "is a folder with no file named"),
]


@pytest.mark.parametrize(("names", "cause"), UNCLEAR)
def test_a_folder_that_leaves_doubt_is_refused(model, tmp_path, names, cause):
    assert cause in refusal(model, lay_out(tmp_path / "set", names + CLUTTER))


def test_a_pattern_picks_shards(model, tmp_path):
    names = [SHARD.format(split, shard) for split in ("train_sft", "test_sft") for shard in (1, 0)]
    folder = lay_out(tmp_path / "set", [*names, "data/README.md"])
    assert numbers_in(dry_run(model, folder / "data/train_sft-*")) == [1, 0]
    result = run("train", *flags(model=model, data=folder / "*/*", dry_run=True, json=True))
    assert numbers_in(json.loads(result.stdout)) == [3, 2, 1, 0]
    assert "joins what look like different splits" in result.stderr
    assert "no data matches it" in refusal(model, folder / "*.csv")


def test_shards_may_be_links_or_empty_and_outnumber_descriptors(model, tmp_path):
    blobs = lay_out(tmp_path / "blobs", [f"{number:03}.jsonl.gz" for number in range(200)])
    (tmp_path / "set").mkdir()
    for blob in blobs.iterdir():
        (tmp_path / "set" / blob.name).symlink_to(blob)
    (tmp_path / "set" / "000-empty.jsonl").touch()
    arguments = flags(model=model, data=tmp_path / "set", dry_run=True, json=True)
    result = run("--nofile=64", SHARDLM, "train", *arguments, program="prlimit")
    assert numbers_in(json.loads(result.stdout)) == list(range(200))


def test_a_run_resumes_on_its_rows_in_other_containers(small_run, tmp_path):
    small_run.train(steps=4, schedule="constant", ranks=2)
    losses = small_run.metric("loss")
    rows = read_json_lines(small_run.data.read_text())
    write_parquet(tmp_path / "set/a.parquet", rows[:5])
    write_parquet(tmp_path / "set/b.parquet", rows[5:15])
    (tmp_path / "rest.zst").write_bytes(zstd(json.dumps(rows[15:]).encode()))
    small_run.train(steps=1, schedule="constant", ranks=2, overwrite=True)
    arguments = small_run.arguments(
        data=tmp_path / "set", steps=4, schedule="constant", ranks=2, resume=True
    )
    assert run(*arguments, "--data", tmp_path / "rest.zst").returncode == 0
    assert small_run.metric("loss") == losses
    assert "is also --output" in small_run.refusal(data=small_run.output, overwrite=True)


def open_files_in(folder):
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if link.readlink().is_relative_to(folder):
                yield link.parts[2], link.stat()
        except OSError:
            continue


def test_the_ranks_of_a_host_share_a_private_spool_with_no_name(small_run, tmp_path, monkeypatch):
    spools = tmp_path / "spools"
    spools.mkdir()
    monkeypatch.setenv("TMPDIR", str(spools))
    packed = tmp_path / "rows.gz"
    packed.write_bytes(gzip.compress(small_run.data.read_bytes()))
    arguments = small_run.arguments(data=packed, steps=10**6, ranks=3, json=True)
    with subprocess.Popen([SHARDLM, *arguments], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            size = small_run.data.stat().st_size
            held = [(pid, file) for pid, file in open_files_in(spools) if file.st_size == size]
            names = [path.name for path in spools.glob("shardlm-??????") if path.is_file()]
        finally:
            process.terminate()
            process.communicate()
    assert len({pid for pid, _ in held}) == 3
    assert len({file.st_ino for _, file in held}) == 1
    assert {(file.st_mode & 0o777, file.st_nlink) for _, file in held} == {(0o600, 0)}
    assert names == []


def test_a_spool_in_memory_or_out_of_reach_is_reported(model, tmp_path):
    packed = write_parquet(tmp_path / "rows.parquet", [{"text": "a"}])
    arguments = ["train", *flags(model=model, data=packed, dry_run=True)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        assert "which takes up memory" in run(*arguments, env={"TMPDIR": memory}).stderr
    result = run(*arguments, env={"TMPDIR": str(tmp_path / "missing")})
    assert result.returncode == 2
    assert "missing: cannot be written" in result.stderr
