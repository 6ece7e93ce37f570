"""lm-evaluation-harness scores GPT-2 through the server as it does through transformers."""

import json
import sys

import pytest

from program import run, write_json_lines
from server import serve
from small_runs import REFERENCES

# Model-written. The right ending is the first.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Tokyo"]),
    ("One, two, three,", ["four", "table", "ninety-one"]),
    ("She ordered a café au", ["lait", "naïve 🙂", "你好"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom"]),
    ("The planet with the shortest year is", ["Mercury", "the Earth", "Neptune"]),
]

# In a process of its own, to keep the references off this one's path.
EVALUATE = """
import json, sys

sys.modules["deepspeed"] = None  # transformers would import it
import lm_eval
from lm_eval.tasks import TaskManager

job = json.load(sys.stdin)
outcomes = {}
for model, arguments in job["models"].items():
    outcome = lm_eval.simple_evaluate(
        model=model,
        model_args=arguments,
        tasks=json.loads(json.dumps(job["tasks"])),
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    samples = outcome["samples"].items()
    responses = {task: [row["filtered_resps"] for row in rows] for task, rows in samples}
    outcomes[model] = {"results": outcome["results"], "responses": responses}
print(json.dumps(outcomes))
"""


def tasks_on(data_file):
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_file)}},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0}
    read = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{endings[0]}}",
    }
    write = {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[0]}}",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 5, "do_sample": False},
    }
    tasks = {"choose": choose, "read": read, "write": write}
    return [common | task | {"task": name} for name, task in tasks.items()]


def test_gpt2_scores_the_same_through_the_server_and_through_transformers(gpt2, tmp_path):
    rows = [{"question": question, "endings": endings} for question, endings in QUESTIONS]
    tasks = tasks_on(write_json_lines(tmp_path / "questions.jsonl", rows))
    environment = {
        "PYTHONPATH": str(REFERENCES),
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
    }
    with serve(gpt2, ranks=3, served_model_name="gpt2") as server:
        models = {
            "hf": {"pretrained": str(gpt2), "dtype": "float32", "device": "cpu"},
            # The tokenizer too is the server's.
            "local-completions": {
                "model": "gpt2",
                "base_url": server.url + "/v1/completions",
                "tokenizer_backend": "remote",
                "batch_size": 4,
                "max_length": 1024,
            },
        }
        job = json.dumps({"models": models, "tasks": tasks})
        done = run(
            "-c", EVALUATE, program=sys.executable, stdin=job, env=environment, timeout_s=600
        )
    assert done.returncode == 0, done.stderr
    expected, served = json.loads(done.stdout.splitlines()[-1]).values()

    for ours, theirs in zip(
        *(side["responses"]["choose"] for side in (served, expected)), strict=True
    ):
        assert [score for score, _ in ours] == pytest.approx([s for s, _ in theirs], abs=1e-3)
        assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    assert served["responses"]["write"] == expected["responses"]["write"]
    assert 0 < expected["results"]["choose"]["acc,none"] < 1
    for task, figures in expected["results"].items():
        assert served["results"][task] == pytest.approx(figures, rel=1e-4)
