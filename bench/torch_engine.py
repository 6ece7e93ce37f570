"""Runs shardlm's greedy generation on transformers, with random weights."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from engines import Rates, Workload
from shapes import Config

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def seconds_for(work: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def build_transformers(config: Config, weights: str, device: str) -> Any:
    # Its random weights are floats, and a folder that it saves must say so.
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**plain),
            dtype=DTYPES[weights],
            attn_implementation="sdpa",
        ).eval()


def time_transformers(model: Any, workload: Workload, batch_size: int) -> Rates:
    """The same greedy loop as shardlm's, without the bookkeeping of generate()."""
    device = model.device.type
    shape = (batch_size, workload.input_length)
    prompts = torch.randint(model.config.vocab_size, shape, device=device)
    steps = workload.output_length - 1

    def run_once() -> tuple[float, float]:
        cache = transformers.DynamicCache(config=model.config)
        tokens = [prompts]

        def step() -> None:
            logits = model(tokens[-1], past_key_values=cache, logits_to_keep=1).logits
            tokens.append(logits.argmax(-1))

        prompt_s = seconds_for(step, device)
        return prompt_s, sum(seconds_for(step, device) for _ in range(steps))

    with torch.inference_mode():
        runs = [run_once() for _ in range(workload.warm_up + workload.iterations)]
    prompt_s, generation_s = map(statistics.median, zip(*runs[workload.warm_up :], strict=True))
    return Rates(prompts.numel() / prompt_s, batch_size * steps / generation_s)
