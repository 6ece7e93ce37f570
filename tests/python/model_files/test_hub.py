"""`shardlm download` against a mock hub, and beside huggingface_hub in one cache."""

import json
import os
import pty
import random
import resource
import signal
import socket
import subprocess
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import pytest
from filelock import FileLock

from mock_hub import MockHub, etag_of
from program import SHARDLM, run

MODEL = MockHub.id
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNKNOWN_INSIDE = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 16}
SMALL_FILES = {
    "config.json": json.dumps(CONFIG).encode(),
    "generation_config.json": b'{"eos_token_id": 1}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
}
FILES = SMALL_FILES | {WEIGHTS: random.Random(0).randbytes(2 << 20)}
AWQ = {"quantization_config": {"quant_method": "awq"}}
HALF = len(FILES[WEIGHTS]) // 2


def sharded(*names):
    index = {"weight_map": {f"tensor{number}": name for number, name in enumerate(names)}}
    shards = {name: name.encode() * 100 for name in names}
    return SMALL_FILES | shards | {INDEX: json.dumps(index).encode()}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def asked_about(hub):
    return {request.file.rpartition("/")[2] for request in hub.requests}


def absence_marks(user):
    return {path.name for path in user.cache.glob("*/.no_exist/*/*")}


class User:
    """Someone with an empty home folder, who has pointed HF_ENDPOINT at the mock."""

    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url, "PATH": os.environ["PATH"]}
        self.python_options = {"cache_dir": self.cache, "endpoint": hub.url, "token": False}
        self.blob = self.cache / "models--acme--tiny/blobs" / etag_of(WEIGHTS, FILES[WEIGHTS])
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, *arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [SHARDLM, "download", *(arguments or [MODEL])]
        return subprocess.Popen(command, env=self.env, cwd=self.home, **streams | options)

    def download(self, *arguments):
        return folder_from(self.start(*arguments))

    def error(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output, log = process.communicate(timeout=60)
        assert (process.returncode, output) == (2, ""), log
        return log.splitlines()[-1]

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


def folder_from(process):
    output, log = process.communicate(timeout=60)
    assert process.returncode == 0, log
    return Path(output.removesuffix("\n"))


@pytest.fixture
def hub(monkeypatch):
    # Otherwise huggingface_hub makes a request of its own to the real hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    hub = MockHub()
    hub.publish(FILES)
    with hub.front, hub.store:
        yield hub
        hub.go_on.set()


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


@pytest.fixture
def closed_port_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


# What is fetched, and where it goes.


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize(
    "needed",
    [
        FILES | {"chat_template.jinja": b"{{ x }}", "special_tokens_map.json": b""},
        sharded("a.safetensors", "sub/b #1.safetensors", "a.safetensors"),
        {name: FILES[name] for name in ("config.json", WEIGHTS)},
    ],
    ids=["whole", "sharded", "bare"],
)
def test_only_the_needed_files_are_fetched_and_only_once(hub, user, needed, is_mirror):
    hub.is_mirror = is_mirror
    hub.publish(needed | {"pytorch_model.bin": b"x", "consolidated.safetensors": b"y"})
    folder = user.download()
    assert contents(folder) == needed
    hub.requests.clear()
    assert user.download() == folder
    # A mirror's 404 does not settle that a file is absent.
    absent = {"chat_template.jinja", "special_tokens_map.json", *SMALL_FILES} - set(needed)
    if "tokenizer.json" in absent:
        absent |= {"tiktoken.model", "tokenizer.model"}
    assert asked_about(hub) == (absent if is_mirror else set())


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_tiktokens_file_is_fetched_only_for_want_of_tokenizer_json(hub, user, name, is_mirror):
    hub.is_mirror = is_mirror
    without = {file: data for file, data in FILES.items() if file != "tokenizer.json"}
    hub.publish(FILES | {name: b"IQ== 0"})
    other = hub.publish(without | {name: b"IQ== 0"}, branch="other")
    assert contents(user.download()) == FILES
    assert contents(user.download(f"{MODEL}@{other}")) == without | {name: b"IQ== 0"}


def test_json_output_names_the_model_and_its_folder(user):
    output, _ = user.start(MODEL, "--json").communicate()
    assert json.loads(output) == {"model": MODEL, "folder": str(user.download())}


def test_a_revision_picks_a_branch_or_a_commit(hub, user):
    first = hub.branches["main"]
    second = hub.publish(FILES | {"tokenizer.json": b"[]"}, branch="refs/pr/1")
    assert user.download(f"{MODEL}@refs/pr/1").name == second
    assert user.download(f"{MODEL}@{first}").name == first
    assert len(hub.downloads(WEIGHTS)) == 1
    assert "no branch, tag or commit named 'v9'" in user.error(f"{MODEL}@v9")


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "x", "HF_HOME": ""}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c"}, "c"),
    ],
)
def test_the_cache_is_where_the_variables_say(user, variables, cache):
    user.env |= variables
    assert user.download().parents[2] == user.home / cache


