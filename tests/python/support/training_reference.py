"""The same training run by shardlm and by single-process PyTorch, and how far apart they end."""

import json
import random
from dataclasses import dataclass

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny_models
from program import flags, run

IGNORED = -100


@dataclass(frozen=True)
class Recipe:
    """Its fields are flags of `train`."""

    optimizer: str = "adamw"
    lr: float = 1e-3
    steps: int = 10
    batch_size: int = 5
    schedule: str = "cosine"
    warmup_steps: int = 2
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    momentum: float | None = None


ADAMW = Recipe()
SGD = Recipe("sgd", lr=0.05, schedule="linear", weight_decay=0.01, momentum=0.9)


@dataclass
class Outcome:
    metrics: list
    weights: dict


def unequal_rows(count=16, longest=90, seed=0):
    """Every third row has a prompt that is not learned, and every fifth a gap."""
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        ids = tiny_models.prompt_ids(generator.randint(3, longest), seed=f"{seed} {index}")
        labels = list(ids)
        if index % 3 == 0:
            labels[: len(ids) // 2] = [IGNORED] * (len(ids) // 2)
        if index % 5 == 4:
            labels[1::2] = [IGNORED] * (len(ids) // 2)
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def mean_loss(model, rows):
    """Over all the rows' targets, with each row on its own."""
    total, targets = 0, 0
    for row in rows:
        labels = torch.tensor(row.get("labels", row["input_ids"])[1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
        targets += int((labels != IGNORED).sum())
    return total / max(targets, 1)


def freeze_ngram_tables(model):
    for name, parameter in model.named_parameters():
        if name.endswith("ngram_embedding.weight"):
            parameter.requires_grad = False
    return model


def train_with_pytorch(model, rows, recipe, autocast=False, find_loss=mean_loss):
    freeze_ngram_tables(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A stack of experts' biases has two dimensions, and transformers' Trainer spares it too.
    spared = {p for name, p in model.named_parameters() if p.ndim == 1 or name.endswith("_bias")}
    groups = [
        {"params": [p for p in trained if p not in spared], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p in spared], "weight_decay": 0},
    ]
    if recipe.optimizer == "adamw":
        optimizer = torch.optim.AdamW(groups, lr=recipe.lr)
    else:
        optimizer = torch.optim.SGD(groups, lr=recipe.lr, momentum=recipe.momentum or 0)
    name = "constant_with_warmup" if recipe.schedule == "constant" else recipe.schedule
    schedule = transformers.get_scheduler(name, optimizer, recipe.warmup_steps, recipe.steps)

    size = recipe.batch_size
    batches = [rows[first : first + size] for first in range(0, len(rows), size)]
    metrics = []
    for step in range(recipe.steps):
        batch = batches[step % len(batches)]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = find_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, recipe.max_grad_norm or float("inf"))
        metrics.append(
            {
                "loss": loss.item(),
                "grad_norm": norm.item(),
                "lr": schedule.get_last_lr()[0],
                "tokens": sum(len(row["input_ids"]) for row in batch),
            }
        )
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return Outcome(metrics, weights_of(model))


def train_with_shardlm(model, data, output, recipe, **values):
    values = vars(recipe) | {"precision": "f32", "no_shuffle": True, "threads": 1} | values
    result = run("train", *flags(model=model, data=data, output=output, **values), timeout_s=300)
    assert result.returncode == 0, result.stderr
    metrics = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    adapter = output / "adapter_model.safetensors"
    return Outcome(
        metrics, load_file(adapter) if adapter.exists() else weights_of(load_model(output))
    )


def assert_same_metrics(ours, theirs, loss=1e-4, grad_norm=1e-3):
    for key, tolerance in {"loss": loss, "grad_norm": grad_norm, "lr": 1e-9, "tokens": 0}.items():
        expected = pytest.approx([step[key] for step in theirs.metrics], rel=tolerance)
        assert [step[key] for step in ours.metrics] == expected, key


def update_error(start, ours, theirs):
    """The relative L2 distance between two whole updates of the same weights."""
    assert ours.keys() == theirs.keys()
    apart = sum((ours[name] - theirs[name]).double().square().sum() for name in theirs)
    moved = sum((start[name] - theirs[name]).double().square().sum() for name in theirs)
    return float(apart / moved) ** 0.5
