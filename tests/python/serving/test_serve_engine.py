"""The server's scheduling: the same bits whatever else runs, disconnects, SIGTERM and a soak."""

import contextlib
import json
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import served_models
import tiny_models
from program import generate, run, write_json_lines
from server import serve

PAGE_TOKENS = 64
PAGE_MIB = 1 / 32
PLACES = 64
USED_PAGES = 'shardlm_kv_pages{state="used"}'
SAMPLED = {"temperature": 1, "seed": 7, "ignore_eos": True}


def prompt_of(length, seed):
    generator = random.Random(seed)
    return [generator.randrange(256) for _ in range(length)]


SEEDED = SAMPLED | {"prompt": prompt_of(150, 1), "max_tokens": 80, "top_p": 0.9, "logprobs": 3}
# The context is so long that this outlasts any test.
ENDLESS = SAMPLED | {"prompt": [1], "max_tokens": 10**9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = served_models.save_random(tmp_path_factory.mktemp("model"))
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    return folder


@pytest.fixture(scope="module", params=[1, 3], ids="{} ranks".format)
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def roomy(folder, ranks):
    with serve(folder, ranks=ranks, weights="f32") as server:
        yield server


def serve_with_pages(folder, ranks, pages):
    # On three ranks, each KV head is kept by two of them.
    memory = pages * PAGE_MIB * (1 if ranks == 1 else 2)
    return serve(folder, ranks=ranks, weights="f32", kv_memory=memory)


@pytest.fixture(scope="module")
def alone(folder):
    with serve(folder, weights="f32") as server:
        return bits_of(complete(server, SEEDED))


def complete(server, body):
    return server.json("/v1/completions", body)


def bits_of(response, index=0):
    choice = response["choices"][index]
    assert len(choice["logprobs"]["token_logprobs"]) == SEEDED["max_tokens"]
    return choice["text"], choice["logprobs"]


def cached_tokens(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def ended(metrics, outcome):
    return metrics[f'shardlm_requests_total{{outcome="{outcome}"}}']


@contextlib.contextmanager
def sent(server, body, path="/v1/completions"):
    """Yields the connection, and then hangs up."""
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body))
        yield connection


def wait_for_open(server, running, waiting=0):
    def metrics_if_so():
        metrics = server.metrics()
        counts = metrics["shardlm_requests_running"], metrics["shardlm_requests_waiting"]
        return counts == (running, waiting) and metrics

    return server.wait_until(metrics_if_so)


def wait_for_tokens(server, count):
    name = "shardlm_generated_tokens_total"
    wanted = server.metrics()[name] + count
    server.wait_until(lambda: server.metrics()[name] >= wanted)


