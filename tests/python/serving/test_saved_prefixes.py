"""Models with recurrent, local or sparse layers: the same bits whatever is cached, and its size."""

import contextlib
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import served_models
import tiny_configs
import tiny_models
from program import flags, generate, report, run, write_json_lines
from server import serve
from test_reference import TEXT, load, logits_of
from test_serve_engine import (
    ENDLESS,
    PAGE_TOKENS,
    SAMPLED,
    SEEDED,
    bits_of,
    cached_tokens,
    complete,
    prompt_of,
    sent,
    wait_for_open,
)

CONTEXT = 8192
LOCAL, GLOBAL = "sliding_attention", "full_attention"
CONFIGS = {
    "recurrent": tiny_configs.qwen3_5(),
    "sparse": tiny_configs.sparse_qwen4(),
    "n-grams": tiny_configs.ngram_qwen4(indexer_budget=CONTEXT),
    "local": tiny_configs.llama(
        "qwen3",
        head_dim=16,
        num_hidden_layers=3,
        use_sliding_window=True,
        sliding_window=70,
        layer_types=[LOCAL, GLOBAL, LOCAL],
    ),
    "shared": tiny_configs.gemma4_small(
        sliding_window=70, vocab_size_per_layer_input=1000, tie_word_embeddings=False
    ),
}
CUTS = {"1 rank": {}, "3 ranks": {"ranks": 3}, "3 stages": {"ranks": 3, "stages": 3}}

# It is read in several chunks, and its window goes round the pages.
LONG = SEEDED | {"prompt": prompt_of(1300, 3)}


def branch(seed):
    return SEEDED | {"prompt": LONG["prompt"][:900] + prompt_of(100, seed)}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = CONFIGS[request.param] | {"max_position_embeddings": CONTEXT}
    del config["vocab_size"]
    served_models.save_with_tokenizer(folder, [], served_models.JSON_CALL, **config)
    return folder


@pytest.fixture(params=CUTS)
def cut(request):
    return CUTS[request.param] | {"weights": "f32"}


@pytest.fixture(scope="module")
def cold(folder):
    """Each reply with nothing reused, since a prompt that is scored is read whole."""
    bodies = {"short": SEEDED, "long": LONG, 4: branch(4), 5: branch(5)}
    with serve(folder, weights="f32") as server:
        responses = {name: complete(server, body | {"echo": True}) for name, body in bodies.items()}
    assert not any(map(cached_tokens, responses.values()))
    return {
        name: response["choices"][0]["logprobs"]["token_logprobs"][-SEEDED["max_tokens"] :]
        for name, response in responses.items()
    }


def scores(response, index=0):
    return bits_of(response, index)[1]["token_logprobs"]


def test_a_reply_is_the_same_in_a_crowd_and_from_saved_prefixes(folder, cut, cold):
    with serve(folder, **cut) as server:
        with contextlib.ExitStack() as others:
            for index in range(6):
                others.enter_context(
                    sent(server, ENDLESS | {"prompt": prompt_of(30 * index + 1, 9)})
                )
            wait_for_open(server, 6)
            crowded = complete(server, LONG)
        wait_for_open(server, 0)
        warm, second, third = (complete(server, body) for body in (LONG, branch(4), branch(5)))
        together = complete(server, SEEDED | {"prompt": [SEEDED["prompt"]] * 3})

    assert (scores(crowded), cached_tokens(crowded)) == (cold["long"], 0)
    assert (scores(warm), cached_tokens(warm)) == (cold["long"], 20 * PAGE_TOKENS)
    assert scores(second) == cold[4]
    assert (scores(third), cached_tokens(third)) == (cold[5], 14 * PAGE_TOKENS)
    assert (scores(together), cached_tokens(together)) == (cold["short"], 2 * 2 * PAGE_TOKENS)


def serve_two_short_sequences(folder, cut):
    """With just the memory that `plan` gives for two sequences of three pages."""
    plan = report("plan", model=folder, batch_size=2, max_context=3 * PAGE_TOKENS, **cut)
    memory = sum(rank["kv_cache_mb"] + 0.001 for rank in plan["ranks"])
    return serve(folder, kv_memory=memory, max_context=6 * PAGE_TOKENS, **cut)


def test_a_reply_is_the_same_after_it_gave_up_its_room(folder, cut, cold):
    body = SEEDED | {"prompt": [prompt_of(170, 2), SEEDED["prompt"]]}
    with serve_two_short_sequences(folder, cut) as server:
        assert scores(complete(server, body), 1) == cold["short"]
        assert server.metrics()["shardlm_preemptions_total"] > 0


