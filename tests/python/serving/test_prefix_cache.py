"""--prefix-cache: what a restart reuses, what it must not, and folders that are damaged or full."""

import os
import random
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import served_models
import tiny_configs
import tiny_models
from jobs import own_launch
from program import run
from server import serve
from test_adapter import save_adapter
from test_hosts import CROWDED
from test_saved_prefixes import CONFIGS, CONTEXT, LONG, branch, cache_mb
from test_serve_engine import (
    PAGE_MIB,
    PAGE_TOKENS,
    bits_of,
    cached_tokens,
    complete,
    prompt_of,
    sent,
    wait_for_open,
)
from test_speculation import add_head

KINDS = CONFIGS | {
    "plain": tiny_configs.llama(),
    "only local": tiny_configs.llama("mistral", sliding_window=70),
}
WHOLE = 20 * PAGE_TOKENS
LOADED = "shardlm_loaded_prompt_tokens_total"


def save_kind(kind, folder):
    config = KINDS[kind] | {"max_position_embeddings": CONTEXT}
    del config["vocab_size"]
    served_models.save_with_tokenizer(folder, [], served_models.JSON_CALL, **config)
    return folder


def ask_once(folder, cache, body=LONG, arguments=(), **values):
    """Starts a server for one request. Returns the reply's bits, and its reused tokens."""
    with serve(folder, *arguments, prefix_cache=cache, **{"weights": "f32"} | values) as server:
        response = complete(server, body)
    return bits_of(response), cached_tokens(response)


def files_in(cache):
    """Those of the earliest pages first."""
    return sorted(cache.glob("*/*"), key=lambda path: -path.stat().st_mtime_ns)


