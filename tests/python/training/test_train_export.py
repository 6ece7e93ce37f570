"""What a run leaves in its output folder, as transformers, PEFT and generate load it."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from program import flags, generate, run, write_json_lines
from tiny_models import edit_json, prompt_ids
from tiny_variants import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROW = prompt_ids(17)


@pytest.fixture
def train(tmp_path):
    """Trains on one row, and returns the output and the loss on that row at the end."""
    data = write_json_lines(tmp_path / "row.jsonl", [{"input_ids": ROW}])
    output = tmp_path / "output"

    def train(model, **changes):
        job = {"data": data, "eval_data": data, "output": output, "steps": 2, "lr": 1e-3} | changes
        result = run("train", *flags(model=model, json=True, **job))
        assert result.returncode == 0, result.stderr
        return output, json.loads(result.stdout.splitlines()[-1])["eval_loss"]

    return train


def loss_of(model):
    with torch.no_grad():
        return model.float()(torch.tensor([ROW]), labels=torch.tensor([ROW])).loss.item()


def assert_same_next_token(reference, model, **values):
    [reply] = generate(model, prompt_ids=ROW, max_tokens=1, weights="f32", **values)
    logprobs = reference.float()(torch.tensor([ROW])).logits[0, -1].log_softmax(-1)
    assert reply["logprobs"] == pytest.approx(logprobs[reply["token_ids"]].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        "gemma3-old-keys",
        "gpt2-bare",
        "gpt2-options",
        "llama-bf16",
        "llama-sharded",
        "llama-head-alone",
        "llama-distinct-head",
        "llama3-old-keys",
        "qwen2",
        "qwen3",
    ],
)
def test_transformers_loads_the_model_that_was_trained(tiny_model, train, variant):
    output, loss = train(tiny_model(variant))
    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    is_bf16 = VARIANTS[variant].dtype == torch.bfloat16
    assert model.dtype == (torch.bfloat16 if is_bf16 else torch.float32)
    # That leaves out a tied head.
    assert load_file(output / "model.safetensors").keys() == dict(model.named_parameters()).keys()
    assert loss_of(model) == pytest.approx(loss, rel=1e-2 if is_bf16 else 1e-5)
    assert_same_next_token(model, output)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("gemma3", {}),
        ("gpt2", {"ranks": 3, "strategy": "zero3"}),
        ("qwen3", {"lora_targets": "q_proj,mlp.down_proj", "lora_alpha": 2.5}),
    ],
)
def test_peft_loads_the_adapter_that_was_trained(tiny_model, train, variant, changes):
    output, loss = train(tiny_model(variant), lora_rank=3, lr=1e-2, **changes)
    model = AutoPeftModelForCausalLM.from_pretrained(output)
    assert loss_of(model) == pytest.approx(loss, rel=1e-5)
    with model.disable_adapter():
        assert loss_of(model) > loss + 0.01
    assert_same_next_token(model, tiny_model(variant), adapter=output)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("source", ["gpt2", "smollm2"])
def test_the_tokenizer_and_a_new_template_are_kept(
    request, tiny_model, train, tmp_path, source, lora_rank
):
    base = shutil.copytree(tiny_model("gpt2" if source == "gpt2" else "llama"), tmp_path / "base")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (base / name).symlink_to(request.getfixturevalue(source) / name)
    template = tmp_path / "new.jinja"
    template.write_text("{{ messages[0].content }}{{ eos_token }}")
    output, _ = train(base, chat_template=template, lora_rank=lora_rank)

    messages = [{"role": "user", "content": "Grüße, 1234"}]
    original = AutoTokenizer.from_pretrained(base)
    expected = original.apply_chat_template(messages, chat_template=template.read_text())
    assert AutoTokenizer.from_pretrained(output).apply_chat_template(messages) == expected
    assert not any(path.is_symlink() for path in output.iterdir())


def assert_same_distribution(ours, theirs):
    """By the Kolmogorov-Smirnov statistic, at a level that chance passes once in a million."""
    assert ours.shape == theirs.shape
    ours, theirs = ours.flatten().sort().values, theirs.flatten().sort().values
    points = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, points) - torch.searchsorted(theirs, points)
    assert gaps.abs().max() < 3.8 * len(ours) ** 0.5
    assert (ours == 0).sum() == (theirs == 0).sum()


@pytest.mark.parametrize("variant", ["gemma3", "gpt2", "qwen2"])
def test_a_config_alone_starts_as_in_transformers(tiny_model, train, tmp_path, variant):
    base = tmp_path / "base"
    base.mkdir()
    shutil.copy(tiny_model(variant) / "config.json", base)
    edit_json(base / "config.json", initializer_range=0.1, pad_token_id=7)
    output, _ = train(base, from_scratch=True, lr=0)
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)).state_dict()
    for name, ours in AutoModelForCausalLM.from_pretrained(output).state_dict().items():
        assert_same_distribution(ours, theirs[name])
        if ours.ndim == 1:
            assert torch.equal(ours, theirs[name])


def test_an_adapter_starts_as_in_peft(tiny_model, train):
    output, _ = train(tiny_model("gpt2"), lora_rank=32, lr=0)
    base = AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"))
    torch.manual_seed(0)
    theirs = get_peft_model(base, LoraConfig(r=32, target_modules="all-linear")).state_dict()
    ours = load_file(output / "adapter_model.safetensors")
    assert len(ours) == sum(".lora_" in name for name in theirs)
    for name, tensor in ours.items():
        assert_same_distribution(tensor, theirs[name.replace(".weight", ".default.weight")])