def test_a_folder_wins_over_a_hub_id(hub, user):
    (user.home / MODEL).mkdir(parents=True)
    assert user.download() == Path(MODEL)
    assert hub.requests == []


def test_a_proxy_is_used(hub, user, closed_port_url):
    hub.is_mirror = True
    user.env |= {"HF_ENDPOINT": closed_port_url, "http_proxy": hub.url}
    assert contents(user.download()) == FILES


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(user):
    _, log = user.start(text=False).communicate()
    assert b"Downloading model.safetensors: 2 of 2 MiB\n" in log
    assert b"\r" not in log

    user.blob.unlink()
    user.env["LC_ALL"] = "xx_XX.UTF-8"
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(terminal, "wb") as writer:
        folder_from(user.start(stderr=writer))
        assert b"\rmodel.safetensors [====================] 2 of 2 MiB" in reader.read(4096)


# Sharing the cache.


def test_huggingface_hub_reuses_our_files(hub, user):
    folder = user.download()
    hub.requests.clear()
    for name in FILES:
        cached = huggingface_hub.try_to_load_from_cache(MODEL, name, cache_dir=user.cache)
        assert cached == str(folder / name)
    assert huggingface_hub.snapshot_download(MODEL, **user.python_options) == str(folder)
    assert hub.downloads() == []
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, FILES.values())))


def test_a_snapshot_from_huggingface_hub_needs_no_network(hub, user):
    hub.publish({name: FILES[name] for name in ("config.json", WEIGHTS)})
    folder = huggingface_hub.snapshot_download(MODEL, **user.python_options)
    hub.requests.clear()
    assert user.download() == Path(folder)
    assert hub.requests == []


def test_files_fetched_one_by_one_as_transformers_does_need_no_network(hub, user):
    for name in FILES:
        huggingface_hub.hf_hub_download(MODEL, name, **user.python_options)
    hub.requests.clear()
    assert contents(user.download()) == FILES
    assert hub.requests == []


@pytest.mark.parametrize("left_out", [*FILES, "chat_template.jinja"])
def test_a_half_cached_model_is_completed(hub, user, left_out):
    files = FILES | {"chat_template.jinja": b"{{ x }}"}
    hub.publish(files)
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=left_out, **user.python_options)
    hub.requests.clear()
    assert contents(user.download()) == files
    assert [request.file for request in hub.downloads()] == [left_out]


@pytest.mark.parametrize("trouble", [500, 401, 429, "no hub"])
def test_a_model_that_python_cached_runs_without_the_hub(hub, user, closed_port_url, trouble):
    files = {name: FILES[name] for name in FILES if name != "generation_config.json"}
    hub.publish(files)
    for name in files:
        huggingface_hub.hf_hub_download(MODEL, name, **user.python_options)
    hub.requests.clear()
    if trouble == "no hub":
        user.env["HF_ENDPOINT"] = closed_port_url
    hub.refusals.default_factory = lambda: [(trouble, {"Retry-After": 300})] * 9
    hub.refusals.clear()
    process = user.start()
    output, log = process.communicate(timeout=60)
    assert (process.returncode, contents(output.strip())) == (0, files)
    assert "as it is cached" in log
    assert len(hub.requests) <= 1
    assert absence_marks(user) == set()


