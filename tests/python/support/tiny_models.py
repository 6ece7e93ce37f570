"""Seeded random models of each family, small enough to save and run in milliseconds.

They have no tokenizer and no EOS token.
"""

import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tiny_configs import VOCABULARY

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def randomize(model):
    """Unlike transformers' own initial values, these make every part of the model matter."""
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.25, generator=generator)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("router.scale", "per_expert_scale")):
            parameter.data = (1 + 0.3 * noise) * (1 if "expert" in name else len(noise) ** 0.5)
        elif name.endswith("q_norm.weight") and type(model).__name__.startswith("Gemma4"):
            # Nothing else scales its scores.
            parameter.data = (1 + 0.3 * noise) / len(noise) ** 0.5
        elif name.endswith("A_log"):
            # Some heads remember a few tokens, and some hundreds.
            parameter.data = 1.5 * noise - 3
        elif parameter.ndim == 1:
            # transformers starts a norm's weight at one, or at zero if it counts from one.
            parameter.data = 0.3 * noise + (name.endswith("weight") and parameter.any().item())
        else:
            is_transposed = ".c_" in name
            parameter.data = 1.5 * noise / parameter.shape[0 if is_transposed else -1] ** 0.5


def save(variant, folder):
    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / "config.json"
    config_text = json.dumps(variant.config, indent=2)
    config_file.write_text(config_text)

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    randomize(model)
    model.to(variant.dtype).save_pretrained(
        folder, max_shard_size="100KB" if variant.sharded else "1GB"
    )
    if variant.verbatim:
        config_file.write_text(config_text)
    if variant.edit_tensors:
        edit_tensors(folder, variant.edit_tensors)
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def prompt_ids(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(VOCABULARY), k=length)
