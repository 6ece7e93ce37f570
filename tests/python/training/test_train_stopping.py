"""A held-out part, the best step's export, patience, and the summary at the end."""

import json
import os
import random
import re
import signal
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from data_support import assistant, dry_run, model_folder, user
from program import SHARDLM, write_json_lines
from small_runs import contents_of, read_json_lines

STEPS = 40


@pytest.fixture
def job(small_run):
    """Its eval loss falls while it learns which ids occur, and rises as it learns rows by heart."""
    generator = random.Random(3)
    rows = [
        {"input_ids": generator.choices(range(12), k=generator.randint(6, 14))} for _ in range(24)
    ]
    write_json_lines(small_run.data, rows)
    arguments = small_run.arguments
    usual = {"steps": STEPS, "lr": 0.02, "schedule": "constant", "batch_size": 6}
    usual |= {"eval_fraction": 0.25, "eval_every": 2}
    small_run.arguments = lambda **values: arguments(**usual | values)
    return small_run


def evaluations(job):
    losses = enumerate(job.metric("eval_loss"), start=1)
    return {step: loss for step, loss in losses if loss is not None}


def best_step(job):
    losses = evaluations(job)
    return min(losses, key=losses.get)


def export_of(job):
    return (job.output / "model.safetensors").read_bytes()


def export_after(job, steps, **values):
    output = job.output.with_name(f"after-{steps}")
    job.train(steps=steps, output=output, overwrite=True, **values)
    return (output / "model.safetensors").read_bytes()


def state_file(job):
    [path] = job.output.glob("checkpoints/save-*/state.json")
    return path


def test_a_held_out_part_is_a_seeded_share_of_whole_records(tmp_path):
    # It writes a last reply otherwise than an earlier one, so a conversation gives two rows.
    template = """{% for m in messages %}[{{ m.role }}]{{ '!' if loop.last and loop.index is even }}
    {{- m.content + eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"""
    model = model_folder(tmp_path / "model", "qwen", template)
    kinds = [
        lambda text: {"prompt": text, "chosen": " yes", "rejected": " no"},
        lambda text: {"messages": [user(text), assistant("a"), user("b"), assistant("c")]},
    ]
    generator = random.Random(1)

    def records(shown):
        rows = [str(row) for row in shown["data"]]
        return list(zip(rows[::2], rows[1::2], strict=True))

    for row_of in kinds * 4:
        count, fraction = generator.randint(2, 200), generator.choice([1e-6, 0.1, 0.37, 0.99])
        data = write_json_lines(tmp_path / "d.jsonl", [row_of(f"{n}?") for n in range(count)])
        whole = records(dry_run(model, data))
        shown = dry_run(model, data, eval_fraction=fraction, threads=1)
        held_out = records(shown["eval"])
        assert len(whole) == count
        assert len(held_out) == min(max(int(count * fraction + 0.5), 1), count - 1)
        assert held_out == [record for record in whole if record in held_out]
        assert records(shown) == [record for record in whole if record not in held_out]
        assert (
            dry_run(model, data, eval_fraction=fraction, threads=3, batch_size=3)["eval"]
            == (shown["eval"])
        )
    data = write_json_lines(data, [row_of(f"{n}?") for n in range(40)])
    one, other = (dry_run(model, data, eval_fraction=0.5, seed=seed) for seed in (1, 2))
    assert one["eval"] != other["eval"]


def test_the_choice_of_held_out_rows_never_changes(small_run):
    """Checkpoints do not list them."""
    write_json_lines(small_run.data, [{"input_ids": [0, number]} for number in range(20)])
    shown = dry_run(small_run.model, small_run.data, eval_fraction=0.2)["eval"]
    assert [row["input_ids"][1] for row in shown["data"]] == [5, 10, 13, 16]


@pytest.mark.parametrize(("ranks", "pack"), [(1, False), (3, True)])
def test_a_run_learns_as_if_the_parts_were_two_files(job, tmp_path, ranks, pack):
    values = {"steps": 6, "ranks": ranks, "pack": pack, "max_length": 40}
    job.train(**values)
    expected = job.metric("loss"), evaluations(job), export_of(job)
    shown = dry_run(job.model, job.data, eval_fraction=0.25)
    job.train(
        data=write_json_lines(tmp_path / "a.jsonl", shown["data"]),
        eval_data=write_json_lines(tmp_path / "b.jsonl", shown["eval"]["data"]),
        eval_fraction=None,
        overwrite=True,
        **values,
    )
    assert (job.metric("loss"), evaluations(job), export_of(job)) == expected


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_the_export_is_the_best_step_and_the_checkpoint_the_last(job, ranks, strategy):
    result = job.train(keep_best=True, ranks=ranks, strategy=strategy)
    best = best_step(job)
    assert 2 < best < STEPS - 10
    assert export_of(job) == export_after(job, best, ranks=ranks, strategy=strategy)
    assert state_file(job).parent.name.endswith(f"-step-{STEPS}")
    assert f"Saved the model of step {best}. Try:" in result.stdout