def test_the_ranks_of_a_job_do_not_ask_a_hub_that_is_down_again(hub, user, small_run):
    files = {"config.json": (small_run.model / "config.json").read_bytes(), WEIGHTS: b""}
    hub.publish(files | {"tokenizer.json": FILES["tokenizer.json"]})
    for name in (*files, "tokenizer.json"):
        huggingface_hub.hf_hub_download(MODEL, name, **user.python_options)
    hub.requests.clear()
    hub.refusals.default_factory = lambda: [(500, {})] * 9
    hub.refusals.clear()
    # run() keeps the environment, whose HF_HOME would win over HOME.
    env = user.env | {"HF_HUB_CACHE": str(user.cache)}
    result = run(*small_run.arguments(model=MODEL, ranks=2, steps=1), env=env)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("as it is cached") == len(hub.requests) == 1


def test_a_file_that_is_known_to_be_missing_is_not_done_without(hub, user):
    left_out = "generation_config.json"
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=left_out, **user.python_options)
    hub.refusals[left_out] = [(403, {})]
    assert "refuses access" in user.error()


def test_a_cached_model_is_completed_from_its_own_commit(hub, user):
    for name in ("config.json", WEIGHTS):
        path = huggingface_hub.hf_hub_download(MODEL, name, **user.python_options)
    hub.publish(FILES | {WEIGHTS: b"newer"})
    assert user.download() == Path(path).parent
    assert contents(Path(path).parent) == FILES


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_only_the_hubs_own_word_marks_a_file_as_absent(hub, user, name):
    files = FILES | {"chat_template.jinja": b"{{ x }}"}
    hub.publish(files)
    hub.refusals[name] = [(404, {})]
    assert name not in contents(user.download())
    stand_ins = {"tiktoken.model", "tokenizer.model"} if name == "tokenizer.json" else set()
    assert absence_marks(user) == {"modules.json", "special_tokens_map.json", *stand_ins}
    assert huggingface_hub.try_to_load_from_cache(MODEL, name, cache_dir=user.cache) is None
    assert huggingface_hub.scan_cache_dir(user.cache).warnings == []

    assert contents(user.download()) == files
    hub.requests.clear()
    user.download()
    assert hub.requests == []


def test_processes_that_start_together_fetch_each_file_once(hub, user):
    hub.faults[WEIGHTS] = ["stall"]
    processes = [user.start() for _ in range(5)]
    assert hub.stalled.wait(60)
    hub.go_on.set()
    (folder,) = {folder_from(process) for process in processes}
    assert contents(folder) == FILES
    assert sorted(request.file for request in hub.downloads()) == sorted(FILES)


def test_a_lock_held_by_python_is_waited_for(hub, user):
    with FileLock(user.cache / ".locks/models--acme--tiny" / f"{user.blob.name}.lock"):
        process = user.start()
        assert any(line.startswith("Waiting for another") for line in process.stderr)
        user.blob.write_bytes(FILES[WEIGHTS])
    assert contents(folder_from(process)) == FILES
    assert hub.downloads(WEIGHTS) == []


# Tokens.


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_reaches_the_hub_and_no_other_server(hub, user, source):
    hub.required_token = "hf_made_up"
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text("hf_made_up\r\n" if source == "file" else "hf_old")
    if source == "variable":
        user.env["HF_TOKEN"] = "hf_made_up"
    assert contents(user.download()) == FILES
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("front", "Bearer hf_made_up"), ("store", None)}


@pytest.mark.parametrize(("token", "remedy"), [("", "set HF_TOKEN"), ("hf_x", "your token")])
def test_a_gated_model_says_how_to_get_access(hub, user, token, remedy):
    hub.required_token = "hf_made_up"
    user.env["HF_TOKEN"] = token
    message = user.error()
    assert f"is gated. Ask for access at {hub.url}/{MODEL}" in message
    assert remedy in message


# Poor connections.


@pytest.mark.parametrize(
    ("fault", "honours_ranges"), [("cut", True), ("cut", False), ("stall", True)]
)
def test_a_broken_transfer_goes_on_where_it_stopped(hub, user, fault, honours_ranges):
    hub.honours_ranges = honours_ranges
    hub.faults[WEIGHTS] = [fault, 503]
    user.env["HF_HUB_DOWNLOAD_TIMEOUT"] = "1"
    assert contents(user.download()) == FILES
    assert [request.range for request in hub.downloads(WEIGHTS)] == [None, *[f"bytes={HALF}-"] * 2]


