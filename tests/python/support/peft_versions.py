"""Two versions of PEFT in one process, and adapters of every kind that either saves."""

import importlib.machinery
import importlib.util
import sys
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from small_runs import REFERENCES
from training_reference import load_model

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]

_current_modules = {}


def _take_peft_modules():
    names = [name for name in sys.modules if name.partition(".")[0] == "peft"]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def using_current_peft():
    """PEFT imports parts of itself as it runs, so only one version can be in use at a time."""
    older = _take_peft_modules()
    sys.modules.update(_current_modules)
    try:
        if not _current_modules:
            spec = importlib.machinery.PathFinder.find_spec("peft", [str(REFERENCES)])
            assert spec, f"{REFERENCES} lacks PEFT; ./dev test installs it"
            sys.modules["peft"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["peft"])
        yield sys.modules["peft"]
    finally:
        _current_modules.update(_take_peft_modules())
        sys.modules.update(older)


def load_base(folder, vocabulary=None):
    model = load_model(folder)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_tuned(peft, model, folder, **options):
    """Moves all that the adapter trains, saves it, and returns PEFT's model."""
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | options
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return tuned.eval()


def edit_adapter(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
