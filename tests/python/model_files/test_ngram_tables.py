"""An n-gram table stays in its files: in each form that it has, however large, and in an export."""

import contextlib
import json
import math
import os
import shutil
import struct
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from program import BIN, flags, generate, report, run, write_json_lines
from served_models import JSON_CALL, save_with_tokenizer
from server import serve
from tiny_configs import NGRAM_EOS, ngram_qwen4
from tiny_models import edit_json, edit_tensors, prompt_ids
from training_reference import SGD, load_model, mean_loss, train_with_shardlm, unequal_rows

MODULE = "model.layers.0.ple.ple_embedding."
TABLE = MODULE + "ngram_embedding."
SHARD = TABLE + "shard_2.weight"
PROMPT = [NGRAM_EOS, 3, 4, NGRAM_EOS, NGRAM_EOS, 5, NGRAM_EOS, 6, 8, *prompt_ids(20), NGRAM_EOS]
GREEDY = {"prompt_ids": PROMPT, "temperature": 0, "max_tokens": 6, "ignore_eos": True}
SHORT = {"input_length": 64, "output_length": 4, "warm_up": 0, "iterations": 1}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen4-ngrams"), tmp_path / "model")


def reply_of(folder, **values):
    return generate(folder, weights="f32", **GREEDY, **values)[0]


@torch.inference_mode()
def assert_follows(model, reply):
    tokens = reply["token_ids"]
    logits = model(torch.tensor([PROMPT + tokens[:-1]]), use_cache=False).logits[0]
    expected = logits[len(PROMPT) - 1 :].log_softmax(-1)[range(len(tokens)), tokens]
    assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def each_shard(convert):
    return lambda tensors: {
        name: convert(tensor) if ".shard_" in name else tensor for name, tensor in tensors.items()
    }


def in_fp8(tensors):
    scales = {
        name.replace("shard_0.weight", "weight_scale"): torch.tensor([2**-6]).bfloat16()
        for name in tensors
        if ".shard_0." in name
    }
    return each_shard(lambda shard: (shard * 2**6).to(torch.float8_e4m3fn))(tensors) | scales


def as_one_tensor(tensors):
    shards = [tensors.pop(f"{TABLE}shard_{index}.weight") for index in range(11)]
    return tensors | {TABLE + "weight": torch.cat(shards)}


def without(ending):
    return lambda tensors: {
        name: each for name, each in tensors.items() if not name.endswith(ending)
    }


def changing(name, change):
    return lambda tensors: tensors | {name: change(tensors[name]).contiguous()}


@pytest.mark.parametrize(
    "edit",
    [
        dict,
        as_one_tensor,
        each_shard(torch.Tensor.half),
        each_shard(torch.Tensor.bfloat16),
        # Their products overflow, and some hashes are negative.
        changing(MODULE + "layer_multipliers", lambda values: values * 101),
    ],
    ids=["shards", "whole", "f16", "bf16", "other multipliers"],
)
def test_each_form_of_a_table_follows_transformers(folder, edit):
    edit_tensors(folder, edit)
    assert_follows(load_model(folder), reply_of(folder))


def test_the_config_stands_for_absent_buffers(folder):
    expected = reply_of(folder)
    edit_tensors(folder, without(("_multipliers", "_vocab_sizes", "_offsets")))
    assert reply_of(folder) == expected


def test_fp8_is_scaled_and_exported_in_bf16(folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain")
    rounding = each_shard(lambda shard: (shard * 2**6).to(torch.float8_e4m3fn).bfloat16() / 2**6)
    edit_tensors(plain, rounding)
    edit_tensors(folder, in_fp8)
    assert reply_of(folder) == reply_of(plain)
    assert_same_tables(trained(folder, tmp_path), plain)


def test_the_hash_has_the_text_models_eos_whatever_ends_a_reply(folder):
    expected = reply_of(folder)
    inner = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "qwen4_exp", "text_config": inner, "eos_token_id": [3, NGRAM_EOS]}
    (folder / "config.json").write_text(json.dumps(outer))
    edit_tensors(
        folder,
        lambda tensors: {
            name.replace("model.", "model.language_model."): each for name, each in tensors.items()
        },
    )
    assert reply_of(folder) == expected


