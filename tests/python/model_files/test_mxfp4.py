"""gpt-oss as it is published: its experts are in MXFP4, and stay in it."""

import json
import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny_configs
import tiny_models
import tiny_variants
from gguf_folders import add_tokenizer, export
from gguf_models import dequantized, mxfp4_tensors, rewrite, tensors_of
from program import flags, generate, report, run, write_json_lines
from test_checkpoint_forms import OPTIONS, PROMPT, WEIGHTS, assert_runs_like, load, refusal
from test_reference import logits_of
from tiny_models import edit_json, edit_tensors
from training_reference import unequal_rows

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model with random blocks, and the same with the values that transformers makes of them."""
    config = tiny_configs.gpt_oss(hidden_size=96, intermediate_size=160, vocab_size=416)
    root, generator, blocks = tmp_path_factory.mktemp("m"), torch.Generator().manual_seed(0), {}

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def widen(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors[name].shape
            top = 125 if name.endswith("up_proj") else 121
            codes = blocks[name + "_blocks"] = draw(0, 256, experts, rows, columns // 32, 16)
            scales = blocks[name + "_scales"] = draw(top - 3, top, experts, rows, columns // 32)
            tensors[name] = convert_moe_packed_tensors(codes, scales)
        return tensors

    variant = tiny_variants.Variant(config, torch.bfloat16, verbatim=True, edit_tensors=widen)
    wide = tiny_models.save(variant, root / "wide")
    packed = shutil.copytree(wide, root / "packed")
    edit_tensors(packed, lambda old: {n: old[n] for n in old if not n.endswith("_proj")} | blocks)
    edit_json(packed / "config.json", **MXFP4)
    return packed, wide


def test_widened_experts_have_the_values_that_transformers_gives_them(folders):
    packed, wide = folders
    assert_runs_like(load(wide), packed, ranks=2)


@pytest.mark.parametrize("weights", [None, "q8"])
def test_kept_experts_lose_little_and_have_the_same_bits_on_any_ranks(folders, weights):
    packed, wide = folders
    options = OPTIONS | {"max_tokens": 200, "temperature": 1, "seed": 0}
    [reply] = generate(packed, weights=weights, **options)
    assert generate(packed, weights=weights, ranks=3, **options) == [reply]
    # There they take the format of the other matrices.
    assert generate(wide, weights=weights, **options) != [reply]

    def error(reply):
        ids = reply["token_ids"]
        logprobs = logits_of(load(wide), PROMPT + ids)[len(PROMPT) - 1 : -1].log_softmax(-1)
        return (logprobs[range(len(ids)), ids] - torch.tensor(reply["logprobs"])).abs().median()

    # q8 rounds the inputs to as many bits, and the weights too.
    assert error(reply) < 1.25 * error(*generate(wide, weights="q8", **options))


def test_an_adapter_trains_on_the_kept_experts_and_merges_into_plain_ones(folders, tmp_path):
    packed, wide = folders
    data = write_json_lines(tmp_path / "rows.jsonl", unequal_rows(longest=20))
    losses = []
    for model in (packed, wide):
        output = tmp_path / model.name
        values = {"lora_rank": 2, "steps": 3, "lr": 1e-2}
        result = run("train", *flags(model=model, data=data, output=output, **values))
        assert result.returncode == 0, result.stderr
        assert ("in its own types" in result.stderr) == (model == packed)
        lines = (output / "metrics.jsonl").read_text().splitlines()
        losses.append([json.loads(line)["loss"] for line in lines])
    assert losses[0] == pytest.approx(losses[1], rel=0.01)

    adapter, merged = tmp_path / packed.name, tmp_path / "merged"
    result = run("merge", *flags(model=packed, adapter=adapter, output=merged))
    assert result.returncode == 0, result.stderr
    assert load_file(merged / WEIGHTS).keys() == load_file(wide / WEIGHTS).keys()
    assert "quantization_config" not in (merged / "config.json").read_text()


@pytest.fixture(scope="module")
def exportable(folders, tmp_path_factory):
    return add_tokenizer("gpt_oss", shutil.copytree(folders[0], tmp_path_factory.mktemp("e") / "m"))


@pytest.mark.parametrize("kind", [None, "q4_k_m"])
def test_an_export_keeps_the_experts_and_their_values(kind, exportable, tmp_path):
    exact = export(tmp_path / "exact.gguf", model=exportable, type="f32")
    file = export(tmp_path / "model.gguf", model=exportable, type=kind)
    expected, theirs = tensors_of(exact), dequantized(file)
    experts = [name for name in expected if name.endswith("_exps.weight")]
    assert (mxfp4_tensors(exact), mxfp4_tensors(file), len(experts)) == ([], experts, 9)
    for name in experts:
        assert numpy.array_equal(theirs[name], expected[name]), name


def test_an_export_of_a_file_copies_blocks_of_every_scale(exportable, tmp_path):
    name = "blk.0.ffn_down_exps.weight"
    blocks = numpy.random.default_rng(0).integers(0, 256, (5 * 96 * 5, 17), numpy.uint8)
    blocks[:256, 0] = range(256)
    file = export(tmp_path / "model.gguf", model=exportable, type="f32")
    other = rewrite(file, tmp_path / "other.gguf", {name: (blocks, (5, 96, 160), 39)})
    again = export(tmp_path / "again.gguf", model=other)
    assert (mxfp4_tensors(again), blocks.tobytes() in again.read_bytes()) == ([name], True)


@pytest.mark.parametrize(("targets", "kept"), [("q_proj", 9), (None, 0)])
def test_an_export_widens_only_experts_that_an_adapter_changes(targets, kept, exportable, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", unequal_rows(longest=20))
    values = {"lora_rank": 2, "lora_targets": targets, "steps": 1, "output": tmp_path / "adapter"}
    result = run("train", *flags(model=exportable, data=data, **values))
    assert result.returncode == 0, result.stderr
    file = export(tmp_path / "model.gguf", adapter=tmp_path / "adapter", type="bf16")
    assert len(mxfp4_tensors(file)) == kept


@pytest.mark.parametrize("weights", [None, "q8", "bf16"])
def test_random_weights_take_as_many_bytes_as_real_ones(weights, folders, tmp_path):
    work = {"model": folders[0], "weights": weights, "input_length": 4, "output_length": 2}
    sizes = []
    for name, are_random in {"real": None, "random": True}.items():
        report("bench", random_weights=are_random, weight_cache=tmp_path / name, **work)
        sizes.append(max(file.stat().st_size for file in (tmp_path / name).iterdir()))
    assert sizes[0] == sizes[1]


def test_plan_counts_four_and_a_half_bits_for_an_experts_weight(tmp_path):
    # The class's defaults are the larger published model's sizes.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"} | MXFP4))
    result = run("plan", *flags(model=tmp_path, json=True))
    assert result.returncode == 0, result.stderr
    experts = 36 * 128 * 3 * 2880 * 2880
    others = 2 * 201088 * 2880 + 36 * 2880 * (2 * 4096 + 2 * 512)
    [rank] = json.loads(result.stdout)["ranks"]
    assert rank["weights_mb"] * 2**20 == pytest.approx(experts * 4.5 / 8 + others * 2, rel=0.005)


def test_tensors_that_do_not_fit_the_config_are_named(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(folder, lambda old: old | {name: old[name][:, :, 1:].contiguous()})
    assert f"{name} has shape [5, 96, 4], but config.json calls for [5, 96, 5]" in refusal(folder)
    edit_tensors(folder, lambda old: old | {name: old[name].float()})
    assert "MXFP4 is stored as U8" in refusal(folder)
    shutil.copy(folders[1] / WEIGHTS, folder)
    assert "lack model.layers.0.mlp.experts.gate_up_proj_blocks" in refusal(folder)
    edit_json(folder / "config.json", hidden_size=100)
    assert "blocks of 32 must divide hidden_size" in refusal(folder)