def test_ctrl_c_keeps_what_has_arrived(hub, user):
    hub.faults[WEIGHTS] = ["stall"]
    process = user.start()
    while not (user.partial.exists() and user.partial.stat().st_size == HALF):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode in (130, -signal.SIGINT)
    assert contents(user.download()) == FILES
    assert hub.downloads(WEIGHTS)[-1].range == f"bytes={HALF}-"


@pytest.mark.parametrize("left", [b"junk", FILES[WEIGHTS], FILES[WEIGHTS] * 2], ids=len)
def test_any_leftover_ends_as_the_right_file(user, left):
    user.leave_partial(left)
    assert contents(user.download()) == FILES
    assert not user.partial.exists()


@pytest.mark.parametrize(
    ("faults", "complaint"),
    [
        (["flip"], "wrong checksum"),
        (["long"], "sent more than"),
        (["cut", "offset"], "wrong range"),
        ([500] * 5, "stopped after 0 of 2097152 bytes (HTTP status 500)"),
    ],
)
def test_a_bad_transfer_is_never_cached(hub, user, faults, complaint):
    hub.faults[WEIGHTS] = list(faults)
    assert complaint in user.error()
    assert not user.blob.exists()
    assert contents(user.download()) == FILES


@pytest.mark.parametrize(
    ("requests", "status", "header", "value"),
    [
        ("refusals", 429, "Retry-After", "1"),
        ("refusals", 503, "Retry-After", "a date"),
        ("refusals", 429, "RateLimit", '"resolvers"; r=0; t=0'),
        ("faults", 429, "Retry-After", "1"),
    ],
)
def test_a_wait_that_the_hub_asks_for_is_kept(hub, user, requests, status, header, value):
    earliest = time.time() + 1
    if value == "a date":
        value = formatdate(earliest + 1, usegmt=True)
    getattr(hub, requests)[WEIGHTS] = [(status, {header: value})]
    process = user.start()
    output, log = process.communicate(timeout=60)
    assert contents(output.strip()) == FILES
    assert f"(HTTP status {status}); waiting" in log
    assert hub.arrivals[-1] >= earliest


@pytest.mark.parametrize(("seconds", "tries"), [(0, 6), (3600, 1)])
def test_a_hub_that_stays_busy_is_given_up_on(hub, user, seconds, tries):
    hub.refusals["config.json"] = [(429, {"Retry-After": seconds})] * 9
    assert f"HTTP status 429, asking for a wait of {seconds} s" in user.error()
    assert len(hub.requests) == tries


def test_a_look_up_outlasts_passing_errors(hub, user):
    hub.refusals["config.json"] = [(408, {}), (502, {}), (503, {"Retry-After": "soon"})]
    assert contents(user.download()) == FILES


def test_no_network_is_reported(user, closed_port_url):
    user.env["HF_ENDPOINT"] = closed_port_url
    assert f"{closed_port_url} cannot be reached" in user.error()


