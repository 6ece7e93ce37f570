"""DPO follows TRL's DPOTrainer, step by step."""

import json
import math
import random
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

import tiny_configs
import tiny_models
import tiny_variants
from data_support import assistant, model_folder, user
from program import flags, run, write_json_lines
from references import dataset_of, with_references
from training_reference import Recipe, freeze_ngram_tables, train_with_shardlm

TEMPLATE = """{% for m in messages %}[{{ m.role }}]{{ '\n' + m.content + eos_token }}{% endfor %}
{%- if add_generation_prompt %}[assistant]{{ '\n' }}{% endif %}"""
WORDS = ["the", " the", " answer", " ranks", " add", "\n", ".", " 12", " in", " order"]
RECIPE = Recipe(lr=1e-3, batch_size=3, schedule="linear", weight_decay=0)
BETA = 0.2
REWARDS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]
LOG_PROBS = ["logps/chosen", "logps/rejected"]


def pairs(count, seed):
    generator = random.Random(seed)

    def text():
        return "".join(generator.choices(WORDS, k=generator.randint(1, 12)))

    return [
        {"prompt": [user(text())], "chosen": [assistant(text())], "rejected": [assistant(text())]}
        for _ in range(count)
    ]


ROWS, HELD_OUT = pairs(8, seed=0), pairs(4, seed=1)


def trl_logs(runs, rows, held_out, recipe, beta):
    """For each model and adapter, what TRL logs at each step, and then of the held-out rows."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    def logs(folder, adapter, balancing=0.0):
        def load():
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            if not adapter:
                return freeze_ngram_tables(model)
            return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)

        settings = DPOConfig(
            f"{folder}/trl",
            beta=beta,
            router_aux_loss_coef=balancing,
            learning_rate=recipe["lr"],
            max_steps=recipe["steps"],
            warmup_steps=recipe["warmup_steps"],
            per_device_train_batch_size=recipe["batch_size"],
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
        )
        trainer = DPOTrainer(
            model=load(),
            # Given an adapter, TRL keeps a copy of it as the reference.
            ref_model=None if adapter else load(),
            args=settings,
            train_dataset=dataset_of(rows),
            eval_dataset=dataset_of(held_out),
            processing_class=AutoTokenizer.from_pretrained(folder),
        )
        trainer.train()
        return [log for log in trainer.state.log_history if "loss" in log], trainer.evaluate()

    return [logs(*each) for each in runs]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A model, its data, and an adapter that has changed it."""
    place = tmp_path_factory.mktemp("preferences")
    text = model_folder(place / "text", "qwen", TEMPLATE)
    vocabulary = json.loads((text / "config.json").read_text())["vocab_size"]
    configs = {
        "model": tiny_configs.llama(),
        "hybrid": tiny_configs.qwen3_5_moe(),
        "sparse": tiny_configs.sparse_qwen4(indexer_budget=12),
        "shared keys": tiny_configs.gemma4_small(vocab_size_per_layer_input=vocabulary),
        "n-grams": tiny_configs.ngram_qwen4(seed=7),
    }
    for name, config in configs.items():
        tiny_models.save(tiny_variants.Variant(config | {"vocab_size": vocabulary}), place / name)
        for file in text.glob("tokenizer*"):
            shutil.copy(file, place / name)
    write_json_lines(place / "pairs.jsonl", ROWS)
    write_json_lines(place / "held_out.jsonl", HELD_OUT)
    chats = write_json_lines(
        place / "chats.jsonl", [{"messages": ROWS[0]["prompt"] + ROWS[0]["chosen"]}]
    )
    train_with_shardlm(place / "model", chats, place / "tuned", RECIPE, lora_rank=3)
    return place


def train(place, output, recipe=RECIPE, model="model", **values):
    values |= {"dpo_beta": BETA, "eval_data": place / "held_out.jsonl"}
    return train_with_shardlm(place / model, place / "pairs.jsonl", output, recipe, **values)


@pytest.fixture(scope="module")
def trl(place):
    runs = [(place / "model", None), (place / "model", place / "tuned"), (place / "hybrid", None)]
    runs += [(place / "hybrid", None, 0.3), (place / "shared keys", None), (place / "sparse", None)]
    runs.append((place / "n-grams", None))
    logs = with_references(trl_logs, runs, ROWS, HELD_OUT, vars(RECIPE), BETA)
    kinds = ["whole", "adapter", "hybrid", "balanced", "shared keys", "sparse", "n-grams"]
    return dict(zip(kinds, logs, strict=True))


