"""The benchmarks of inference on CPUs, against programs that stand in for the peers."""

import json
import sys
from xml.etree import ElementTree

import cached_start
import compare
import gguf
import gguf_files
import numpy
import peers
import pytest
import quality
import ratios
import torch
from engines import Rates, Workload
from shapes import SHAPES, cut_to, llama, sizes_of
from transformers import AutoConfig, AutoModelForCausalLM

import llama_cpp
from gguf_models import mxfp4_tensors
from program import BIN, SHARDLM
from test_reference import load, logits_of

SMALL = {"vocab_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL_GEMMA = SMALL | {"hidden_size": 256, "intermediate_size": 64}
SMALL_GEMMA |= {"head_dim": 64, "global_head_dim": 128}
TINY_SHAPES = {
    "llama": llama(256, 64, 2, **SMALL),
    "qwen3": SHAPES["Qwen3-0.6B"] | SMALL | {"hidden_size": 64, "num_hidden_layers": 1},
    "gpt2": SHAPES["GPT-2"] | {"vocab_size": 96, "n_embd": 256, "n_head": 4, "n_layer": 1},
    "mixture": SHAPES["Qwen3-30B-A3B"]
    | SMALL
    | {"hidden_size": 256, "num_hidden_layers": 2, "num_experts": 16, "moe_intermediate_size": 32},
    "gpt-oss": SHAPES["gpt-oss-20b"]
    | SMALL
    | {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2},
    "hybrid": SHAPES["Qwen3.5-0.8B"]
    | SMALL
    | {"hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 64}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "gemma-small": cut_to("gemma-4-E4B", 12)[1]
    | SMALL_GEMMA
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 96},
    "gemma-dense": cut_to("gemma-4-12B", 6)[1] | SMALL_GEMMA,
    "gemma-mixture": cut_to("gemma-4-26B-A4B", 6)[1]
    | SMALL_GEMMA
    | {"num_experts": 16, "moe_intermediate_size": 32},
}

# Its first run is slow, as a warm-up is, and -rtr speeds up prompts alone.
BATCHED_BENCH = """
import sys
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
assert open(flags["-m"], "rb").read(4) == b"GGUF"
for run, length in enumerate(flags["-npp"].split(",")):
    for size in map(int, flags["-npl"].split(",")):
        assert size * (int(length) + int(flags["-ntg"])) <= int(flags["-c"])
        prompt = PROMPT * (3 if "-rtr" in sys.argv else 1) if run else 1
        print(f"| {length} | 8 | {size} | 9 | 0.1 | {prompt} | 0.1 | {GENERATION * size} | 1 | 1 |")
"""

# Its first samples are slow too, and it logs between its results.
LLAMA_BENCH = """
import json, sys
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
assert (flags["-p"], flags["-n"], flags["-gp"]) == ("16", "0", "16,4")
for rate in (PROMPT, GENERATION):
    print("timings [ms]")
    print(json.dumps({"samples_ts": [1] + [rate] * (int(flags["-r"]) - 1)}))
"""


def mock_peer(folder, prompt, generation):
    folder.mkdir()
    for name, source in {"llama-batched-bench": BATCHED_BENCH, "llama-bench": LLAMA_BENCH}.items():
        program = folder / name
        program.write_text(
            f"#!{sys.executable}\nPROMPT, GENERATION = {prompt}, {generation}{source}"
        )
        program.chmod(0o755)
    return folder


def test_each_row_is_against_the_peer_that_is_best_at_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "tiny", TINY_SHAPES["llama"])
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    monkeypatch.setattr(compare, "physical_cores", lambda: [0, 1])
    # compare.py sets these, which must not reach other tests.
    for name in ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("limits.READ_BYTES", 2**24)
    arguments = [
        *("--program", SHARDLM, "--cache", tmp_path / "cache", "--rounds", 1),
        *("--shapes", "tiny", "--formats", "bf16", "--input-length", 16),
        *("--works", "single", "batches", "ranks", "start"),
        *("--llama", mock_peer(tmp_path / "llama", prompt=200, generation=50)),
        *("--ik", mock_peer(tmp_path / "ik", prompt=100, generation=40)),
        *("--chart", tmp_path / "chart.svg", "--json", tmp_path / "timings.json"),
    ]
    monkeypatch.setattr("sys.argv", ["compare.py", *map(str, arguments)])
    compare.main()

    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| tiny" in line]
    table = {cells[3].strip(): [cell.strip() for cell in cells[4:]] for cells in lines}
    assert len(table) == 8
    _, theirs, which, ratio, *_ = table["prompt of 16"]
    assert (theirs, "-rtr" in which) == ("300.0", True)
    _, theirs, which, _, share, _ = table["generation, 4 sequences"]
    assert (theirs, which.split()[0], share.split()[-1]) == ("200.0", "llama.cpp", "bandwidth")
    [ours] = json.loads((tmp_path / "timings.json").read_text())["rows"][0]["by_engine"]["shardlm"]
    assert ratio.startswith(f"{ours / 300:.2f} ")
    texts = {each.text for each in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {f"tiny, bf16: {work}" for work in table} <= texts


def test_ik_times_a_mixture_on_the_program_that_varies_its_tokens(tmp_path):
    folder = mock_peer(tmp_path / "ik", prompt=100, generation=40)
    (folder / "llama-batched-bench").unlink()
    workload = Workload(16, 5, warm_up=1, iterations=1)
    peer, *_ = peers.peers_for({peers.IK: folder}, workload, all_settings=False, is_mixture=True)
    assert peer.time(tmp_path / "model.gguf", workload, [1], 2) == [Rates(100, 40)]
    with pytest.raises(SystemExit, match="one sequence only"):
        peer.time(tmp_path / "model.gguf", workload, [4], 2)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("Qwen3-30B-A3B", 30.5, 3.0),
        ("Qwen3.5-0.8B", 0.8, 0.8),
        ("gemma-4-E4B", 7.5, 4.6),
        ("gemma-4-12B", 11.9, 11.9),
        ("gemma-4-26B-A4B", 25.2, 3.8),
    ],
)
def test_a_shape_is_as_large_as_its_name_says(name, billions, active):
    sizes = sizes_of(SHAPES[name])
    assert round((sizes.multiplied_weights + sizes.idle_weights) / 1e9, 1) == billions
    assert round(sizes.multiplied_weights / 1e9, 1) == active


