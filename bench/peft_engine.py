"""Fine-tunes with PyTorch, PEFT and TRL, as one process of fine_tuning.py.

It reads a job as JSON, and prints each step's seconds, loss and peak memory. The packages of
env/references.txt must be on PYTHONPATH.
"""

import importlib
import json
import resource
import sys
import time
from typing import Any

import torch
import trainers
import transformers
from trainers import Step

Job = dict[str, Any]


def reference(name: str) -> Any:
    # transformers would try to import the DeepSpeed that lies beside it.
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    return importlib.import_module(name)


def load(job: Job) -> Any:
    peft = reference("peft")
    is_narrow = job["precision"] == "bf16" and job["lora_rank"]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"],
        # Only a frozen model can do without master weights in f32.
        dtype=torch.bfloat16 if is_narrow else torch.float32,
        attn_implementation="sdpa",
        experts_implementation=job.get("experts"),
    )
    if job["lora_rank"]:
        stacks = [name for name, each in model.named_parameters() if each.ndim == 3]
        config = peft.LoraConfig(
            r=job["lora_rank"],
            lora_alpha=2 * job["lora_rank"],
            target_modules="all-linear",
            target_parameters=[name for name in stacks if ".experts." in name] or None,
        )
        model = peft.get_peft_model(model, config)
    if job.get("compiles"):
        for module in model.modules():
            if type(module).__name__.endswith("DecoderLayer"):
                module.compile()
    return model.train()


def train_on_pairs(model: Any, job: Job) -> list[Step]:
    datasets, pyarrow, trl = map(reference, ["datasets", "pyarrow", "trl"])
    steps = []

    class Timer(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_arguments: Any, **_named: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_arguments: Any, **_named: Any) -> None:
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            steps.append((time.perf_counter() - self.start, peak_mb))

    settings = trl.DPOConfig(
        job["scratch"],
        learning_rate=trainers.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch_size"],
        gradient_checkpointing=False,
        bf16=job["precision"] == "bf16",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = trl.DPOTrainer(
        model,
        args=settings,
        train_dataset=datasets.Dataset(pyarrow.Table.from_pylist(job["rows"]), fingerprint="rows"),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["model"]),
        callbacks=[Timer()],
    )
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return [Step(seconds, loss, peak) for (seconds, peak), loss in zip(steps, losses, strict=True)]


def main() -> None:
    job = json.load(sys.stdin)
    model = load(job)
    if "chosen" in job["rows"][0]:
        steps = train_on_pairs(model, job)
    else:
        batch = torch.tensor([row["input_ids"] for row in job["rows"]])
        steps = trainers.train_pytorch(model, batch, job["steps"], job["precision"] == "bf16")
    print("\n" + json.dumps([vars(step) for step in steps]))


if __name__ == "__main__":
    main()
