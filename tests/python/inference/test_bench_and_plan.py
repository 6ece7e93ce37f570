"""The reports of bench and plan. No test looks at a speed."""

import csv
import json
import shutil

import pytest

from program import flags, report, run
from small_runs import write_model
from tiny_models import edit_json

SHORT = {"input_length": 20, "output_length": 4, "warm_up": 0, "iterations": 2}


@pytest.fixture
def config_alone(tiny_model, tmp_path):
    folder = tmp_path / "=shape, one"
    folder.mkdir()
    shutil.copy(tiny_model("llama") / "config.json", folder)
    return folder


def test_bench_reports_each_batch_size_on_each_rank_count(config_alone):
    bench = report(
        "bench",
        model=config_alone,
        random_weights=True,
        batch_sizes=[1, 70],
        rank_counts=[1, 3],
        **SHORT,
    )
    assert bench["version"] in run("--version").stdout
    results = bench["results"]
    assert [(row["ranks"], row["batch_size"]) for row in results] == [
        (1, 1),
        (1, 70),
        (3, 1),
        (3, 70),
    ]
    for row in results:
        prompt_tokens = row["context_tokens_per_s"] * row["first_token_ms"] / 1000
        assert prompt_tokens == pytest.approx(20 * row["batch_size"])
        assert 0 < row["token_median_ms"] <= row["token_p95_ms"]
        assert len(row["peak_rss_mb"]) == len(row["cores"]) == len(row["threads"]) == row["ranks"]
        assert (0 < row["generate_communication_share"] < 1) == (row["ranks"] > 1)


def test_bench_prints_a_table_or_csv(config_alone, monkeypatch):
    monkeypatch.chdir(config_alone.parent)
    arguments = flags(
        model=config_alone.name, random_weights=True, batch_sizes=[1, 2], ranks=2, **SHORT
    )
    table = run("bench", *arguments).stdout.split("\n\n")[1].splitlines()
    assert [line.split()[:2] for line in table] == [["ranks", "batch"], ["2", "1"], ["2", "2"]]

    rows = list(csv.DictReader(run("bench", *arguments, "--csv").stdout.splitlines()))
    assert [row["batch_size"] for row in rows] == ["1", "2"]
    assert rows[0]["model"] == "'=shape, one"
    assert len(rows[0]["peak_rss_mb"].split()) == 2


def test_bench_flags_win_over_the_input_config(tiny_model, tmp_path):
    path = tmp_path / "input.json"
    path.write_text(json.dumps(SHORT | {"batch_sizes": [2, 3]}))
    bench = report("bench", model=tiny_model("gpt2"), input_length=9, input_config=path, ranks=2)
    assert (bench["input_length"], bench["output_length"]) == (9, 4)
    assert [row["batch_size"] for row in bench["results"]] == [2, 3]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"batch_size": 1}, "unknown key batch_size"),
        ({"batch_sizes": []}, "batch_sizes"),
        ({"output_length": 1}, "output_length"),
        ({"input_length": 600}, "context of 512"),
    ],
)
def test_bench_refuses_a_bad_input_config(tiny_model, tmp_path, config, words):
    path = tmp_path / "input.json"
    path.write_text(json.dumps(config))
    result = run("bench", *flags(model=tiny_model("gpt2"), input_config=path))
    assert result.returncode == 2
    assert words in result.stderr


def test_plan_deals_out_every_head_and_row_once(config_alone):
    ranks = report("plan", model=config_alone, split=[2, 1, 1])["ranks"]
    for key, total in [("query_heads", 9), ("mlp_rows", 100), ("vocabulary_rows", 211)]:
        assert [item for rank in ranks for item in range(*rank[key])] == list(range(total))
    assert [rank["query_heads"] for rank in ranks] == [[0, 5], [5, 7], [7, 9]]
    assert [rank["kv_heads"] for rank in ranks] == [[0, 2], [1, 3], [2, 3]]


def test_plan_counts_what_the_checkpoint_holds(smollm2):
    plan = report("plan", model=smollm2)
    file_mb = (smollm2 / "model.safetensors").stat().st_size / 2**20
    assert (plan["parameters"], plan["weights"]) == (134_515_008, "bf16")
    assert plan["ranks"][0]["weights_mb"] == pytest.approx(file_mb, rel=0.002)
    assert "total MiB" in run("plan", "--model", smollm2).stdout


def test_plan_goes_by_the_weights_own_type_when_they_are_there(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    edit_json(model / "config.json", dtype="bfloat16")
    assert report("plan", model=model)["weights"] == "f32"
    (model / "model.safetensors").unlink()
    assert report("plan", model=model)["weights"] == "bf16"


def test_plan_deals_out_the_layers_to_the_stages(tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=4)
    ranks = report("plan", model=model, split=[2, 1, 0.01, 0.01, 0.5, 0.5], stages=3)["ranks"]
    assert [rank["stage"] for rank in ranks] == [0, 0, 1, 1, 2, 2]
    assert [rank["layers"] for rank in ranks[::2]] == [[0, 3], [3, 3], [3, 4]]
    assert [len(range(*rank["mlp_rows"])) for rank in ranks] == [32, 16, 0, 0, 32, 16]
    assert sum(len(range(*rank["vocabulary_rows"])) for rank in ranks[:2]) == 64
    assert all(rank["vocabulary_rows"] == [0, 0] for rank in ranks[2:])


def test_plan_estimates_each_cut_and_advises_one_host_over_a_dreadful_link(config_alone):
    link = {"latency": 1e4, "bandwidth": 1e-4}
    plan = report("plan", model=config_alone, estimate=True, ranks=2, threads=1, **link)
    cuts = plan["estimate"]["cuts"]
    assert [(cut["hosts"], cut["stages"]) for cut in cuts] == [(1, 1), (2, 1), (2, 2)]
    assert [cut["recommended"] for cut in cuts] == [True, False, False]
    assert cuts[1]["host_mb"] == max(rank["total_mb"] for rank in plan["ranks"])
    # A token crosses the link twice.
    assert cuts[2]["generate_tokens_per_s"] == pytest.approx(1 / 20, rel=0.01)


def test_plan_labels_its_estimate_and_says_when_nothing_fits(tmp_path):
    model = write_model(tmp_path / "model", hidden_size=2**17, intermediate_size=2**20, head_dim=64)
    lines = run("plan", *flags(model=model, estimate=True, ranks=2)).stdout.splitlines()
    assert lines[2].startswith("An estimate, not a measurement")
    assert [line.split()[-1] for line in lines[-5:-2]] == ["no"] * 3
    assert "does not fit" in lines[-1]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"latency": 1}, "--latency needs --estimate"),
        ({"estimate": True, "strategy": "ddp"}, "for inference on CPUs"),
        ({"estimate": True, "split": [2, 1]}, "like hosts"),
        ({"estimate": True, "input_length": 10**6}, "past the model's context"),
        ({"estimate": True, "threads": 1024}, "cannot be timed"),
        ({"ranks": 2, "split": "auto"}, "shardlm doctor"),
        ({"ranks": 2, "stages": 2, "strategy": "ddp"}, "--stages is for inference"),
    ],
)
def test_plan_refuses_what_it_cannot_tell(config_alone, values, words):
    result = run("plan", *flags(model=config_alone, **values))
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