@pytest.mark.parametrize(
    ("weights", "cut"),
    [("f32", {"ranks": 3, "stages": 3}), ("q4", {"ranks": 5, "stages": 2})],
)
def test_stages_and_cached_weights_change_no_bit(folder, tmp_path, weights, cut):
    values = GREEDY | {"prompt_ids": prompt_ids(300), "weights": weights}
    expected = generate(folder, **values)
    for _ in range(2):
        assert generate(folder, weight_cache=tmp_path / "cache", **values, **cut) == expected


def trained(folder, tmp_path, output="out", **values):
    data = write_json_lines(tmp_path / "rows.jsonl", unequal_rows(5, longest=20))
    train_with_shardlm(folder, data, tmp_path / output, replace(SGD, steps=3), **values)
    return tmp_path / output


def assert_same_tables(folder, other):
    ours, theirs = (load_file(each / "model.safetensors") for each in (folder, other))
    assert ours.keys() == theirs.keys()
    names = [name for name in theirs if ".ple_embedding." in name]
    assert len(names) == 2 * (11 + 3)
    for name in names:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)


def test_exports_have_the_bases_shards_in_their_own_type(folder, tmp_path):
    edit_tensors(folder, each_shard(torch.Tensor.half))
    assert_same_tables(trained(folder, tmp_path, precision="bf16"), folder)
    adapter = trained(folder, tmp_path, "adapter", lora_rank=2, weights="q8")
    result = run("merge", *flags(model=folder, adapter=adapter, output=tmp_path / "merged"))
    assert result.returncode == 0, result.stderr
    assert_same_tables(tmp_path / "merged", folder)
    assert_follows(load_model(tmp_path / "merged"), reply_of(folder, adapter=adapter))


def test_a_quantized_base_has_the_losses_of_its_rounded_weights(folder, tmp_path):
    """Not its gradients: the gate's root magnifies any rounding of a score near zero."""
    result = run(folder, "q4", tmp_path / "rounded", program=BIN / "train_tool")
    assert result.returncode == 0, result.stderr
    assert_same_tables(tmp_path / "rounded", folder)
    rows = unequal_rows(5)
    data = write_json_lines(tmp_path / "rows.jsonl", rows)
    values = {"lora_rank": 4, "weights": "q4", "strategy": "fsdp", "ranks": 2, "recompute": True}
    ours = train_with_shardlm(folder, data, tmp_path / "out", SGD, **values).metrics
    expected = mean_loss(load_model(tmp_path / "rounded"), rows).item()
    assert ours[0]["loss"] == pytest.approx(expected, rel=5e-3)
    assert ours[-1]["loss"] < ours[0]["loss"]