def test_the_best_step_and_the_patience_outlast_any_resume(job):
    values = {"keep_best": True, "patience": 3}
    summary = job.train(**values).stdout
    best, expected = best_step(job), (job.metric("loss"), evaluations(job), export_of(job))
    assert job.metric("step")[-1] == job.metric("total_steps")[-1] == best + 6 < STEPS
    assert f"Ended after step {best + 6}, as 3 evaluations brought no improvement" in summary
    for stop in (best - 2, best, best + 4, best + 6):
        job.train(steps=stop, overwrite=True, **values)
        assert job.train(resume=True, **values).stdout == summary
        assert (job.metric("loss"), evaluations(job), export_of(job)) == expected
    job.train(resume=True, keep_best=True, patience=5)
    assert (job.metric("step")[-1], export_of(job)) == (best + 10, expected[2])


def test_a_killed_run_still_ends_with_its_best_step(job):
    job.train(keep_best=True)
    best, expected = best_step(job), export_of(job)
    for step in (best - 1, best, best + 1, best + 5):
        command = [SHARDLM, *job.arguments(keep_best=True, steps=10**6, json=True)]
        job.output.rename(job.output.with_name(f"before-{step}"))
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
            for _ in range(step):
                assert process.stdout.readline()
            os.killpg(process.pid, signal.SIGKILL)
        job.train(keep_best=True, resume=True, steps=10**6, patience=8)
        assert export_of(job) == expected

    # As if killed between the best step's checkpoint and its export.
    job.train(keep_best=True, steps=best, overwrite=True)
    (job.output / "model.safetensors").write_bytes(export_after(job, best - 2))
    job.train(keep_best=True, resume=True)
    assert export_of(job) == expected


def test_a_resume_does_not_lose_the_best_step_or_mix_the_parts_unasked(job):
    job.train(keep_best=True, steps=STEPS - 2)
    before = contents_of(job.output)
    assert "Give --keep-best again" in job.refusal(resume=True)
    cause = job.refusal(resume=True, keep_best=True, eval_fraction=0.5)
    assert "--eval-fraction was (0.25) and is now (0.5)" in cause
    assert contents_of(job.output) == before

    state = json.loads(state_file(job).read_text())
    state["history"]["best_eval"]["loss"] += 1e-9
    state_file(job).write_text(json.dumps(state))
    assert "the file is damaged" in job.refusal(resume=True, keep_best=True)


def test_other_eval_data_does_not_cost_the_best_steps_export(job, tmp_path):
    held_out = write_json_lines(tmp_path / "held-out.jsonl", [{"input_ids": [3, 1, 4, 1, 5, 9]}])
    values = {"eval_fraction": None, "keep_best": True}
    job.train(eval_data=held_out, **values)
    assert best_step(job) < STEPS
    before = contents_of(job.output)
    assert "with another evaluation" in job.refusal(resume=True, eval_data=job.data, **values)
    assert contents_of(job.output) == before


def test_evaluating_on_the_training_rows_is_pointed_out(job):
    result = job.train(steps=1, eval_fraction=None, eval_data=job.data)
    assert "is also trained on" in result.stderr


