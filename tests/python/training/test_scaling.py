"""`scaling`: what it runs, the figures that it derives, and how separate jobs come together."""

import csv
import json
import math
import shutil
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

from program import SHARDLM, flags, run
from small_runs import ROW_LENGTH, contents_of, write_model


def scaling(*arguments, status=0, outside=None, **values):
    launcher = [shutil.which("mpiexec"), "-n", outside] if outside else []
    program, *rest = [*launcher, SHARDLM, "scaling", *flags(**values), *arguments]
    result = run(*rest, program=program)
    assert result.returncode == status, result.stderr
    return result


def cells_of(folder):
    with (folder / "results.csv").open(newline="") as file:
        return {(row["strategy"], int(row["ranks"])): row for row in csv.DictReader(file)}


def tokens_in_a_step(cell):
    return round(float(cell["step_s"]) * float(cell["tokens_per_s"]))


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


@pytest.fixture
def job(small_run):
    return {
        "model": small_run.model,
        "output": small_run.output,
        "from_scratch": True,
        "batch_size": 4,
        "max_length": 16,
        "steps": 3,
        "warm_up": 1,
    }


def write_study(folder, cells, **changes):
    """Each of `cells` is a strategy, a rank count, and its tokens/s or its error."""
    results = []
    for strategy, ranks, outcome in cells:
        cell = {"strategy": strategy, "ranks": ranks}
        if isinstance(outcome, str):
            results.append(cell | {"error": outcome})
            continue
        figures = {"step_s": 1000 / outcome, "tokens_per_s": outcome, "communication_share": 0.25}
        machines = {"processor": "avx2", "hosts": 1, "shares_cores": False}
        results.append(cell | figures | machines | {"peak_rss_mb": [*range(100, 100 + ranks)]})
    study = {"format": 1, "model": "m", "weak": False, "threads": 3, "job": {"precision": "f32"}}
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps(study | {"results": results} | changes))
    return folder


def test_each_strategy_and_rank_count_runs_the_same_batch(job, small_run):
    result = scaling(
        **job, data=small_run.data, strategies="ddp,fsdp", rank_counts="1,2", json=True
    )
    cells = cells_of(job["output"])
    assert list(cells) == [("ddp", 1), ("ddp", 2), ("fsdp", 1), ("fsdp", 2)]
    assert {tokens_in_a_step(cell) for cell in cells.values()} == {4 * ROW_LENGTH}
    assert [len(cell["peak_rss_mb"]) for cell in json.loads(result.stdout)["results"]] == [1, 2] * 2
    assert float(cells["fsdp", 2]["communication_share"]) > 0
    assert {path.name for path in job["output"].iterdir()} == {
        "report.html",
        "results.csv",
        "results.json",
    }


def test_separate_jobs_add_to_one_weak_study_and_repeat_nothing(job):
    job |= {"weak": True, "strategies": "zero1,fsdp"}
    scaling(**job, outside=2)
    first = cells_of(job["output"])
    assert "keeping 2" in scaling(**job, rank_counts="1,2").stderr
    cells = cells_of(job["output"])
    assert [tokens_in_a_step(cell) for cell in cells.values()] == [64, 128] * 2
    assert all(cells[key]["step_s"] == cell["step_s"] for key, cell in first.items())


def test_a_study_of_an_earlier_version_goes_on_and_the_report_names_both(job):
    scaling(**job, strategies="ddp", rank_counts=1)
    stored = job["output"] / "results.json"
    own = json.loads(stored.read_text())["job"]["version"]
    stored.write_text(stored.read_text().replace(own, "shardlm 0.0.1"))
    first = cells_of(job["output"])["ddp", 1]
    assert "versions" not in scaling(**job, strategies="ddp", rank_counts=1).stdout

    caveat = f"The runs had unlike versions: shardlm 0.0.1; {own}."
    for strategies in ("ddp,fsdp", "zero1"):
        assert caveat in scaling(**job, strategies=strategies, rank_counts=1).stdout
    assert caveat in Page(job["output"]).text
    assert json.loads(stored.read_text())["job"]["version"] == f"shardlm 0.0.1; {own}"
    cells = cells_of(job["output"])
    assert (len(cells), cells["ddp", 1]) == (3, first)


