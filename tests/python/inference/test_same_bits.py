"""A sequence's log-probabilities are the same to the last bit, however the work is cut."""

import functools
import itertools

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from program import generate, report, write_json_lines
from tiny_configs import gemma3, llama, qwen3_5
from tiny_models import prompt_ids, save
from tiny_variants import Variant

# Heads: 12; 9 with 3 KV heads; 2 with 1; a window; norms on queries and keys; biases.
MODELS = ["gpt2", "llama", "llama-two-heads", "mistral", "qwen3", "llama-biases"]
# Together they are longer than one step, so a prompt is cut where it would not be alone.
PROMPTS = [prompt_ids(length) for length in (1, 63, 130, 7, 400)]
SAMPLING = {"temperature": 1, "top_k": 0, "seed": 11, "ignore_eos": True}

CUTS = [
    {"ranks": 1, "threads": 2},
    {"ranks": 1, "threads": 3},
    {"ranks": 2, "threads": 1},
    {"ranks": 3, "threads": 2},
    {"ranks": 4, "threads": 1},
    {"ranks": 5, "threads": 1},
    {"ranks": 7, "threads": 1},
    {"split": [5, 1]},
    {"split": [0.001, 2.5, 1]},
]


@pytest.fixture(scope="module")
def run_batch(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    write_json_lines(path, [{"prompt_ids": prompt} for prompt in PROMPTS])

    def run(name, weights, **cut):
        model = tiny_model(name)
        return generate(model, input=path, weights=weights, max_tokens=10, **SAMPLING, **cut)

    return run


@pytest.fixture(scope="module")
def baseline(run_batch):
    return functools.cache(functools.partial(run_batch, ranks=1, threads=1))


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *itertools.product(MODELS, ["f32", "bf16"]),
        *itertools.product(["gpt2", "llama-biases"], ["q8", "q6", "q4"]),
        ("gemma3", "bf16"),
        ("gemma3-old-keys", "q4"),
        ("gemma4-defaults", "bf16"),
        ("gemma4_moe", "q4"),
        ("gemma4_small", "q8"),
        ("gpt_oss", "q4"),
        ("qwen3_moe", "f32"),
        ("qwen3_moe", "q4"),
        ("qwen4-ngrams", "q4"),
        ("qwen3_5", "f32"),
        ("qwen3_5", "q8"),
        ("qwen3_5_moe", "q4"),
        ("qwen3_5_moe-wide-shared", "bf16"),
        ("qwen4-sparse", "q4"),
        ("qwen4-sparse-options", "bf16"),
    ],
)
class TestTinyModels:
    def test_any_ranks_split_and_threads(self, run_batch, baseline, name, weights):
        assert [len(result["logprobs"]) for result in baseline(name, weights)] == [10] * 5
        for cut in CUTS:
            assert run_batch(name, weights, **cut) == baseline(name, weights), cut

    def test_alone_or_in_a_batch(self, tiny_model, baseline, name, weights):
        for prompt, expected in zip(PROMPTS, baseline(name, weights), strict=True):
            alone = generate(
                tiny_model(name), prompt_ids=prompt, weights=weights, max_tokens=10, **SAMPLING
            )
            assert alone == [expected]

    def test_generated_or_read_in_a_prompt(self, tiny_model, baseline, tmp_path, name, weights):
        results = baseline(name, weights)
        rows = [
            {"prompt_ids": result["prompt_ids"] + result["token_ids"][:count]}
            for result in results
            for count in range(10)
        ]
        path = write_json_lines(tmp_path / "prefixes.jsonl", rows)
        read = generate(tiny_model(name), input=path, weights=weights, max_tokens=1, **SAMPLING)
        for key in ("token_ids", "logprobs"):
            assert [row[key][0] for row in read] == [
                value for result in results for value in result[key]
            ]


@pytest.mark.parametrize(
    ("config", "weights"),
    [(llama, "q4"), (gemma3, "q8"), (qwen3_5, "q8")],
)
def test_ranks_that_round_whole_blocks_for_each_other(tmp_path, config, weights):
    """On 2 ranks each has one block of the heads, and the MLP's second block is short."""
    heads = {"num_attention_heads": 8, "head_dim": 64}
    recurrent = {"linear_num_value_heads": 8, "linear_value_head_dim": 64}
    own = config(intermediate_size=496, **heads, **(recurrent if config is qwen3_5 else {}))
    model = AutoModelForCausalLM.from_pretrained(save(Variant(own), tmp_path / "model"))
    lora = LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")

    run = functools.partial(generate, tmp_path / "model", weights=weights, max_tokens=5, **SAMPLING)
    for options in ({}, {"adapter": tmp_path / "adapter"}):
        expected = run(prompt_ids=prompt_ids(70), **options)
        # A rank with no rows cannot tell whether there is an adapter.
        for cut in ({"ranks": 2}, {"split": [1, 0.001, 1]}, {"ranks": 4, "stages": 2}):
            assert run(prompt_ids=prompt_ids(70), **options, **cut) == expected, cut

    def received(weights):
        short = {"input_length": 8, "output_length": 9, "iterations": 1, "warm_up": 0}
        [result] = report("bench", model=tmp_path / "model", ranks=2, weights=weights, **short)[
            "results"
        ]
        return result["generate_bytes_per_token"]

    saved = (512 + 496) * 2 / 2 - 2 * (256 + 4)
    assert received("bf16") - received(weights) == pytest.approx(own["num_hidden_layers"] * saved)


def test_a_rank_with_no_block_to_round(tmp_path):
    save(Variant(llama(num_attention_heads=2, num_key_value_heads=2, head_dim=256)), tmp_path)
    run = functools.partial(generate, tmp_path, weights="q8", max_tokens=5, **SAMPLING)
    assert run(prompt_ids=prompt_ids(70), ranks=3) == run(prompt_ids=prompt_ids(70))


def test_the_portable_kernels_too(run_batch):
    one_rank = run_batch("llama", "bf16", isa="portable", threads=1)
    assert run_batch("llama", "bf16", isa="portable", ranks=3, threads=2) == one_rank


@pytest.mark.parametrize("model", ["smollm2", "gpt2"])
def test_real_models_on_any_rank_count(request, model):
    folder = request.getfixturevalue(model)
    run = functools.partial(generate, folder, prompt="The tide rises", max_tokens=8, **SAMPLING)
    expected = run(ranks=1)
    for ranks in (2, 3, 5, 7):
        assert run(ranks=ranks) == expected, ranks