def processes_of(server):
    launcher = psutil.Process(server.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def test_a_reply_is_the_same_among_32_others_and_then_from_the_cache(roomy, alone):
    with contextlib.ExitStack() as others:
        for index in range(32):
            other = {"prompt": prompt_of(1 + 5 * index, 100 + index), "top_k": index % 4 * 30}
            others.enter_context(sent(roomy, ENDLESS | other))
        wait_for_open(roomy, 32)
        crowded = complete(roomy, SEEDED)
        assert roomy.metrics()["shardlm_requests_running"] == 32
    before = wait_for_open(roomy, 0)
    warm = complete(roomy, SEEDED)

    assert (bits_of(crowded), cached_tokens(crowded)) == (alone, 0)
    assert (bits_of(warm), cached_tokens(warm)) == (alone, 2 * PAGE_TOKENS)
    counter = "shardlm_cached_prompt_tokens_total"
    assert roomy.metrics()[counter] - before[counter] == 2 * PAGE_TOKENS


def test_a_reply_is_the_same_after_it_gave_up_its_pages(folder, ranks, alone):
    # Both start with three pages. The older one needs a fourth after 22 tokens.
    body = SEEDED | {"prompt": [prompt_of(170, 2), SEEDED["prompt"]]}
    with serve_with_pages(folder, ranks, 6) as server:
        assert bits_of(complete(server, body), 1) == alone
        metrics = server.metrics()
    assert metrics["shardlm_preemptions_total"] == 1
    assert metrics[USED_PAGES] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_and_leaves_its_pages_to_the_retry(roomy, stream):
    body = ENDLESS | {"prompt": prompt_of(200, 10 + stream)}
    before = wait_for_open(roomy, 0)
    with sent(roomy, body | {"stream": stream}):
        wait_for_tokens(roomy, 1)
    stopped = wait_for_open(roomy, 0)
    retry = complete(roomy, body | {"max_tokens": 1})

    assert ended(stopped, "cancelled") == ended(before, "cancelled") + 1
    assert stopped[USED_PAGES] == 0
    assert cached_tokens(retry) == 3 * PAGE_TOKENS
    assert roomy.metrics()["shardlm_steps_total"] == stopped["shardlm_steps_total"] + 1


def test_idle_ranks_use_no_cpu(roomy, ranks):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    complete(roomy, SAMPLED | {"prompt": [1]})
    processes = processes_of(roomy)
    assert len(processes) >= ranks
    before = cpu_seconds()
    time.sleep(1)
    # The kernel counts in hundredths, and a thread spins for a moment before it sleeps.
    assert cpu_seconds() - before < 0.045


def test_a_full_queue_refuses_more_and_then_recovers(roomy):
    with contextlib.ExitStack() as others:
        for _ in range(1024 // PLACES):
            others.enter_context(sent(roomy, ENDLESS | {"n": PLACES}))
        wait_for_open(roomy, PLACES, 1024 - PLACES)
        refused = roomy.request("POST", "/v1/completions", ENDLESS)
    assert refused.status == 503
    assert "at most 1024" in json.loads(refused.body)["error"]["message"]
    assert wait_for_open(roomy, 0)[USED_PAGES] == 0
    assert complete(roomy, ENDLESS | {"max_tokens": 2})["usage"]["completion_tokens"] == 2


def test_one_request_cannot_take_every_place(roomy, alone):
    wait_for_open(roomy, 0)
    with sent(roomy, ENDLESS | {"n": 2 * PLACES}):
        wait_for_open(roomy, PLACES, PLACES)
        assert bits_of(complete(roomy, SEEDED)) == alone
        wait_for_open(roomy, PLACES, PLACES)


def test_a_newcomer_takes_turns_with_requests_that_have_every_place(roomy, alone):
    with contextlib.ExitStack() as crowd:
        for _ in range(PLACES):
            crowd.enter_context(sent(roomy, ENDLESS))
        before = wait_for_open(roomy, PLACES)
        assert bits_of(complete(roomy, SEEDED)) == alone
        after = wait_for_open(roomy, PLACES)
    assert after["shardlm_preemptions_total"] == before["shardlm_preemptions_total"]
    wait_for_open(roomy, 0)


def test_sigterm_refuses_new_requests_finishes_the_open_ones_and_exits_0(folder, ranks, alone):
    with serve(folder, ranks=ranks, weights="f32") as server:
        processes = processes_of(server)
        with contextlib.ExitStack() as crowd:
            for _ in range(PLACES):
                crowd.enter_context(sent(server, ENDLESS))
            wait_for_open(server, PLACES)
            with sent(server, SEEDED) as queued:
                wait_for_open(server, PLACES, 1)
                server.process.send_signal(signal.SIGTERM)
                server.wait_until(lambda: "stopping" in server.log())
                assert server.request("POST", "/v1/completions", SEEDED).status == 503
                assert server.request("GET", "/health").status == 503
                wait_for_tokens(server, 2 * PLACES)
                crowd.close()
                assert bits_of(json.load(queued.getresponse())) == alone
        assert server.process.wait(120) == 0
    assert not [process for process in processes if process.is_running()]


def test_a_request_that_is_not_finite_spoils_no_other(folder, ranks, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    unused = json.loads((folder / "config.json").read_text())["vocab_size"] - 1

    def damage(tensors):
        tensors["model.embed_tokens.weight"][unused] = float("nan")
        return tensors

    tiny_models.edit_tensors(damaged, damage)
    sound = SEEDED | {"logit_bias": {unused: -100}}
    with serve_with_pages(damaged, ranks, 4) as server:
        before = complete(server, sound)
        failed = server.request("POST", "/v1/completions", {"prompt": [unused] * 250})
        assert (failed.status, b"not finite" in failed.body) == (500, True)
        after = complete(server, sound)
    assert (bits_of(after), cached_tokens(after)) == (bits_of(before), 0)


def test_a_cache_too_small_for_the_context_is_bad_input(folder):
    result = run("serve", "--model", folder, "--port", 0, "--kv-memory", 1, "--max-context", 9999)
    assert result.returncode == 2
    assert "--kv-memory 1 is too little for 9999 tokens" in result.stderr


# Once the allocator has settled, after the first of a soak's requests, memory must not grow.
WARM_UP, SOAKED = 1500, 3000


def kind_of_request(generator):
    return generator.choices(["whole", "stream", "disconnect", "malformed"], [4, 4, 1, 1])[0]


def hang_up(server, body, generator, path="/v1/completions"):
    with sent(server, body | {"stream": True}, path) as connection:
        if generator.random() < 0.7:
            connection.getresponse().readline()


def stream_data(server, body, path="/v1/completions"):
    lines = server.request("POST", path, body | {"stream": True}).body.split(b"\n")
    return [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data")]


class Soak:
    """Each request has a prompt of its own, so a reply fits no other. Many start alike."""

    LONGEST_REPLY = 12
    MALFORMED = (
        b'{"prompt": [1, 2',
        b"\xff\xfe",
        {"prompt": [10**6]},
        {"prompt": [1] * 5000},
        {"prompt": "a", "temperature": "hot"},
    )

    def __init__(self, folder, requests, scratch):
        starts = [prompt_of(length, length) for length in (0, 50, 70, 130)]
        self.prompts = [
            starts[index % 4] + prompt_of(4 + index % 19, 1000 + index) for index in range(requests)
        ]
        rows = write_json_lines(scratch / "prompts", [{"prompt_ids": ids} for ids in self.prompts])
        self.expected = generate(
            folder, input=rows, weights="f32", max_tokens=self.LONGEST_REPLY, **SAMPLED
        )

    def send(self, server, index):
        """Checks the answer, and returns the kind of request that it was."""
        generator = random.Random(index)
        kind = kind_of_request(generator)
        length = generator.randint(1, self.LONGEST_REPLY)
        body = SAMPLED | {"prompt": self.prompts[index], "max_tokens": length, "logprobs": 0}
        if kind == "malformed":
            malformed = generator.choice(self.MALFORMED)
            assert server.request("POST", "/v1/completions", malformed).status == 400
        elif kind == "disconnect":
            hang_up(server, body | {"max_tokens": 10**9}, generator)
        else:
            chunks = self.stream(server, body) if kind == "stream" else [complete(server, body)]
            scores = [chunk["choices"][0]["logprobs"] for chunk in chunks]
            logprobs = [each for score in scores if score for each in score["token_logprobs"]]
            assert logprobs == self.expected[index]["logprobs"][:length]
            assert len({chunk["id"] for chunk in chunks}) == 1
        return kind

    @staticmethod
    def stream(server, body):
        *events, last = stream_data(server, body)
        assert last == b"[DONE]"
        return [json.loads(event) for event in events]


class ChatSoak:
    """Conversations for the other two protocols, with the replies of Chat Completions."""

    CONVERSATIONS = 48
    # The fields for the messages and for the reply's length.
    ROUTES = (
        ("/v1/responses", "input", "max_output_tokens"),
        ("/v1/messages", "messages", "max_tokens"),
    )

    def __init__(self, folder):
        with serve(folder, weights="f32") as server:
            bodies = (self.body(index) for index in range(self.CONVERSATIONS))
            replies = [server.json("/v1/chat/completions", body) for body in bodies]
        self.expected = [reply["choices"][0]["message"]["content"] for reply in replies]
        assert len(set(self.expected)) > self.CONVERSATIONS // 2

    @staticmethod
    def body(index, messages="messages", limit="max_tokens"):
        # The prompt nearly fills its last page, so that the reply has to find one more.
        question = {"role": "user", "content": f"{index:>27}".ljust(27 + index % 3 * PAGE_TOKENS)}
        # As in Messages, where a request has to ask for a thought.
        same = {"model": "", "seed": index, "chat_template_kwargs": {"enable_thinking": False}}
        return same | {messages: [question], limit: 3 + index % 9}

    def send(self, server, index):
        generator = random.Random(index)
        kind = kind_of_request(generator)
        path, messages, limit = generator.choice(self.ROUTES)
        number = generator.randrange(self.CONVERSATIONS)
        # The store grows up to its bound, which would hide a leak once memory is being watched.
        body = self.body(number, messages, limit) | {"store": index < WARM_UP}
        if kind == "malformed":
            wrong = generator.choice([[], [{"role": "user"}], [{"role": "a", "content": "b"}]])
            assert server.request("POST", path, body | {messages: wrong}).status == 400
        elif kind == "disconnect":
            hang_up(server, body | {limit: 10**9}, generator, path)
        elif kind == "stream":
            *events, last = map(json.loads, stream_data(server, body, path))
            assert last["type"] in ("response.completed", "response.incomplete", "message_stop")
            deltas = (event.get("delta", "") for event in events)
            texts = (each if isinstance(each, str) else each.get("text", "") for each in deltas)
            assert "".join(texts) == self.expected[number]
        else:
            reply = server.json(path, body)
            parts = (part for item in reply.get("output", [reply]) for part in item["content"])
            assert "".join(part["text"] for part in parts) == self.expected[number]
        return kind


@pytest.fixture(scope="module", params=["completions", "responses and messages"])
def soak(request, folder, tmp_path_factory):
    if request.param == "completions":
        return Soak(folder, SOAKED, tmp_path_factory.mktemp("soak"))
    return ChatSoak(folder)


def test_a_soak_loses_no_reply_and_leaks_neither_pages_nor_memory(folder, ranks, soak):
    kinds, resident_mib = [], []
    with serve_with_pages(folder, ranks, 16) as server, ThreadPoolExecutor(32) as clients:
        for part in (range(WARM_UP), range(WARM_UP, SOAKED)):
            kinds += clients.map(lambda index: soak.send(server, index), part)
            metrics = wait_for_open(server, 0)
            resident_mib.append(
                sum(each.memory_info().rss for each in processes_of(server)) / 2**20
            )

    assert metrics[USED_PAGES] == 0
    assert sum(value for name, value in metrics.items() if "kv_pages" in name) == 16
    assert ended(metrics, "error") == ended(metrics, "refused") == 0
    assert ended(metrics, "invalid") == kinds.count("malformed")
    assert 0 < ended(metrics, "cancelled") <= kinds.count("disconnect")
    assert metrics["shardlm_preemptions_total"] > 0
    assert metrics["shardlm_cached_prompt_tokens_total"] > 0
    assert resident_mib[1] - resident_mib[0] < 2
