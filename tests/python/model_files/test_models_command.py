"""`shardlm models`, on caches that shardlm and huggingface_hub filled, and held to the latter."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _shared_blobs

from jobs import is_stopped, wait_until
from mock_hub import MockHub, etag_of
from program import SHARDLM, find_or_skip
from test_hub import FILES, HALF, SMALL_FILES, WEIGHTS, hub, sharded, user  # noqa: F401

MODEL = MockHub.id
OTHER = "acme/other"
FOLDER = "models--acme--tiny"
NEWER = FILES | {"config.json": FILES["config.json"] + b"\n"}
TUNED = FILES | {WEIGHTS: b"tuned" * 1000}
GGUF_NAMES = ["t-Q4_K_M.gguf", "t-UD-Q4_K_XL.gguf", "a/t-Q8_0.gguf", "b/t-Q8_0.gguf"]
GGUF_PARTS = [f"F16/t-F16-0000{number}-of-00002.gguf" for number in (1, 2)]


def size_of(files):
    return sum(map(len, files.values()))


def everything_in(folder):
    """Without the lock files, which stay for other processes to find."""
    paths = (path for path in folder.rglob("*") if ".locks" not in path.parts)
    return {
        path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in paths
        if path.suffix != ".lock"
    }


class Cache:
    def __init__(self, owner, mock):
        self.user, self.hub, self.root = owner, mock, owner.cache

    def fill(self, files, repository=MODEL, branch="main"):
        """Has huggingface_hub download all of them, and returns the snapshot."""
        self.hub.id = repository
        self.hub.publish(files, branch)
        for name in files:
            options = self.user.python_options
            path = huggingface_hub.hf_hub_download(repository, name, revision=branch, **options)
        self.hub.id = MODEL
        return Path(path.removesuffix(name))

    def share(self, folder):
        """Moves its weights to the shared store, as a download through Xet does."""
        etag = etag_of(WEIGHTS, FILES[WEIGHTS])
        blob = str(self.root / folder / "blobs" / etag)
        options = {"xet_hash": etag[::-1], "cache_dir": self.root, "expected_size": 2 * HALF}
        assert _shared_blobs.publish_blob_to_shared_store(blob_path=blob, **options)
        return Path(blob).resolve()

    def run(self, *arguments, before=(), env=None):
        asked = len(self.hub.requests)
        result = subprocess.run(
            [*before, SHARDLM, "models", *arguments],
            env=self.user.env | (env or {}),
            cwd=self.user.home,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        assert len(self.hub.requests) == asked
        return result

    def output(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def listing(self, **options):
        return json.loads(self.output("--json", **options))

    def states(self, **options):
        repositories = self.listing(**options)["repositories"]
        return {model["name"]: model["state"] for each in repositories for model in each["models"]}

    def scan(self):
        scanned = huggingface_hub.scan_cache_dir(self.root)
        assert scanned.warnings == []
        return scanned

    def remove(self, name):
        """Returns the bytes freed, which must be those that the listing loses."""
        before = self.listing()
        freed = json.loads(self.output("remove", name, "--json"))["freed_bytes"]
        after = self.listing()
        assert freed == sum(before[key] - after[key] for key in ("bytes", "partial_bytes"))
        self.scan()
        return freed

    def refusal(self, *arguments, **options):
        before = everything_in(self.user.home)
        result = self.run(*arguments, **options)
        assert (result.returncode, result.stdout) == (2, ""), result.stderr
        assert everything_in(self.user.home) == before
        return result.stderr

    def assert_python_reads(self, files, repository=MODEL, branch="main"):
        for name, content in files.items():
            path = huggingface_hub.try_to_load_from_cache(repository, name, self.root, branch)
            assert Path(path).read_bytes() == content


@pytest.fixture
def cache(user, hub, monkeypatch):  # noqa: F811
    # A download that the mock stalls must not start again.
    user.env["HF_HUB_DOWNLOAD_TIMEOUT"] = "600"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 600)
    return Cache(user, hub)


# The list.


def test_sizes_are_huggingface_hubs_and_names_are_those_that_model_takes(cache):
    first = cache.fill(NEWER)
    snapshots = {
        f"{MODEL}@{first.name}": first,
        f"{MODEL}@main": cache.fill(FILES),
        f"{MODEL}@refs/pr/1": cache.fill(TUNED, branch="refs/pr/1"),
        OTHER: cache.fill(sharded("a.safetensors", "sub/b.safetensors"), OTHER),
        "gpt2@v2": cache.fill(FILES, "gpt2", "v2"),
    }
    listing, scanned = cache.listing(), cache.scan()
    assert (listing["bytes"], listing["partial_bytes"]) == (scanned.size_on_disk, 0)
    assert {each["id"]: (each["folder"], each["bytes"]) for each in listing["repositories"]} == {
        each.repo_id: (str(each.repo_path), each.size_on_disk) for each in scanned.repos
    }
    models = [model for each in listing["repositories"] for model in each["models"]]
    assert {model["commit"]: model["bytes"] for model in models} == {
        each.commit_hash: each.size_on_disk for repo in scanned.repos for each in repo.revisions
    }
    assert cache.states() == dict.fromkeys(snapshots, "whole")
    cache.user.env["HF_HUB_OFFLINE"] = "1"
    assert {name: cache.user.download(name) for name in snapshots} == snapshots


def test_the_table_has_a_row_for_each_model_and_counts_shared_files_once(cache):
    cache.fill(FILES)
    cache.fill(NEWER, branch="v2")
    cache.fill({"config.json": b"{}"}, OTHER)
    cache.fill({"config.json": b"{}", "pytorch_model.bin": bytes(1 << 19)}, "Bert")
    assert cache.output() == cache.output("list")
    assert cache.output().splitlines() == [
        "model                   MiB  state",
        "acme/other              0.0  config only",
        "acme/tiny               2.0",
        "  acme/tiny@main        2.0  whole",
        "  acme/tiny@v2          2.0  whole",
        "Bert                    0.5  other files",
        "",
        f"2.5 MiB in {cache.root}",
    ]


def test_the_cache_is_where_the_variables_say_and_need_not_exist(cache, tmp_path):
    assert cache.output().startswith(f"No models in {cache.root}.")
    assert "has no models" in cache.refusal("remove", MODEL)
    cache.fill(FILES)
    (tmp_path / "link").symlink_to(cache.root)
    (tmp_path / "file").touch()
    elsewhere = {"HOME": str(tmp_path / "nobody")}
    assert cache.states(env=elsewhere) == {}
    assert cache.states(env=elsewhere | {"HF_HOME": str(cache.root.parent)}) == {MODEL: "whole"}
    assert "Not a directory" in cache.refusal(env={"HF_HUB_CACHE": "file"})
    removed = cache.output("remove", MODEL, env=elsewhere | {"HF_HUB_CACHE": "link"})
    assert removed == f"Removed {MODEL}, which freed 2.0 MiB.\n"
    assert cache.listing()["repositories"] == []


@pytest.mark.parametrize("index", [b"{", b'{"weight_map": {"a": "../../a"}}'])
def test_a_damaged_model_is_listed_and_can_be_removed(cache, index):
    files = SMALL_FILES | {"model.safetensors.index.json": index}
    cache.fill(files)
    assert cache.states() == {MODEL: "partial"}
    assert cache.remove(MODEL) == size_of(files)


def test_a_folders_name_does_not_drive_the_terminal(cache):
    cache.fill(FILES)
    odd = os.fsdecode("a\x1b[2J\n\x9b\u202e".encode() + b"\xff")
    (cache.root / FOLDER).rename(cache.root / f"models--acme--{odd}")
    table = cache.output()
    name = table.splitlines()[1].split()[0]
    printed = table + cache.output("--json") + cache.refusal("remove", f"b{odd}")
    printed += cache.output("remove", name)
    assert printed.isascii()
    assert printed.replace("\n", "").isprintable()
    assert cache.scan().repos == frozenset()


# What goes, and what stays.


def test_a_repository_goes_whole_and_alone(cache):
    cache.fill(FILES, OTHER)
    for kind in ("datasets", "spaces"):
        source = cache.root / "models--acme--other"
        shutil.copytree(source, cache.root / f"{kind}--acme--tiny", symlinks=True)
    before = everything_in(cache.root)
    cache.user.download()
    cache.fill(TUNED, branch="v2")
    assert list(cache.states()) == [OTHER, f"{MODEL}@main", f"{MODEL}@v2"]
    assert cache.remove(MODEL) == size_of(FILES) + len(TUNED[WEIGHTS])
    assert everything_in(cache.root) == before
    assert (cache.user.download() / WEIGHTS).read_bytes() == FILES[WEIGHTS]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_revision_goes_as_in_huggingface_hub(cache, monkeypatch, tmp_path, has_links):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", not has_links)
    commit = cache.fill(TUNED, branch="v2").name
    cache.fill(FILES)
    copy = shutil.copytree(cache.root, tmp_path / "copy", symlinks=True)
    theirs = huggingface_hub.scan_cache_dir(copy).delete_revisions(commit)
    theirs.execute()
    assert cache.remove(f"{MODEL}@v2") == theirs.expected_freed_size
    ours, left = (
        {path.relative_to(root) for path in everything_in(root)} for root in (cache.root, copy)
    )
    assert ours == left
    cache.assert_python_reads(FILES)
    assert cache.remove(f"{MODEL}@main") == size_of(FILES)
    assert not (cache.root / FOLDER).exists()


def test_each_gguf_model_goes_alone(cache):
    files = {name: name.encode() * 100 for name in [*GGUF_NAMES, *GGUF_PARTS, "mmproj-F16.gguf"]}
    cache.fill(files)
    tags = ["F16", "Q4_K_M", "UD-Q4_K_XL", "a/t-Q8_0.gguf", "b/t-Q8_0.gguf"]
    assert cache.states() == {f"{MODEL}:{tag}": "whole" for tag in tags} | {
        f"{MODEL}@main": "other files"
    }
    assert "fits several files" in cache.refusal("remove", f"{MODEL}:Q8_0")
    # --model would take this for the dynamic file.
    assert f"mean {MODEL}:UD-Q4_K_XL?" in cache.refusal("remove", f"{MODEL}:Q4_K_XL")
    for name, gone in [
        (":q4_k_m", GGUF_NAMES[:1]),
        (":F16@main", GGUF_PARTS),
        (":a/t-Q8_0.gguf", GGUF_NAMES[2:3]),
        ("@main", ["mmproj-F16.gguf"]),
    ]:
        assert cache.remove(MODEL + name) == sum(len(files.pop(each)) for each in gone)
        cache.assert_python_reads(files)
        assert cache.scan().size_on_disk == size_of(files)


def test_a_shared_blob_goes_with_the_last_repository_that_has_it(cache):
    for repository in (MODEL, OTHER):
        cache.fill(FILES, repository)
        blob = cache.share("models--" + repository.replace("/", "--"))
    # The store does not know of a copy.
    copy = shutil.copytree(cache.root / FOLDER, cache.root / "datasets--a--b", symlinks=True)
    listing = cache.listing()
    assert [each["bytes"] for each in listing["repositories"]] == [size_of(FILES)] * 2
    assert listing["bytes"] == cache.scan().size_on_disk - size_of(SMALL_FILES)
    assert cache.remove(MODEL) == size_of(SMALL_FILES)
    cache.assert_python_reads(FILES, OTHER)
    assert "2.0 MiB stay" in cache.output("remove", OTHER)
    assert blob.read_bytes() == FILES[WEIGHTS]
    copy.rename(cache.root / FOLDER)
    assert cache.remove(MODEL) == size_of(FILES)
    assert cache.scan().size_on_disk == 0


@pytest.mark.parametrize("linked", ["", "blobs", "snapshots", "blob", "file", "store"])
def test_a_link_out_of_the_cache_is_not_followed(cache, tmp_path, linked):
    snapshot = cache.fill(FILES)
    if linked == "store":
        link = cache.share(FOLDER).parent
    else:
        special = {"blob": cache.user.blob, "file": snapshot / WEIGHTS}
        link = special.get(linked, cache.root / FOLDER / linked)
    outside = tmp_path / "outside"
    outside.mkdir()
    link.symlink_to(link.rename(outside / "moved"))
    before = everything_in(outside)
    assert "outside the cache stays" in cache.output("remove", MODEL)
    assert everything_in(outside) == before
    assert not os.path.lexists(cache.root / FOLDER)


def test_only_a_name_from_the_list_removes_anything(cache, tmp_path):
    snapshot = cache.fill(FILES)
    shutil.copytree(snapshot, tmp_path / "local")
    names = ["", "*", "acme/*", "acme", "acme/", "acme--tiny", FOLDER, "a/../../b", f"{MODEL}/"]
    names += [f"{MODEL}{end}" for end in ("/..", "@..", "@", ":", "@v2", ":Q8_0", ":config.json")]
    for name in names:
        assert f"which has {MODEL}" in cache.refusal("remove", name)
    for name in ("local", ".", "..", "/", snapshot, cache.root):
        assert "A local folder or file is never removed" in cache.refusal("remove", name)
    for name in ("tiny", "ACME/Tiny", "acme/tony"):
        assert cache.refusal("remove", name).endswith(f"Did you mean {MODEL}?\n")
    assert "Did you mean" not in cache.refusal("remove", "meta/llama")
    assert "name the model" in cache.refusal("remove")
    assert "remove" in cache.refusal("delete", MODEL)
    assert "takes no" in cache.refusal("list", MODEL)
    assert OTHER in cache.refusal("remove", MODEL, OTHER)


@pytest.mark.parametrize("closed", [".", FOLDER, f"{FOLDER}/blobs", f".locks/{FOLDER}"])
def test_a_read_only_cache_is_listed_and_left_whole(cache, closed):
    cache.fill(FILES)
    (cache.root / closed).chmod(0o555)
    # Root may otherwise write anywhere.
    as_user = ["--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    before = [find_or_skip("setpriv"), *as_user]
    assert cache.states(before=before) == {MODEL: "whole"}
    assert "Permission denied" in cache.refusal("remove", MODEL, before=before)


# Downloads and jobs.


def stop_half_way(cache, name, file, half=HALF):
    """Starts a download, sees that it cannot be removed, and kills it."""
    cache.hub.faults[file].append("stall")
    with cache.user.start(name) as download:
        try:
            assert cache.hub.stalled.wait(60)
            wait_until(
                lambda: any(p.stat().st_size == half for p in cache.root.rglob("*.incomplete"))
            )
            assert f"under way (shardlm, process {download.pid})" in cache.refusal("remove", MODEL)
        finally:
            download.kill()


def test_a_download_is_left_alone_until_it_stops_and_then_counts_as_partial(cache):
    stop_half_way(cache, MODEL, WEIGHTS)
    listing = cache.listing()
    assert (listing["bytes"], listing["partial_bytes"]) == (size_of(SMALL_FILES), HALF)
    assert cache.states() == {MODEL: "partial"}
    assert cache.remove(MODEL) == size_of(SMALL_FILES) + HALF


def test_a_download_by_python_is_left_alone(cache):
    cache.fill(SMALL_FILES)
    cache.hub.faults[WEIGHTS].append("stall")
    with ThreadPoolExecutor() as pool:
        download = pool.submit(cache.fill, {WEIGHTS: FILES[WEIGHTS]})
        try:
            assert cache.hub.stalled.wait(60)
            result = cache.run("remove", MODEL)
        finally:
            cache.hub.go_on.set()
        assert (download.result() / WEIGHTS).read_bytes() == FILES[WEIGHTS]
    assert (result.returncode, "under way" in result.stderr) == (2, True)


def test_an_unfinished_gguf_download_goes_only_with_its_own_model(cache, gguf_model):
    # Padded past the start that is fetched for the header.
    files = {
        f"t-{tag}.gguf": gguf_model("qwen3").quantized(tag).read_bytes().ljust(8 * HALF, b"\0")
        for tag in ("Q8_0", "Q4_0", "Q5_0")
    }
    cache.hub.publish(files)
    assert subprocess.call([SHARDLM, "plan", "--model", f"{MODEL}:Q5_0"], env=cache.user.env) == 0
    cache.scan()
    cache.user.download(f"{MODEL}:Q4_0")
    cache.hub.faults["t-Q8_0.gguf"].append(None)
    stop_half_way(cache, f"{MODEL}:Q8_0", "t-Q8_0.gguf", half=4 * HALF)
    states = {"Q4_0": "whole", "Q5_0": "config only", "Q8_0": "partial"}
    assert cache.states() == {f"{MODEL}:{tag}": state for tag, state in states.items()}
    assert cache.remove(f"{MODEL}:Q4_0") > 8 * HALF
    assert len(cache.scan().incomplete_files) == 1
    cache.remove(f"{MODEL}:Q8_0")
    assert len(cache.scan().incomplete_files) == 0
    assert cache.states() == {f"{MODEL}:Q5_0": "config only"}


def test_what_belongs_to_no_model_is_shown_and_goes_with_the_repository(cache):
    cache.fill(FILES)
    (cache.root / FOLDER / "blobs" / "abc.12345678.incomplete").write_bytes(bytes(HALF))
    assert cache.output().splitlines()[3].split() == ["(of", "no", "model)", "1.0", "partial"]
    assert cache.remove(f"{MODEL}@main") == size_of(FILES)
    assert cache.output().splitlines()[1].split() == [MODEL, "1.0", "partial"]
    assert cache.remove(MODEL) == HALF


def test_a_running_job_keeps_its_model_but_no_other_revision(cache, small_run):
    config = {"config.json": (small_run.model / "config.json").read_bytes()}
    cache.fill(config | {WEIGHTS: b"not read"})
    cache.fill(TUNED, branch="v2")
    command = [SHARDLM, *small_run.arguments(model=MODEL, json=True, steps=10**6)]
    env = cache.user.env | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline()
            job.send_signal(signal.SIGSTOP)
            wait_until(lambda: is_stopped(job.pid))
            for name in (MODEL, f"{MODEL}@main"):
                assert f"using it (shardlm, process {job.pid})" in cache.refusal("remove", name)
            assert cache.remove(f"{MODEL}@v2") == size_of(TUNED)
        finally:
            job.kill()
    assert cache.remove(MODEL) > 0


def test_a_file_that_another_program_has_open_or_mapped_stays(cache):
    weights = cache.fill(FILES) / WEIGHTS
    with weights.open("rb"):
        assert f"process {os.getpid()})" in cache.refusal("remove", MODEL)
    # Unlike Python's mmap, this keeps no descriptor.
    mapped = torch.from_file(str(weights), size=1)
    assert "its files are open" in cache.refusal("remove", MODEL)
    del mapped
    assert cache.remove(MODEL) == size_of(FILES)


# Each call of remove() counts down, and the last is never made.
KILLER = """
#include <csignal>
#include <cstdlib>
#include <unistd.h>
extern "C" int remove(const char* path) {
  static int left = atoi(getenv("REMOVALS"));
  if (left-- == 0) raise(SIGKILL);
  return unlink(path) == 0 ? 0 : rmdir(path);
}
"""


@pytest.mark.parametrize("name", [MODEL, f"{MODEL}@v2"])
def test_a_removal_that_is_killed_leaves_nothing_that_only_looks_whole(cache, tmp_path, name):
    killer = tmp_path / "killer.so"
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", killer]
    subprocess.run(compiler, input=KILLER, text=True, check=True)
    small = {key: FILES[key] for key in ("config.json", "tokenizer.json", WEIGHTS)}
    revisions = {"main": small | {WEIGHTS: b"base"}, "v2": small}
    commits = {cache.fill(files, branch=key).name: files for key, files in revisions.items()}
    cache.share(FOLDER)
    whole = shutil.copytree(cache.root, tmp_path / "whole", symlinks=True)
    cache.remove(name)
    finished = everything_in(cache.root)
    for removals in count():
        shutil.rmtree(cache.root)
        shutil.copytree(whole, cache.root, symlinks=True)
        result = cache.run("remove", name, env={"LD_PRELOAD": killer, "REMOVALS": str(removals)})
        if result.returncode == 0:
            break
        assert result.returncode == -signal.SIGKILL
        for commit, files in commits.items():
            # Without its config, no program loads it.
            if (cache.root / FOLDER / "snapshots" / commit / "config.json").exists():
                cache.assert_python_reads(files, branch=commit)
        assert cache.states().get(f"{MODEL}@v2") != "whole" or removals < 2
        cache.remove(name)
        assert everything_in(cache.root) == finished
    assert removals > len(small)