def test_a_prompt_that_is_not_finite_spoils_no_other(folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    unused = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_start|>")

    def damage(tensors):
        tensors["model.embed_tokens.weight"][unused] = float("nan")
        return tensors

    tiny_models.edit_tensors(damaged, damage)
    sound = SEEDED | {"logit_bias": {unused: -100}}
    with serve(damaged, weights="f32") as server:
        before = scores(complete(server, sound))
        for start in ([], SEEDED["prompt"][:140]):
            # The other prompt is read beside it, and its reply goes on in what it leaves.
            with sent(server, SAMPLED | {"prompt": start + [unused] * 7000}) as connection:
                assert scores(complete(server, sound)) == before
                failed = connection.getresponse()
                assert (failed.status, b"not finite" in failed.read()) == (500, True)
            assert scores(complete(server, sound)) == before


def test_generate_gives_many_prompts_the_servers_bits(folder, cold, tmp_path):
    bodies = {"long": LONG, 4: branch(4), "short": SEEDED, 5: branch(5)}
    rows = [{"prompt_ids": body["prompt"]} for body in bodies.values()]
    sampling = SAMPLED | {name: SEEDED[name] for name in ("max_tokens", "top_p")}
    results = generate(
        folder, input=write_json_lines(tmp_path / "rows", rows), weights="f32", **sampling
    )
    assert [result["logprobs"] for result in results] == [cold[name] for name in bodies]


def test_the_perplexity_of_long_windows_is_that_of_transformers(folder, tmp_path):
    (tmp_path / "text").write_text(text := (4 * TEXT)[:1500])
    ids, model = AutoTokenizer.from_pretrained(folder)(text).input_ids, load(folder)
    losses = [
        torch.nn.functional.cross_entropy(
            logits_of(model, part)[:-1], torch.tensor(part[1:]), reduction="none"
        )
        for part in (ids[:1024], ids[1024:])
    ]
    result = report("perplexity", model=folder, text=tmp_path / "text", weights="f32")
    assert result["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def test_bench_runs_batches_through_stages(folder):
    lengths = {"input_length": 300, "output_length": 70, "iterations": 1}
    result = run("bench", *flags(model=folder, batch_sizes=[1, 3], ranks=2, stages=2, **lengths))
    assert result.returncode == 0, result.stderr


def cache_mb(folder, **values):
    return report("plan", model=folder, weights="f32", **values)["ranks"][0]["kv_cache_mb"]


def config_alone(folder, config):
    (folder / "config.json").write_text("{}")
    tiny_models.edit_json(folder / "config.json", **config | {"max_position_embeddings": CONTEXT})
    return folder


def test_local_layers_keep_a_window_for_each_sequence_and_one_chunk(tmp_path):
    folder = config_alone(tmp_path, CONFIGS["local"])
    page_mb = 2 * 2 * 16 * PAGE_TOKENS * 4 / 2**20
    for batch_size in (1, 5):
        pages = batch_size * CONTEXT // PAGE_TOKENS + 2 * (batch_size * 3 + 512 // PAGE_TOKENS)
        planned = cache_mb(folder, batch_size=batch_size, max_context=CONTEXT)
        assert planned == pytest.approx(pages * page_mb, abs=0.001)


def test_recurrent_layers_keep_one_state_for_each_sequence(tmp_path):
    folder = config_alone(tmp_path, CONFIGS["recurrent"])
    page_mb = 2 * 2 * 32 * PAGE_TOKENS * 4 / 2**20
    channels = 2 * 2 * 20 + 6 * 36
    journal = 7 * (channels + 2 * 6)
    state_mb = 2 * 4 * (6 * 20 * 64 + 3 * channels + journal) / 2**20
    planned = cache_mb(folder, batch_size=5, max_context=10 * PAGE_TOKENS)
    assert planned == pytest.approx(5 * (10 * page_mb + state_mb), abs=0.002)


def test_a_long_context_fits_in_the_memory_that_plan_gives(folder):
    memory = cache_mb(folder, max_context=CONTEXT) + 0.001
    with serve(folder, weights="f32", kv_memory=memory, max_context=CONTEXT) as server:
        body = SAMPLED | {"prompt": prompt_of(CONTEXT - 70, 0), "max_tokens": 70}
        assert complete(server, body)["usage"]["total_tokens"] == CONTEXT
        assert server.json("/ranks")["ranks"][0]["kv_cache_bytes"] <= memory * 2**20


@pytest.mark.parametrize("config", [tiny_configs.qwen3_moe(), tiny_configs.qwen3_5()])
def test_experts_and_recurrent_layers_are_planned_for_a_gpu(tmp_path, config):
    result = run("plan", "--model", config_alone(tmp_path, config), "--device", "cuda")
    assert result.returncode == 0, result.stderr


def test_a_gpu_is_refused_by_the_name_of_what_it_lacks(tmp_path):
    folder = config_alone(tmp_path, tiny_configs.gpt_oss())
    result = run("plan", "--model", folder, "--device", "cuda")
    assert result.returncode == 2
    assert "has attention sinks and clamped experts," in result.stderr
    assert "--device cpu" in result.stderr
