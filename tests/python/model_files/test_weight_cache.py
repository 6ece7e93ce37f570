"""--weight-cache changes no bit, and notices every reason not to trust a file."""

import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from program import SHARDLM, flags, generate, report, run, without_counts
from test_auto_split import last_split
from tiny_models import edit_json, prompt_ids

OPTIONS = {"prompt_ids": prompt_ids(9), "max_tokens": 4, "temperature": 0, "weights": "q4"}


class Cache:
    def __init__(self, model, folder):
        self.model = model
        self.folder = folder

    def start(self, command=(SHARDLM,), **values):
        """Checks the reply against one made without the cache, and returns what was said of it."""
        options = OPTIONS | values
        arguments = flags(model=self.model, weight_cache=self.folder, json=True, **options)
        result = run(*command[1:], "generate", *arguments, program=command[0])
        assert result.returncode == 0, result.stderr
        assert [without_counts(json.loads(result.stdout))] == generate(self.model, **options)
        return "\n".join(line for line in result.stderr.splitlines() if str(self.folder) in line)

    def files(self):
        return {path: path.stat().st_ctime_ns for path in self.folder.iterdir()}

    def assert_rebuilt(self, reason, **values):
        before = self.files()
        assert reason in self.start(**values)
        assert self.files().keys() == before.keys()
        assert self.start(**values) == ""


@pytest.fixture
def cache(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama-biases"), tmp_path / "model")
    return Cache(model, tmp_path / "new" / "cache")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"weights": "bf16", "ranks": 3, "stages": 2}),
        ("qwen3_moe", {"weights": "q4", "ranks": 2}),
        ("qwen3_5_moe", {"weights": "q8", "ranks": 1}),
    ],
)
def test_a_second_start_reads_each_ranks_file(name, options, tiny_model, tmp_path):
    cache = Cache(tiny_model(name), tmp_path)
    assert cache.start(**options) == ""
    written = cache.files()
    assert len(written) == options["ranks"]
    assert cache.start(threads=3, **options) == ""
    assert cache.files() == written


def test_formats_and_rank_counts_keep_their_own_files_and_splits_share_them(cache):
    for options in ({}, {"weights": "q8"}, {"ranks": 2}, {}):
        assert cache.start(**options) == ""
    assert len(cache.files()) == 4
    cache.assert_rebuilt("another split", split=[3, 1])


def test_split_auto_says_how_to_keep_the_files(cache):
    arguments = flags(model=cache.model, weight_cache=cache.folder, ranks=2, **OPTIONS)
    log = run("generate", *arguments, "--split", "auto").stderr
    assert log.count("to reuse --weight-cache") == 1
    written = cache.files()
    again = run("generate", *arguments, "--split", last_split(log))
    assert (again.returncode, "to reuse" in again.stderr) == (0, False)
    assert cache.files() == written


def test_edited_weights_are_noticed_though_size_and_time_are_kept(cache):
    cache.start()
    path = cache.model / "model.safetensors"
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    cache.assert_rebuilt("files changed")
    edit_json(cache.model / "config.json", rms_norm_eps=0.5)
    cache.assert_rebuilt("files changed")


def test_an_adapter_is_a_part_of_the_key(cache, tmp_path):
    def save_adapter(value):
        module = "base_model.model.model.layers.0.self_attn.q_proj"
        factors = {"lora_A": torch.full((1, 64), value), "lora_B": torch.ones(64, 1)}
        tensors = {f"{module}.{name}.weight": each for name, each in factors.items()}
        save_file(tensors, tmp_path / "adapter_model.safetensors")

    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1}')
    save_adapter(0.01)
    assert cache.start() == cache.start(adapter=tmp_path) == ""
    save_adapter(0.02)
    cache.assert_rebuilt("files changed", adapter=tmp_path)


def test_another_build_does_not_trust_the_file(cache, tmp_path):
    cache.start()
    program = shutil.copy(SHARDLM, tmp_path / "shardlm")
    with program.open("ab") as file:
        file.write(b"x")
    cache.assert_rebuilt("another build", command=[program])


def test_a_damaged_file_is_made_anew(cache):
    cache.start()
    [path] = cache.files()
    good = path.read_bytes()
    # Noise would also spoil the padding, which packing does not write.
    noise = good[:4096] + b"\xff" * (len(good) - 4096)
    for bad in (good[:-1] + bytes([good[-1] ^ 1]), noise, good[:-1], b"x" + good[1:], b""):
        path.write_bytes(bad)
        assert "is damaged" in cache.start()
        assert path.read_bytes() == good


def test_a_folder_that_cannot_take_the_file_is_only_a_warning(cache):
    limited = ["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh", SHARDLM]
    assert "warning: the weights are not cached" in cache.start(limited)
    assert cache.files() == {}
    cache.folder = cache.model / "config.json" / "cache"
    arguments = flags(model=cache.model, weight_cache=cache.folder, **OPTIONS)
    result = run("generate", *arguments)
    assert result.returncode == 0
    assert "warning: the weights are not cached" in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cached_copy_does_not_hide_a_model_that_has_gone_bad(cache, ranks):
    cache.start(ranks=ranks)
    os.truncate(cache.model / "model.safetensors", 9000)
    arguments = flags(model=cache.model, weight_cache=cache.folder, ranks=ranks, **OPTIONS)
    result = run("generate", *arguments)
    assert result.returncode == 2
    assert "model.safetensors: is truncated" in result.stderr


def test_a_file_is_no_folder(cache):
    arguments = flags(model=cache.model, weight_cache=cache.model / "config.json", **OPTIONS)
    result = run("generate", *arguments)
    assert result.returncode == 2
    assert "--weight-cache" in result.stderr


def test_a_temporary_file_stays_only_while_its_writer_lives(cache):
    cache.start()
    [path] = cache.files()
    partial = path.rename(f"{path}.partial")
    other_models = cache.folder / "other.weights.partial"
    other_models.write_text("x")
    notes = cache.folder / "notes.partial"
    notes.write_text("x")
    with partial.open("r+") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        assert cache.start() == ""
        assert cache.files().keys() == {partial, notes}
    assert cache.start() == ""
    assert cache.files().keys() == {path, notes}


def test_jobs_that_start_at_once_leave_one_good_file(cache):
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda _: cache.start(threads=1), range(4))) == {""}
    written = cache.files()
    assert len(written) == 1
    assert cache.start() == ""
    assert cache.files() == written


def test_random_weights_are_cached_within_the_memory_bound(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 1, "vocab_size": 80000, "n_positions": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    common = {"model": tmp_path, "weights": "f32"}
    [planned] = report("plan", **common)["ranks"]
    short = {"input_length": 2, "output_length": 2, "warm_up": 0, "iterations": 1}
    cache = Cache(tmp_path, tmp_path / "cache")
    seen = []
    for _ in range(2):
        bench = report("bench", random_weights=True, weight_cache=cache.folder, **short, **common)
        [peak] = bench["results"][0]["peak_rss_mb"]
        assert peak < 1.1 * planned["weights_mb"] + planned["kv_cache_mb"] + 200e6 / 2**20
        seen.append(cache.files())
    assert seen[0] == seen[1] != {}
    shutil.rmtree(cache.folder)
