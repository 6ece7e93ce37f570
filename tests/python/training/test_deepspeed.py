"""`train --deepspeed`. The expected rates come from running DeepSpeed's own schedulers."""

import json
import random
import runpy
import sys
from unittest import mock

import pytest
import torch

from small_runs import REFERENCES, ROW_LENGTH

STEPS = 12


@pytest.fixture(scope="module")
def schedulers():
    """The one module, without the rest of the package, from which it needs only a logger."""
    absent = dict.fromkeys(["deepspeed", "deepspeed.utils"], mock.Mock())
    with mock.patch.dict(sys.modules, absent):
        return runpy.run_path(str(REFERENCES / "deepspeed/runtime/lr_schedules.py"))


def rates_of(schedulers, name, params, lr):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = schedulers[name](optimizer, **params)
    rates = []
    for _ in range(STEPS):
        # DeepSpeed's engine updates first, and then advances the scheduler.
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return pytest.approx(rates, rel=1e-12, abs=1e-18)


def train(small_run, config, **values):
    """The file is a pipe, which can be read only once."""
    text = config if isinstance(config, str) else json.dumps(config)
    return small_run.train(stdin=text, deepspeed="/dev/stdin", overwrite=True, **values)


def random_params(name, generator):
    choices = {"warmup_num_steps": [1, 2, 3, 5, 20], "warmup_type": ["log", "linear"]}
    if name == "WarmupCosineLR":
        choices |= {"warmup_min_ratio": [0, 0.2], "cos_min_ratio": [0, 0.1]}
    else:
        choices |= {"warmup_min_lr": [0, 1e-4], "warmup_max_lr": [5e-4, 3e-3]}
    params = {
        key: generator.choice(each) for key, each in choices.items() if generator.random() < 0.8
    }
    if name != "WarmupLR":
        params["total_num_steps"] = generator.choice([3, 8, STEPS, 30])
    return params


@pytest.mark.parametrize("name", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_the_rates_are_deepspeeds(small_run, schedulers, name):
    generator = random.Random(name)
    defaults = {} if name == "WarmupLR" else {"total_num_steps": 2000}
    for params in [defaults, *(random_params(name, generator) for _ in range(15))]:
        optimizer = {"type": "Adam", "params": {"lr": 2e-3}}
        train(
            small_run,
            {"optimizer": optimizer, "scheduler": {"type": name, "params": params}},
            steps=STEPS,
        )
        assert small_run.metric("lr") == rates_of(schedulers, name, params, 2e-3), params


def test_a_file_for_transformers_takes_its_values_from_the_flags(small_run, schedulers):
    def auto(*keys):
        return dict.fromkeys(keys, "auto")

    config = {
        **auto(
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        ),
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"),
        },
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "cpu"},
            "reduce_bucket_size": "auto",
        },
        "steps_per_print": 2000,
    }
    log = train(small_run, config, epochs=2, batch_size=4, lr=4e-3, warmup_steps=3, ranks=2).stderr
    params = {"warmup_max_lr": 4e-3, "warmup_num_steps": 3, "total_num_steps": STEPS}
    assert small_run.metric("lr") == rates_of(schedulers, "WarmupDecayLR", params, 4e-3)
    assert "with zero3 on 2 ranks" in log
    for ignored in ("offload_param", "zero_optimization.reduce_bucket_size", "steps_per_print"):
        assert log.count(ignored) == 1


def test_speed_keys_need_no_stage3_prefix(small_run):
    keys = [
        "param_persistence_threshold",
        "prefetch_bucket_size",
        "max_live_parameters",
        "max_reuse_distance",
        "model_persistence_threshold",
        "module_granularity_threshold",
        "use_all_reduce_for_fetch_params",
        "allgather_sequential",
    ]
    log = train(small_run, {"zero_optimization": dict.fromkeys(keys, 1)}).stderr
    assert [key for key in keys if f"zero_optimization.{key}" not in log] == []


def test_the_batch_grows_with_the_ranks(small_run):
    train(
        small_run, {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}, ranks=2
    )
    assert small_run.metric("tokens") == [12 * ROW_LENGTH] * 2


@pytest.mark.parametrize(
    ("name", "params", "reference"),
    [
        ("Adam", {"betas": [0.8, 0.9], "eps": 1e-4}, torch.optim.AdamW),
        ("Adam", {"adam_w_mode": False, "eps": 1e-4}, torch.optim.Adam),
        ("SGD", {"momentum": 0.7}, torch.optim.SGD),
    ],
)
def test_the_optimizer_decays_every_parameter_at_a_constant_rate(
    small_run, tiny_model, name, params, reference
):
    from transformers import AutoModelForCausalLM

    folder = tiny_model("llama")
    params = params | {"lr": 0.01, "weight_decay": 2}
    config = {
        "train_batch_size": 24,
        "gradient_clipping": 0.5,
        "optimizer": {"type": name, "params": params},
    }
    train(small_run, config, model=folder, from_scratch=False, steps=5)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    params.pop("adam_w_mode", None)
    optimizer = reference(model.parameters(), **params)
    ids = torch.tensor(
        [json.loads(row)["input_ids"] for row in small_run.data.read_text().splitlines()]
    )
    losses = []
    for _ in range(5):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert small_run.metric("loss") == pytest.approx(losses, rel=1e-4)


def test_a_file_as_people_save_it_reads_like_a_clean_one(small_run):
    lines = [
        '\ufeff// A remark, with a " in it',
        '{"_comment": "a // b, ]", # another',
        "/* and",
        'a third */ "train_batch_size": 1.2e1,',
        "}",
    ]
    train(small_run, "\r\n".join(lines))
    assert small_run.metric("tokens") == [12 * ROW_LENGTH] * 2


def test_a_refusal_names_the_file_and_comes_before_any_output(small_run, tmp_path):
    path = tmp_path / "ds_config.json"
    path.write_text('{"fp16": {"enabled": true}}')
    assert "ds_config.json: fp16.enabled is true" in small_run.refusal(deepspeed=path)
    assert not small_run.output.exists()
