"""Stages, and logits that stay on their ranks, change no bit of any result."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess

import pytest

import tiny_models
from program import SHARDLM, flags, generate, report, run, write_json_lines
from server import serve

LAYERS, HIDDEN, MLP, VOCABULARY = 5, 64, 100, 1801
PROMPTS = [tiny_models.prompt_ids(length) for length in (1, 63, 130, 7, 400, 2)]
CUTS = [
    {"ranks": 3},
    # The first rank has no logits.
    {"split": [0.001, 2, 1]},
    {"ranks": 2, "stages": 2},
    {"ranks": 5, "stages": 2},
    {"ranks": 5, "stages": 3},
    # Some stages have no layer: the first, the last, and one between.
    {"split": [0.001, 1], "stages": 2},
    {"split": [1, 0.001], "stages": 2},
    {"ranks": 6, "stages": 6},
]
SAMPLERS = {
    "greedy": {"temperature": 0},
    "top-k": {"temperature": 1, "top_k": 40, "top_p": 0.9},
    "whole rows": {"temperature": 1, "top_k": 0, "repetition_penalty": 1.3},
}


@pytest.fixture(scope="module")
def deep(tiny_model):
    return tiny_model("llama-deep")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt_ids": prompt} for prompt in PROMPTS]
    return write_json_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.mark.parametrize(
    ("sampler", "weights"), [("greedy", "f32"), ("top-k", "q4"), ("whole rows", "bf16")]
)
def test_a_batch_is_the_same_for_any_cut(deep, prompts, sampler, weights):
    settings = {"input": prompts, "weights": weights, "max_tokens": 10, "seed": 3}
    expected = generate(deep, **settings, **SAMPLERS[sampler])
    assert [len(result["logprobs"]) for result in expected] == [10] * len(PROMPTS)
    for cut in CUTS:
        assert generate(deep, **settings, **SAMPLERS[sampler], **cut) == expected, cut


def test_learned_positions_are_added_in_the_first_stage_alone(tiny_model, prompts):
    settings = {"input": prompts, "max_tokens": 4, "temperature": 0}
    expected = generate(tiny_model("gpt2"), **settings)
    assert generate(tiny_model("gpt2"), **settings, ranks=3, stages=2) == expected


def test_equal_logits_on_different_ranks_go_to_the_lowest_id(deep, tmp_path):
    def with_one_row(tensors):
        head = tensors["lm_head.weight"]
        return tensors | {"lm_head.weight": head[:1].expand_as(head).contiguous()}

    folder = shutil.copytree(deep, tmp_path / "model")
    tiny_models.edit_tensors(folder, with_one_row)
    settings = {"prompt_ids": [5], "max_tokens": 20, "ranks": 3}
    assert generate(folder, **settings, temperature=0)[0]["token_ids"] == [0] * 20
    assert set(generate(folder, **settings, temperature=1, top_k=2, seed=1)[0]["token_ids"]) == {
        0,
        1,
    }


def test_a_logit_that_is_not_finite_on_the_last_rank_is_noticed(deep, tmp_path):
    def with_nan(tensors):
        tensors["lm_head.weight"][-1, 0] = float("nan")
        return tensors

    folder = shutil.copytree(deep, tmp_path / "model")
    tiny_models.edit_tensors(folder, with_nan)
    result = run("generate", *flags(model=folder, prompt_ids=[5], ranks=4, stages=2))
    assert (result.returncode, "logits are not finite" in result.stderr) == (2, True)


def test_perplexity_is_the_same(smollm2, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The tide rises, the tide falls. " * 30)
    settings = {"model": smollm2, "text": text, "weights": "q8"}
    assert report("perplexity", **settings, ranks=3, stages=2) == report("perplexity", **settings)


def test_a_server_scores_prompts_the_same_while_others_come_and_go(smollm2):
    body = {"prompt": ["The tide rises, " * 30, "Hi"], "echo": True, "logprobs": 5}
    body |= {"max_tokens": 4, "temperature": 1, "seed": 2}
    endless = json.dumps({"prompt": "Once " * 200, "max_tokens": 5000, "ignore_eos": True})
    with serve(smollm2, weights="q8") as server:
        expected = server.json("/v1/completions", body)["choices"]
    with serve(smollm2, weights="q8", ranks=4, stages=3) as server:
        for running in (1, 2):
            with contextlib.ExitStack() as stack:
                for _ in range(running):
                    connection = stack.enter_context(contextlib.closing(server.connect()))
                    connection.request("POST", "/v1/completions", endless)
                server.wait_until(lambda: server.metrics()["shardlm_requests_running"] > 0)
            # They hang up with steps under way.
        assert server.json("/v1/completions", body)["choices"] == expected
        ranks = server.json("/ranks")["ranks"]
    assert [rank["layers"] for rank in ranks] == [[0, 8], [8, 23], [8, 23], [23, 30]]
    assert [rank["vocabulary_rows"] for rank in ranks] == [[0, 49152], *[[0, 0]] * 3]


def test_bench_counts_what_each_cut_sends(deep):
    def traffic(**cut):
        settings = {"weights": "f32", "input_length": 8, "output_length": 101, "iterations": 1}
        result = report("bench", model=deep, ranks=2, **settings, **cut)["results"][0]
        return [result[f"generate_{name}_per_token"] for name in ("collectives", "bytes")]

    # Beside the gathers of each layer: the embedding's merge, three orders and the candidates.
    collectives, received = traffic()
    assert collectives == pytest.approx(4 * LAYERS + 5, abs=0.1)
    activations = 4 * (LAYERS * (3 * HIDDEN + MLP) / 2 + HIDDEN)
    orders = 3 * 512 / 2
    assert 0 < received - activations - orders < VOCABULARY * 4 / 100

    collectives, received = traffic(stages=2)
    assert collectives == pytest.approx(3, abs=0.1)
    assert received < 1024


def test_every_stage_needs_a_rank(deep):
    for cut in ({}, {"ranks": 2}):
        result = run("generate", *flags(model=deep, prompt_ids=[1], stages=3, **cut))
        assert result.returncode == 2
        assert result.stderr.count("--stages 3 needs a rank for each stage") == 1


def test_a_rank_count_below_the_stages_gets_a_stage_for_each_rank(deep):
    settings = {"input_length": 4, "output_length": 2, "iterations": 1}
    results = report("bench", model=deep, rank_counts=[3, 1], stages=2, **settings)["results"]
    assert [(result["ranks"], result["stages"]) for result in results] == [(3, 2), (1, 1)]


def test_stages_wait_for_a_reader_that_is_slower_than_the_timeout(smollm2, tmp_path):
    rows = [{"prompt_ids": [100 + index]} for index in range(64)]
    arguments = flags(model=smollm2, input=write_json_lines(tmp_path / "rows.jsonl", rows))
    arguments += flags(max_tokens=1, weights="q8", ranks=2, stages=2, rank_timeout=5, json=True)
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096))
    with subprocess.Popen([SHARDLM, "generate", *arguments], stdout=writer) as process:
        os.close(writer)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(9)
        with os.fdopen(reader) as output:
            assert sum(line.startswith("{") for line in output) == len(rows)
    assert process.returncode == 0


def test_copies_of_a_model_that_differ_in_an_added_token_are_refused(deep, tmp_path):
    def with_another_last_token(tensors):
        tensors["model.embed_tokens.weight"][-1] += 1
        return tensors

    other = shutil.copytree(deep, tmp_path / "model")
    tiny_models.edit_tensors(other, with_another_last_token)
    first, second = ([SHARDLM, "generate", "--prompt-ids", 1, "--model", m] for m in (deep, other))
    result = run("-n", 1, *first, ":", "-n", 1, *second, program="mpiexec")
    assert result.returncode == 2
    assert result.stderr.count("ranks 0 and 1 have different models") == 1