def test_mixtures_lose_layers_and_their_names_say_so():
    name, config = cut_to("Qwen3-30B-A3B", 3)
    assert (name, sizes_of(config).layers) == ("Qwen3-30B-A3B-3-layers", 3)
    for name, layers in [("Qwen3-30B-A3B", 99), ("Qwen3.5-0.8B", 3)]:
        assert cut_to(name, layers) == (name, SHAPES[name])


@pytest.mark.parametrize(
    ("name", "asked", "kept", "shared"),
    [("gemma-4-12B", 1, 6, 0), ("gemma-4-26B-A4B", 13, 12, 0), ("gemma-4-E4B", 8, 12, 6)],
)
def test_gemma_4_keeps_whole_groups_of_layers(name, asked, kept, shared):
    cut, config = cut_to(name, asked)
    assert cut == f"{name}-{kept}-layers"
    assert (config["num_hidden_layers"], config["num_kv_shared_layers"]) == (kept, shared)


@pytest.mark.parametrize("name", ["gemma-small", "gemma-dense", "gemma-mixture"])
def test_llama_cpp_takes_a_random_gemma_4(name, tmp_path):
    path = gguf_files.random_file(tmp_path, name, TINY_SHAPES[name], "q4")
    work = ("-p", 16, "-n", 0, "-r", 1, "-t", 1, "-o", "json")
    [result] = json.loads(llama_cpp.call("llama-bench", "-m", path, *work))
    assert result["model_type"].startswith("gemma4")


def test_a_ratio_pairs_the_timings_of_one_round():
    timings = {"shardlm": [2, 8, 3], "steady": [1, 4, 3], "lucky once": [9, 1, 1]}
    assert ratios.Row("", "", "", by_engine=timings).ratios() == [2, 2, 1]
    assert ratios.Row("", "", "", "s", by_engine=timings).ratios() == [4.5, 1 / 8, 1 / 3]