@pytest.mark.parametrize("cut", [{}, {"ranks": 3, "strategy": "fsdp"}], ids=["alone", "fsdp"])
@pytest.mark.parametrize("kind", ["whole", "adapter", "hybrid", "shared keys", "sparse", "n-grams"])
def test_ten_steps_follow_trl(place, trl, tmp_path, kind, cut):
    adapter = place / "tuned" if kind == "adapter" else None
    model = "model" if kind in ("whole", "adapter") else kind
    ours = train(place, tmp_path / "out", model=model, adapter=adapter, **cut).metrics
    steps, evaluation = trl[kind]
    assert ours[0]["loss"] == pytest.approx(math.log(2))
    assert ours[-1]["rewards/margins"] > 0.1
    for key in ["loss", *REWARDS, *LOG_PROBS]:
        expected = [step[key] for step in steps] + [evaluation[f"eval_{key}"]]
        found = [step[key] for step in ours] + [ours[-1][f"eval_{key}"]]
        if key == "rewards/accuracies":
            # Until the first update every margin is zero, or in TRL a rounding error.
            expected[:2] = [0, 0]
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4), key
    norms = [step["grad_norm"] for step in steps]
    assert [step["grad_norm"] for step in ours] == pytest.approx(norms, rel=1e-3)


def test_the_balancing_loss_is_added_as_in_trl(place, trl, tmp_path):
    ours = train(place, tmp_path / "out", model="hybrid", router_aux_loss_coef=0.3, ranks=2).metrics
    steps, _ = trl["balanced"]
    expected = pytest.approx([step["loss"] for step in steps], rel=1e-4)
    assert [step["loss"] for step in ours] == expected


@pytest.mark.parametrize("values", [{"same_bits": "on"}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_the_reference_is_still_the_start_after_a_resume(place, tmp_path, values):
    recipe = replace(RECIPE, schedule="constant", steps=5)
    unbroken = train(place, tmp_path / "unbroken", recipe, **values)
    train(place, tmp_path / "out", replace(recipe, steps=2), ranks=2, **values)
    resumed = train(
        place, tmp_path / "out", recipe, resume=True, ranks=3, strategy="fsdp", **values
    )
    for key in ["loss", "grad_norm", *REWARDS]:
        assert [step[key] for step in resumed.metrics] == [step[key] for step in unbroken.metrics]
    assert resumed.metrics[-1]["eval_loss"] == unbroken.metrics[-1]["eval_loss"]


def test_a_whole_models_pairs_are_scored_once_unless_that_is_lost(place, tmp_path):
    values = {"model": place / "model", "data": place / "pairs.jsonl", "batch_size": 2}
    values |= {"output": tmp_path, "resume": True, "lr": 1e-3, "schedule": "constant"}

    def resume(steps):
        result = run("train", *flags(steps=steps, json=True, **values))
        assert result.returncode == 0, result.stderr
        return "scoring the pairs" in result.stderr, json.loads(result.stdout.splitlines()[-1])

    assert resume(4)[0]
    shutil.copytree(tmp_path, tmp_path.with_suffix(".copy"))
    has_scored, expected = resume(5)
    assert not has_scored

    values["output"] = tmp_path.with_suffix(".copy")
    file = values["output"] / "checkpoints" / "data.start-losses"
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    has_scored, last = resume(5)
    assert has_scored
    assert last["loss"] == expected["loss"]


def test_another_models_scores_are_not_taken_over(place, tmp_path):
    other = shutil.copytree(place / "model", tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["model.embed_tokens.weight"][1:] *= 1.5
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    for model in (place / "model", other):
        values = {"model": model, "data": place / "pairs.jsonl", "output": tmp_path / "out"}
        [step] = run("train", *flags(overwrite=True, json=True, **values)).stdout.splitlines()
        assert json.loads(step)["loss"] == pytest.approx(math.log(2))


def test_beta_without_preferences_is_refused(place, tmp_path):
    values = {"model": place / "model", "data": place / "chats.jsonl", "dpo_beta": 0.5}
    result = run("train", *flags(output=tmp_path / "out", **values))
    assert result.returncode == 2
    assert "--dpo-beta needs rows with chosen and rejected" in result.stderr