def test_a_stop_does_not_wait_for_the_first_evaluation(job, tmp_path):
    many = write_json_lines(tmp_path / "many.jsonl", [{"input_ids": list(range(14))}] * 20_000)
    arguments = job.arguments(eval_fraction=None, eval_data=many, micro_batch_size=1)
    with subprocess.Popen([SHARDLM, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Evaluating on") for line in process.stderr)
        process.terminate()
        process.stderr.read()
    assert process.returncode == 0
    assert json.loads(state_file(job).read_text())["history"].get("first_eval") is None


def test_a_best_step_that_was_not_kept_or_was_of_other_rows_gives_way(job, tmp_path):
    job.train(steps=STEPS - 4)
    result = job.train(resume=True, keep_best=True)
    assert f"the weights of step {best_step(job)}, the best so far, are gone" in result.stderr
    later = min(range(STEPS - 4, STEPS + 1, 2), key=evaluations(job).get)
    assert export_of(job) == export_after(job, later)

    other = write_json_lines(tmp_path / "other.jsonl", [{"input_ids": [60, 61, 62]}])
    values = {"eval_fraction": None, "keep_best": True}
    job.train(steps=2, eval_data=job.data, overwrite=True, **values)
    result = job.train(steps=4, eval_data=other, resume=True, **values)
    assert "the evaluation has changed" in result.stderr
    assert evaluations(job)[4] > evaluations(job)[2]
    assert "Saved the model of step 4." in result.stdout


def test_a_checkpoint_of_format_1_resumes_but_has_no_part_held_out(job):
    values = {"eval_fraction": None, "eval_data": job.data}
    job.train(steps=2, **values)
    state = json.loads(state_file(job).read_text())
    del state["identity"]["--eval-fraction"]
    old = {key: state[key] for key in ("steps_done", "ranks", "identity")}
    state_file(job).write_text(json.dumps(old | {"format": 1}))
    assert "--eval-fraction was (off)" in job.refusal(resume=True)
    result = job.train(steps=4, resume=True, keep_best=True, patience=1, **values)
    assert f"Held-out loss: {evaluations(job)[2]:.4f} after step 2, " in result.stdout
    assert export_of(job) == export_after(job, 4, **values)


def test_the_summary_has_the_losses_before_and_after(job, tmp_path):
    job.train(steps=1, output=tmp_path / "base")
    summary = job.train(model=tmp_path / "base", from_scratch=False).stdout
    losses, best = job.metric("loss"), best_step(job)
    assert (
        f"Training loss: {losses[0]:.4f} at step 1, {losses[-1]:.4f} at step {STEPS}\n" in summary
    )
    assert f" before training, {evaluations(job)[STEPS]:.4f} after step {STEPS}\n" in summary
    assert f"Best step: {best}, with a held-out loss of {evaluations(job)[best]:.4f};" in summary

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    shown = dry_run(job.model, job.data, eval_fraction=0.25)["eval"]
    rows = [torch.tensor([row["input_ids"]]) for row in shown["data"]]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    [before] = re.findall(r"Held-out loss: (\S+) before", summary)
    assert float(before) == pytest.approx(total / shown["targets"], abs=1e-4)


@pytest.mark.parametrize(
    ("values", "every"),
    [
        ({"eval_fraction": 0.04, "batch_size": 1}, 4),
        ({"eval_fraction": 0.04, "batch_size": 8}, 3),
        ({"eval_fraction": 0.25, "batch_size": 1}, 12),
    ],
)
def test_by_default_a_tenth_of_the_run_or_an_epoch_lies_between_evaluations(
    small_run, values, every
):
    steps = read_json_lines(small_run.train(steps=STEPS, json=True, **values).stdout)
    evaluated = [step["step"] for step in steps if "eval_loss" in step]
    assert evaluated == [*range(every, STEPS, every), STEPS]


def test_preferences_are_held_out_as_pairs(small_run, tmp_path):
    model = model_folder(tmp_path / "talker", "qwen")
    pairs = [{"prompt": f"{number}?", "chosen": " yes", "rejected": " no"} for number in range(12)]
    write_json_lines(small_run.data, pairs)
    result = small_run.train(model=model, eval_fraction=0.25, steps=4, lr=0.01, keep_best=True)
    assert "9 pairs of 2 rows" in result.stderr
    assert "Evaluating on 3 pairs" in result.stderr
    assert "Held-out loss: 0.6931 before training" in result.stdout
    assert small_run.metric("eval_rewards/accuracies")[-1] == 1


REFUSED = [
    ({"eval_data": "other.jsonl"}, "give only one of --eval-data and --eval-fraction"),
    ({"eval_fraction": None, "eval_every": None, "keep_best": True}, "--keep-best needs --eval-d"),
    ({"eval_fraction": None, "eval_every": None, "patience": 2}, "--patience needs --eval-data"),
    ({"eval_every": 0, "patience": 2}, "--eval-every cannot be 0"),
    ({"eval_fraction": 1}, "--eval-fraction"),
    ({"patience": 0}, "--patience"),
]


@pytest.mark.parametrize(("values", "cause"), REFUSED)
def test_flags_that_cannot_work_are_refused(job, values, cause):
    assert cause in job.refusal(**values)


def test_one_row_cannot_be_split(job):
    write_json_lines(job.data, [{"input_ids": [1, 2]}, {"input_ids": [1]}])
    assert "needs at least 2 rows with targets" in job.refusal()