def test_the_quoted_ratio_is_that_of_the_medians():
    timings = {"shardlm": [2, 8, 3], "peer": [1, 4, 3]}
    assert ratios.Row("", "", "", by_engine=timings).ratio() == 1


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
@pytest.mark.parametrize(
    ("name", "may_join"), [*((name, False) for name in TINY_SHAPES), ("hybrid", True)]
)
def test_a_random_file_has_the_models_size_and_lifelike_weights(name, may_join, weights, tmp_path):
    config, sizes = TINY_SHAPES[name], sizes_of(TINY_SHAPES[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    path = gguf_files.random_file(tmp_path, name, config, weights, may_join)
    stacks = mxfp4_tensors(path)
    assert len(stacks) == (6 if name == "gpt-oss" and weights != "bf16" else 0)
    if stacks:
        path = llama_cpp.quantize(path, tmp_path / "wide.gguf", "BF16", "--allow-requantize")
    tensors = gguf.GGUFReader(path).tensors
    buffers = ("rope_freqs.weight", "layer_output_scale.weight")
    learned = [tensor for tensor in tensors if not tensor.name.endswith(buffers)]
    assert sum(tensor.n_elements for tensor in learned) == model.num_parameters()
    assert any("attn_qkv_gate" in tensor.name for tensor in tensors) == may_join
    f32 = gguf.GGMLQuantizationType.F32
    matrices = [each for each in tensors if each.tensor_type != f32 or "inp.weight" in each.name]
    for matrix in matrices:
        is_enlarged = sizes.experts and matrix.name == "token_embd.weight"
        gain = gguf_files.MIXTURE_EMBEDDING_GAIN if is_enlarged else 1
        assert 0.015 < gguf.dequantize(matrix.data, matrix.tensor_type).std() / gain < 0.025
    stored = sizes.multiplied_weights + sizes.idle_weights
    assert sum(matrix.n_elements for matrix in matrices) == stored


def test_cached_starts_are_timed_both_ways_and_leave_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "tiny", TINY_SHAPES["mixture"])
    arguments = ["--program", SHARDLM, "--scratch", tmp_path, "--shape", "tiny", "--rounds", 1]
    monkeypatch.setattr("sys.argv", ["cached_start.py", *map(str, arguments)])
    cached_start.main()
    rows = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == ["In the page cache", "Evicted"]
    assert not any(tmp_path.iterdir())


def test_a_start_that_writes_its_cache_again_is_refused(tmp_path):
    grow = "import sys; open(sys.argv[-1] + '/weights', 'a').write('x'); print()"
    with pytest.raises(SystemExit, match="wrote its cache again"):
        cached_start.compare_starts([sys.executable, "-c", grow], tmp_path, rounds=1)


def test_quality_scores_saved_predictions_as_pytorch_does(tiny_model, tmp_path):
    folder = tiny_model("llama")
    model = load(folder)
    vocabulary = model.config.vocab_size
    ids = numpy.random.default_rng(1).integers(vocabulary, size=quality.WINDOW, dtype=numpy.int32)
    ours = logits_of(model, ids.tolist())[quality.FIRST_SCORED : -1].log_softmax(-1)
    saved = (ours / 2).log_softmax(-1)
    with (tmp_path / "predictions").open("wb") as file:
        file.write(b"_logits_" + numpy.int32([quality.WINDOW, vocabulary, 1, *ids]).tobytes())
        for row in saved.numpy():
            scale = numpy.ptp(row) / 65535
            steps = numpy.pad(((row - row.min()) / scale).round(), (0, vocabulary % 2))
            file.write(numpy.float32([scale, row.min()]).tobytes() + steps.astype("u2").tobytes())

    score = quality.score_shardlm(BIN / "infer_tool", folder, "f32", tmp_path / "predictions", None)
    targets = torch.tensor(ids[quality.FIRST_SCORED + 1 :]).long()
    perplexity = torch.nn.functional.nll_loss(ours, targets).exp()
    divergence = torch.nn.functional.kl_div(ours, saved, reduction="batchmean", log_target=True)
    assert score == pytest.approx((perplexity.item(), divergence.item()), rel=1e-3)