def room_of(cache):
    return sum(path.stat().st_size for path in files_in(cache))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_kind("plain", tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def filled(plain, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return cache, ask_once(plain, cache)[0]


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "cache")


@pytest.fixture
def cold(filled):
    return filled[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_on_another_cut_reuses_the_prompt_and_changes_no_bit(kind, tmp_path):
    folder = save_kind(kind, tmp_path / "model")
    with serve(folder, weights="f32") as server:
        cold, other = (bits_of(complete(server, body)) for body in (LONG, branch(4)))
    cuts = [{"ranks": 3}, {"split": [5, 1, 2], "stages": 2}, {}]
    for index, (writer, reader) in enumerate([cuts[:2], cuts[1:]]):
        cache = tmp_path / f"cache{index}"
        assert ask_once(folder, cache, **writer) == (cold, 0)
        assert ask_once(folder, cache, **reader) == (cold, WHOLE)
    # It shares 900 tokens, and no state or window was saved just there.
    bits, reused = ask_once(folder, cache, branch(4), ranks=2)
    assert (bits, reused >= 12 * PAGE_TOKENS) == (other, True)


def test_hosts_trade_prefixes_with_one_rank_and_only_the_first_stores_them(cluster, tmp_path):
    folder, cache = save_kind("recurrent", tmp_path / "model"), cluster.private / "cache"
    first_hosts, *others = (host.path(cache) for host in cluster.hosts)
    before, after = own_launch(cluster)

    def ask_hosts(**values):
        with cluster.hosts[0].network():
            return ask_once(folder, cache, arguments=[*after, *CROWDED], prefix=before, **values)

    cold, _ = ask_once(folder, first_hosts)
    assert ask_hosts() == (cold, WHOLE)
    shutil.rmtree(first_hosts)
    assert ask_hosts(stages=2) == (cold, 0)
    assert ask_once(folder, first_hosts) == (cold, WHOLE)
    assert not any(path.exists() for path in others)


def test_two_servers_share_a_folder(plain, cold, tmp_path):
    with (
        serve(plain, prefix_cache=tmp_path, weights="f32") as first,
        serve(plain, prefix_cache=tmp_path, weights="f32", ranks=2) as second,
        ThreadPoolExecutor(2) as clients,
    ):
        responses = clients.map(lambda server: complete(server, LONG), (first, second))
        assert list(map(bits_of, responses)) == [cold, cold]
        new = LONG | {"prompt": prompt_of(1300, 8)}
        bits = bits_of(complete(first, new))
        assert first.stop() == 0
        response = complete(second, new)
        assert (bits_of(response), cached_tokens(response)) == (bits, WHOLE)
        assert "warning: the prefix cache" not in first.log() + second.log()
    assert ask_once(plain, tmp_path) == (cold, WHOLE)


def test_a_prediction_heads_pages_and_an_8_bit_cache_come_back_too(tmp_path):
    add_head(save_kind("recurrent", tmp_path / "bare"), folder := tmp_path / "model")
    cold, _ = ask_once(folder, tmp_path / "cache", weights="q4", ranks=2, stages=2)
    assert ask_once(folder, tmp_path / "cache", weights="q4", ranks=3) == (cold, WHOLE)


def test_the_next_turn_after_a_restart_reuses_the_reply(tmp_path):
    folder = save_kind("recurrent", tmp_path / "model")
    # Each token of this reply is one letter, so its text is its ids.
    letters = dict.fromkeys(range(64, 90), 100)
    first = LONG | {"prompt": "a" * 1300, "logit_bias": letters}
    (text, _), _ = ask_once(folder, tmp_path / "cache", first)
    second = first | {"prompt": first["prompt"] + text + "And then?"}
    assert ask_once(folder, tmp_path / "cache", second)[1] == 21 * PAGE_TOKENS


def test_loading_goes_on_beside_other_replies(plain, cache, cold):
    with serve(plain, prefix_cache=cache, weights="f32", ranks=2, stages=2) as server:
        others = LONG | {"prompt": [[1], [2], [3]], "max_tokens": CONTEXT}
        with sent(server, others):
            wait_for_open(server, 3)
            response = complete(server, LONG | {"n": 2})
        assert (bits_of(response), cached_tokens(response)) == (cold, WHOLE)
        assert server.metrics()[LOADED] == WHOLE


def test_what_memory_has_lost_is_loaded_without_a_restart(plain, cache, cold):
    with serve(plain, prefix_cache=cache, weights="f32", kv_memory=24 * PAGE_MIB) as server:
        for _ in range(2):
            response = complete(server, LONG)
            assert (bits_of(response), cached_tokens(response)) == (cold, WHOLE)
            complete(server, LONG | {"prompt": prompt_of(1400, 8)})


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_prompts_that_do_not_fit_together_are_each_loaded_in_their_turn(kind, tmp_path):
    folder, cache = save_kind(kind, tmp_path / "model"), tmp_path / "cache"
    bodies = [LONG | {"prompt": prompt_of(1300, seed)} for seed in range(4)]
    memory = cache_mb(folder, max_context=1536) + 0.001
    for expected in (0, WHOLE):
        with (
            serve(
                folder,
                prefix_cache=cache,
                weights="f32",
                **({"kv_memory": memory, "max_context": 1536} if expected else {}),
            ) as server,
            ThreadPoolExecutor(4) as clients,
        ):
            responses = clients.map(lambda body: complete(server, body), bodies)
            assert list(map(cached_tokens, responses)) == [expected] * 4


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "bf16"},
        {"kv": "bf16"},
        {"isa": "portable"},
        {"body": LONG | {"cache_salt": "a"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_reuse_nothing(plain, cache, change):
    assert ask_once(plain, cache, **change)[1] == 0


def test_changed_weights_reuse_nothing(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    adapter = save_adapter(folder, tmp_path / "adapter")
    cache, tuned = tmp_path / "cache", LONG | {"model": "tuned"}
    named = {"adapter": f"tuned={adapter}"}
    assert ask_once(folder, cache)[1] == 0
    assert ask_once(folder, cache, **named)[1] == WHOLE
    assert ask_once(folder, cache, adapter=adapter)[1] == 0
    assert [ask_once(folder, cache, tuned, **named)[1] for _ in range(2)] == [0, WHOLE]
    save_adapter(folder, adapter, lora_alpha=7)
    assert ask_once(folder, cache, tuned, **named)[1] == 0

    def change_one_value(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][5, 5] += 1
        return tensors

    tiny_models.edit_tensors(folder, change_one_value)
    assert ask_once(folder, cache)[1] == 0


def test_its_files_are_private_whatever_the_umask_and_the_folder(plain, tmp_path):
    (tmp_path / "cache" / f"prefixes-{os.geteuid()}").mkdir(0o777, parents=True)
    ask_once(plain, tmp_path / "cache", prefix=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").rglob("*")}
    assert modes == {0o700, 0o600}


def test_a_folder_that_is_anothers_or_a_link_is_neither_read_nor_written(plain, cache, cold):
    (own,) = cache.iterdir()
    own.symlink_to(own.rename(cache / "elsewhere"))
    before = files_in(cache)
    assert ask_once(plain, cache, branch(4))[1] == 0
    assert files_in(cache) == before
    if os.geteuid() == 0:
        own.unlink()
        os.chown((cache / "elsewhere").rename(own), 1, 1)
        assert ask_once(plain, cache) == (cold, 0)
        os.chown(own, 0, 0)
        os.chown(files_in(cache)[3], 1, 1)
        assert ask_once(plain, cache) == (cold, 3 * PAGE_TOKENS)


def flip_a_bit(path, _):
    contents = bytearray(path.read_bytes() or b"x")
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path, _: os.truncate(path, 1000),
    "empty": lambda path, _: os.truncate(path, 0),
    "another page": lambda path, other: shutil.copyfile(other, path),
    "gone": lambda path, _: path.unlink(),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_read_again_and_replaced(plain, cache, cold, damage):
    files = files_in(cache)
    DAMAGES[damage](files[7], files[8])
    assert ask_once(plain, cache) == (cold, 7 * PAGE_TOKENS)
    assert ask_once(plain, cache) == (cold, WHOLE)


@pytest.mark.parametrize("kind", ["recurrent", "local"])
def test_any_damage_to_states_and_windows_costs_only_time(kind, tmp_path):
    folder, cache = save_kind(kind, tmp_path / "model"), tmp_path / "cache"
    cold, _ = ask_once(folder, cache)
    generator, reused = random.Random(0), set()
    for _ in range(5):
        files = [path for path in files_in(cache) if path.suffix != ".page"]
        for path in generator.sample(files, len(files) * 2 // 3):
            generator.choice(list(DAMAGES.values())[:3])(path, None)
        bits, count = ask_once(folder, cache)
        assert bits == cold
        reused.add(count)
    assert reused - {0, WHOLE}


def test_the_limit_keeps_the_starts_of_the_latest_prompts_and_other_files(plain, cache, cold):
    (cache / "notes.txt").write_text("mine")
    limit = {"prefix_cache_size": 0.5}
    assert 0 < ask_once(plain, cache, **limit)[1] < WHOLE
    assert room_of(cache) <= 2**19
    newer = LONG | {"prompt": prompt_of(5 * PAGE_TOKENS + 1, 8)}
    ask_once(plain, cache, newer, **limit)
    assert room_of(cache) <= 2**19
    kept = len(files_in(cache))
    assert ask_once(plain, cache, newer, **limit)[1] == 5 * PAGE_TOKENS
    # The newer one's reply filled a sixth page.
    assert ask_once(plain, cache, **limit) == (cold, (kept - 6) * PAGE_TOKENS)
    assert (cache / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_removed_is_made_again(plain, cache, cold):
    with serve(plain, prefix_cache=cache, weights="f32") as server:
        complete(server, LONG | {"prompt": [1]})
        shutil.rmtree(cache, ignore_errors=True)
        assert bits_of(complete(server, LONG)) == cold
    assert ask_once(plain, cache) == (cold, WHOLE)


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_disk_that_takes_nothing_more_costs_only_time(plain, cold, tmp_path, fault):
    alone = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*alone, "true"], check=False).returncode != 0:
        pytest.skip("needs a mount namespace")
    mount = "mount -t tmpfs -o size=256k" + (",ro" if fault == "read-only" else "")
    fill = 'head -c 256k /dev/zero > "$0/other"' if fault == "full" else ":"
    prefix = [*alone, "sh", "-c", f'{mount} none "$0" && {fill} && exec "$@"', tmp_path]
    with serve(plain, prefix_cache=tmp_path, weights="f32", prefix=prefix) as server:
        assert [bits_of(complete(server, LONG)) for _ in range(2)] == [cold, cold]
        assert server.stop() == 0
        assert server.log().count("warning: the prefix cache") == 1


def test_a_file_is_refused_as_the_folder_and_a_size_without_one(plain):
    assert "needs --prefix-cache" in run("serve", "--model", plain, "--prefix-cache-size", 5).stderr
    result = run("serve", "--model", plain, "--prefix-cache", plain / "config.json")
    assert (result.returncode, "config.json is not a folder" in result.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["plain", "recurrent", "local"])
def test_a_retry_goes_on_from_where_the_reading_was(kind, tmp_path):
    folder = save_kind(kind, tmp_path)
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    body = LONG | {"prompt": prompt_of(2**19, 0), "max_tokens": 1, "stream": True}
    with serve(folder, weights="f32") as server:
        with sent(server, body) as connection:
            stream = connection.getresponse()
            server.wait_until(lambda: server.metrics()["shardlm_steps_total"] >= 4)
            stream.close()
        read = 512 * (wait_for_open(server, 0)["shardlm_steps_total"] - 1)
        # The same start, and short enough to be read to its end.
        again = body | {"prompt": body["prompt"][: int(read) + 600], "stream": False}
        assert cached_tokens(complete(server, again)) >= read


def test_a_stream_tells_how_far_its_prompt_has_been_read_only_if_asked(plain):
    def progress_of(prompt, **fields):
        asked = {"model": "m", "prompt": prompt, "max_tokens": 1, "extra_body": fields}
        chunks = server.client().completions.create(**asked, stream=True)
        told = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
        assert all(each["time_ms"] >= 0 for each in told)
        return [(each["cache"], each["processed"], each["total"]) for each in told]

    with serve(plain, served_model_name="m") as server:
        prompt = prompt_of(1800, 0)
        assert progress_of(prompt[:700]) == []
        assert progress_of(prompt, return_progress=True) == [(640, 1152, 1800), (640, 1664, 1800)]


def test_a_long_prompt_has_keep_alives_and_progress_in_the_log(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    body = LONG | {"prompt": prompt_of(2**20 - 100, 0), "stream": True}
    with serve(folder, weights="f32", threads=1) as server, sent(server, body) as connection:
        stream = connection.getresponse()
        assert stream.readline().startswith(b":")
        server.wait_until(lambda: f"of {2**20 - 100} tokens, " in server.log())
        stream.close()