def test_a_hub_that_never_answers_is_given_up_on(user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        user.env["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        user.env["HF_HUB_ETAG_TIMEOUT"] = "1"
        assert "cannot be reached" in user.error()


def test_offline_mode_uses_the_cache_alone(hub, user):
    user.env["HF_HUB_OFFLINE"] = "True"
    for name, complaint in [
        ("config.json", "it is not in the cache"),
        (WEIGHTS, "weights are not"),
    ]:
        hub.requests.clear()
        assert complaint in user.error()
        assert hub.requests == []
        path = huggingface_hub.hf_hub_download(MODEL, name, **user.python_options)
    assert user.download() == Path(path).parent


# Refusals.


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_unknown_id_leaves_nothing_behind(hub, user, is_mirror):
    hub.is_mirror = is_mirror
    assert "Check the spelling" in user.error("acme/tinny")
    assert list(user.home.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (FILES | {"config.json": b'{"model_type": "bert"}'}, "bert"),
        (FILES | {"config.json": b'{"model_type": "granitemoehybrid"}'}, "granitemoehybrid"),
        (FILES | {"config.json": json.dumps(UNKNOWN_INSIDE).encode()}, '"mistral4"'),
        (FILES | {"config.json": json.dumps(CONFIG | AWQ).encode()}, "quantized with AWQ"),
        (SMALL_FILES | {"pytorch_model.bin": b"x"}, "Only safetensors"),
        ({"README.md": b"x"}, "config.json was not found"),
        (SMALL_FILES | {INDEX: b"[]"}, "an object is needed"),
        (SMALL_FILES | {INDEX: b"{}"}, "weight_map"),
        (SMALL_FILES | {INDEX: sharded("a.safetensors")[INDEX]}, "lacks a.safetensors"),
        (sharded("../../a.safetensors"), "not a file in the model's folder"),
        (sharded("sub/../../a.safetensors"), "not a file in the model's folder"),
    ],
)
def test_a_model_we_cannot_use_is_refused_before_its_large_files(hub, user, files, complaint):
    hub.publish(files)
    assert complaint in user.error()
    assert {request.file for request in hub.downloads()} <= {"config.json", INDEX}


def test_an_assistant_can_be_fetched_ahead(hub, user):
    hub.publish(FILES | {"config.json": b'{"model_type": "gemma4_assistant"}'})
    assert contents(user.download())[WEIGHTS] == FILES[WEIGHTS]


def test_a_model_we_cannot_train_is_refused_before_its_weights(hub, user):
    config = {"model_type": "mamba", "num_hidden_layers": 1}
    hub.publish(FILES | {"config.json": json.dumps(config).encode()})
    command = [SHARDLM, "train", "--model", MODEL, "--data", "rows.jsonl", "--dry-run"]
    result = subprocess.run(command, env=user.env, cwd=user.home, capture_output=True, timeout=60)
    assert (result.returncode, b"mamba" in result.stderr) == (2, True)
    assert {request.file for request in hub.downloads()} == {"config.json"}


@pytest.mark.parametrize(
    "lie", [{"X-Linked-ETag": "../../a"}, {"X-Repo-Commit": "../a"}, {"X-Linked-Size": "many"}]
)
def test_a_description_that_is_no_hubs_is_refused(hub, user, lie):
    hub.lies[WEIGHTS] = lie
    assert "does not answer like a Hugging Face hub" in user.error()


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("", "empty"),
        ("./missing", "No such file"),
        ("models/acme/tiny", "No such file"),
        ("acme/tiny@../main", "nor a hub id"),
        ("acme--tiny", "nor a hub id"),
        ("tiny.gguf", "is a file, but not a GGUF file"),
        ("acme/absent.gguf", "No such file"),
        ("acme/tiny:../Q4_K_M", "nor a hub id"),
        (WEIGHTS, "Give one of those, or the folder"),
    ],
)
def test_a_name_that_is_no_model_is_refused_without_the_network(hub, user, model, complaint):
    for name in ("tiny.gguf", WEIGHTS):
        (user.home / name).touch()
    assert complaint in user.error(model)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("tensor", "wanted"), [("visual.merger.weight", []), ("mtp.fc.weight", ["b.safetensors"])]
)
def test_a_shard_of_skipped_parts_is_not_downloaded_but_a_prediction_heads_is(
    hub, user, tensor, wanted
):
    index = {"weight_map": {"wte.weight": "a.safetensors", tensor: "b.safetensors"}}
    hub.publish(sharded("a.safetensors", "b.safetensors") | {INDEX: json.dumps(index).encode()})
    user.download()
    files = {each.file for each in hub.downloads()}
    assert files == {*SMALL_FILES, INDEX, "a.safetensors", *wanted}


def test_a_model_larger_than_the_disk_is_refused_before_its_first_shard(hub, user):
    hub.publish(sharded("a.safetensors", "b.safetensors"))
    hub.lies["b.safetensors"] = {"X-Linked-Size": 1 << 60}
    assert "MiB are free. Make room" in user.error()
    assert hub.downloads("a.safetensors") == []


def test_a_disk_that_fills_up_is_reported_and_loses_nothing(hub, user):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (HALF, HALF))

    assert f"cannot use the cache at {user.partial}" in user.error(preexec_fn=limit_file_size)
    assert contents(user.download()) == FILES
    assert hub.downloads(WEIGHTS)[-1].range == f"bytes={HALF}-"


def test_a_cache_that_cannot_be_made_is_reported(user):
    (user.home / ".cache").touch()
    assert "set HF_HOME to another folder" in user.error()