def test_an_unlike_job_replaces_a_study_only_when_asked(job):
    job |= {"strategies": "ddp", "rank_counts": 1}
    scaling(**job)
    before = contents_of(job["output"])
    assert "precision: 'f32' against 'bf16'" in scaling(**job, precision="bf16", status=2).stderr
    scaling(**job, data="missing.jsonl", overwrite=True, status=2)
    misspelt = {"from_scratch": False, "lora_rank": 2, "lora_targets": "qproj"}
    assert "qproj" in scaling(**job | misspelt, overwrite=True, status=2).stderr
    # The model's folder has no weights, which only a run finds out.
    for outside in (None, 2):
        failed = scaling(**job | {"from_scratch": False}, overwrite=True, outside=outside, status=2)
        assert "every run failed" in failed.stderr
    assert contents_of(job["output"]) == before
    scaling(**job, precision="bf16", overwrite=True)
    assert "bf16" in Page(job["output"]).text
    scaling(**job | {"strategies": "zero1,fsdp"}, overwrite=True)
    assert list(cells_of(job["output"])) == [("zero1", 1), ("fsdp", 1)]
    scaling(**job | {"strategies": "ddp,zero2"}, overwrite=True, outside=2)
    assert list(cells_of(job["output"])) == [("ddp", 2), ("zero2", 2)]


@pytest.mark.parametrize("outside", [None, 2])
def test_runs_that_do_not_fit_are_all_tried_and_recorded(job, tmp_path, outside):
    huge = write_model(
        tmp_path / "huge", hidden_size=2**16, intermediate_size=2**20, num_attention_heads=512
    )
    values = job | {"model": huge, "strategies": "ddp,fsdp", "rank_counts": 2}
    assert "every run failed" in scaling(**values, outside=outside, status=2).stderr
    errors = [cell["error"] for cell in cells_of(job["output"]).values()]
    assert len(errors) == 2
    assert all("not enough memory" in error for error in errors)
    assert "No run finished" in Page(job["output"]).text
    # Failures alone do not hold on to the folder.
    scaling(**job, strategies="ddp", rank_counts=1)
    assert list(cells_of(job["output"])) == [("ddp", 1)]


def test_a_rank_count_that_cannot_start_does_not_fail_the_study(job):
    command = [SHARDLM, "scaling", *flags(**job, strategies="ddp", rank_counts="1,1024")]
    result = run("-c", 'ulimit -v 8000000 && exec "$@"', "sh", *command, program="sh")
    assert result.returncode == 0, result.stderr
    cells = cells_of(job["output"])
    assert float(cells["ddp", 1]["speed_up"]) == 1
    assert "not enough memory for 1024 ranks" in cells["ddp", 1024]["error"]
    assert "memory limits it: the run on 1024 ranks did not fit" in result.stdout


def test_figures_are_against_each_strategys_smallest_run_that_fits(tmp_path):
    small = write_study(
        tmp_path / "a", [("ddp", 1, "too large"), ("ddp", 2, "lost"), ("fsdp", 1, 50)]
    )
    large = write_study(tmp_path / "b", [("ddp", 8, 300), ("ddp", 2, 100), ("fsdp", 8, 250)])
    output = tmp_path / "both"
    printed = scaling("--merge", small, "--merge", large / "results.json", output=output).stdout
    assert "ddp on 1 rank: failed: too large" in printed
    cells = cells_of(output)
    names = [
        "speed_up",
        "efficiency",
        "baseline_ranks",
        "peak_rss_mb",
        "core_hours_per_million_tokens",
    ]
    assert [float(cells["ddp", 8][name]) for name in names] == pytest.approx(
        [3, 0.75, 2, 107, 24 * 1e6 / 300 / 3600]
    )
    assert float(cells["fsdp", 8]["efficiency"]) == 5 / 8

    page = Page(output)
    assert len(page.all("figure")) == 6
    assert len(page.all("polyline")) == 6 * 2
    # The speed-up of fsdp, 5, is drawn above that of ddp, 3, on a logarithmic scale.
    ddp, fsdp = (
        [float(point.split(",")[1]) for point in line["points"].split()]
        for line in page.all("polyline")[2:4]
    )
    assert (fsdp[0] - fsdp[1]) / (ddp[0] - ddp[1]) == pytest.approx(math.log(5, 3), rel=0.01)