def test_from_scratch_the_export_has_the_table_that_training_saw(folder, tmp_path):
    (folder / "model.safetensors").unlink()
    row = {"input_ids": PROMPT}
    data = write_json_lines(tmp_path / "rows.jsonl", [row])
    # Small values would hide a wrong table.
    edit_json(folder / "config.json", initializer_range=0.2)
    recipe = replace(SGD, lr=0, steps=1)
    ours = train_with_shardlm(folder, data, tmp_path / "out", recipe, from_scratch=True)
    ids = torch.tensor([PROMPT])
    loss = load_model(tmp_path / "out")(ids, labels=ids).loss
    assert ours.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def give_a_huge_table(folder):
    """Its file is one hole. Returns its size."""
    edit_json(folder / "config.json", ngram_vocab_size_base=20_000_000)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    header, end = {}, 0
    for name, table in model.named_parameters():
        if name.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(table.chunk(11)):
                start, end = end, end + 4 * math.prod(shard.shape)
                entry = {"dtype": "F32", "shape": shard.shape, "data_offsets": [start, end]}
                header[name.replace("weight", f"shard_{index}.weight")] = entry
    text = json.dumps(header).encode()
    with (folder / "table.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    whole = folder / "model.safetensors"
    rest = {name: each for name, each in load_file(whole).items() if ".ple_embedding." not in name}
    save_file(rest, folder / "rest.safetensors")
    whole.unlink()
    files = dict.fromkeys(header, "table.safetensors") | dict.fromkeys(rest, "rest.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return end


def test_a_huge_table_takes_no_memory(folder, tmp_path):
    small = report("plan", model=folder)
    size_mb = give_a_huge_table(folder) / 2**20
    assert size_mb > 8000
    plan = report("plan", model=folder)
    assert plan["ngram_tables_mb"] == pytest.approx(size_mb, abs=0.1)
    assert (plan["ranks"], plan["parameters"]) == (small["ranks"], small["parameters"])
    assert "MiB of n-gram tables" in run("plan", "--model", folder).stdout

    cache = tmp_path / "cache"
    for values in ({"weights": "q4", "ranks": 2, "weight_cache": cache}, {"random_weights": True}):
        [result] = report("bench", model=folder, **SHORT, **values)["results"]
        assert max(result["peak_rss_mb"]) < 200
    assert 0 < sum(file.stat().st_size for file in cache.rglob("*.weights")) < 2**22
    metrics = (trained(folder, tmp_path, lora_rank=2) / "metrics.jsonl").read_text().splitlines()
    assert max(json.loads(metrics[-1])["peak_rss_mb"]) < 200


def test_a_table_that_shrinks_under_a_server_ends_it_with_an_error_and_no_signal(tmp_path):
    config = {key: value for key, value in ngram_qwen4().items() if key != "vocab_size"}
    save_with_tokenizer(tmp_path, [], JSON_CALL, **config)
    with serve(tmp_path) as server:
        os.truncate(tmp_path / "model.safetensors", 0)
        with contextlib.suppress(ConnectionError):
            server.request("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 1})
        assert server.process.wait(60) == 2
        assert "model.safetensors: can no longer be read" in server.log()


def refusal_of(command, **values):
    result = run(command, *flags(**values))
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = result.stderr.splitlines()
    return message


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (without(SHARD), f"lack {SHARD}"),
        (changing(SHARD, lambda shard: shard[1:]), f"{SHARD} has shape [58, 9], but"),
        (changing(SHARD, lambda shard: shard[:, 1:]), "calls for [59, 9]"),
        (changing(SHARD, torch.Tensor.half), "type F16, but the table's first shard has F32"),
        (each_shard(torch.Tensor.int), "type I32, but an n-gram table must be"),
        (each_shard(lambda shard: shard.to(torch.float8_e4m3fn)), f"lack {TABLE}weight_scale"),
        (lambda all: all | {TABLE + "shard_11.weight": torch.ones(1, 9)}, "no such weight"),
        (changing(MODULE + "layer_multipliers", torch.Tensor.float), "must be I64"),
        (changing(MODULE + "layer_multipliers", lambda values: values[1:]), "calls for [3]"),
        (changing(MODULE + "ngram_heads_offsets", lambda values: values * 2), "178 for head 1"),
        (changing(MODULE + "ngram_heads_vocab_sizes", lambda values: values + 1), "calls for 89"),
    ],
)
def test_a_damaged_table_is_refused(folder, edit, words):
    edit_tensors(folder, edit)
    assert words in refusal_of("generate", model=folder, **GREEDY)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ple_layer_ids": [0]}, "count from 1 to 3"),
        ({"ple_layer_ids": [2]}, "layer 2, counted from 1, is not of linear_attention"),
        ({"ple_embed_dim": 55}, "6 heads do not divide"),
        ({"eos_token_id": None}, "eos_token_id must name a token"),
        ({"eos_token_id": []}, "eos_token_id must name a token"),
        ({"model_type": "qwen4_text"}, "only Qwen4's mixtures"),
    ],
)
def test_a_config_that_transformers_would_not_follow_is_refused(tmp_path, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(ngram_qwen4() | changes))
    assert words in refusal_of("plan", model=tmp_path)


def test_a_gpu_refuses_the_layer_by_name(folder):
    assert "n-gram embeddings" in refusal_of("plan", model=folder, device="cuda")