def test_each_report_opens_with_the_finding_of_all_that_was_merged(job, tmp_path):
    # A job's own description, which the finding takes the batch from.
    scaling(**job, strategies="ddp", rank_counts=1)
    described = json.loads((job["output"] / "results.json").read_text())["job"]
    small = write_study(tmp_path / "a", [("ddp", 2, 200), ("fsdp", 4, 390)], job=described)
    large = write_study(tmp_path / "b", [("fsdp", 8, 351)], job=described)
    output = tmp_path / "both"
    text = (
        "Use fsdp on 4 ranks (390 tokens/s); the batch limits it: on 8 ranks it is 10% slower, "
        "and has 4 rows to divide among 8 ranks."
    )
    printed = scaling("--merge", small, "--merge", large, output=output).stdout
    assert printed.startswith(f"{text}\n\nstrategy")
    assert Page(output).text.index(text) < Page(output).text.index("Strong scaling")
    assert "finding" not in json.loads((output / "results.json").read_text())

    saved = tmp_path / "printed.json"
    saved.write_text(scaling(merge=output, output=output, json=True).stdout)
    finding = {"strategy": "fsdp", "ranks": 4, "limit": "batch", "text": text}
    assert json.loads(saved.read_text())["finding"] == finding
    assert scaling(merge=saved, output=tmp_path / "again").stdout.startswith(text)


def test_the_page_stands_alone_and_users_text_stays_text(tmp_path):
    name, error = '</title><script src="x">&amp;', '=1+1,"<img src=x>"'
    study = write_study(
        tmp_path / "a", [("ddp", 1, 10), ("ddp", 2, error)], model=name, job={name: name}
    )
    scaling(merge=study, output=study)
    page = Page(study)
    assert page.text.count(name) == 4
    assert error in page.text
    assert not any(
        "src" in attributes or tag in ("script", "link") for tag, attributes in page.elements
    )
    (link,) = page.all("a")
    assert (
        unquote(link["href"])
        == "data:text/csv;charset=utf-8," + (study / "results.csv").read_text()
    )
    assert cells_of(study)["ddp", 2]["error"] == "'" + error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "Use a newer one"),
        ({"job": {"precision": "f32", "more": "on"}}, "more: 'unset' against 'on'"),
        ({"results": [{"strategy": "ddp", "ranks": 0}]}, "ranks"),
        ({"results": [{"strategy": "ddp", "ranks": 1, "peak_rss_mb": ["a"]}]}, "peak_rss_mb"),
    ],
)
def test_results_that_cannot_be_merged_are_refused(tmp_path, changes, cause):
    good = write_study(tmp_path / "good", [("ddp", 1, 10)])
    other = write_study(tmp_path / "other", [("ddp", 2, 10)], **changes)
    message = scaling("--merge", good, "--merge", other, output=tmp_path / "out", status=2).stderr
    assert str(other) in message
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_someone_elses_report_is_left_alone(job):
    job["output"].mkdir()
    (job["output"] / "report.html").write_text("mine")
    assert "--overwrite" in scaling(**job, status=2).stderr
    assert list(contents_of(job["output"]).values()) == [b"mine"]
