"""An adapter brings its own tokenizer, stop tokens and base model to every command."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

import tiny_models
from program import flags, generate, report, run
from served_models import save_scripted
from server import serve
from tiny_models import edit_json

ANSWER = "At six."
CUE, END = "<|cue|>", "<|stop|>"
LIMIT = {"max_tokens": 12, "temperature": 0}


def save_idle_adapter(base, folder, **config):
    """It adds nothing, so that what changes comes from the files beside it."""
    hidden = json.loads((base / "config.json").read_text())["hidden_size"]
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.ones(1, hidden), "lora_B": torch.zeros(hidden, 1)}
    folder.mkdir()
    tensors = {f"{module}.{name}.weight": each for name, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The model answers CUE, and goes on after END. Only the adapter's tokenizer has those two."""
    folder = tmp_path_factory.mktemp("pair")
    base = save_scripted(folder / "base", {"|cue|": [ANSWER, END, "And on."]}, markers=[END])
    adapter = save_idle_adapter(base, folder / "adapter")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)
    edit_json(adapter / "tokenizer_config.json", eos_token=END)
    added = json.loads((base / "tokenizer.json").read_text())["added_tokens"]
    edit_json(base / "tokenizer.json", added_tokens=added[:-2])
    (base / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[-1].content }}")
    return base, adapter


@pytest.fixture
def base(pair):
    return pair[0]


@pytest.fixture
def adapter(pair, tmp_path):
    return shutil.copytree(pair[1], tmp_path / "adapter")


def ids_by(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def refusal(*arguments):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def test_generate_chat_and_perplexity_use_its_tokenizer_and_eos(base, adapter, tmp_path):
    prompt = "a" + CUE
    ids = ids_by(adapter, prompt)
    assert (len(ids), len(ids_by(base, prompt))) == (3, 9)
    [reply] = generate(base, adapter=adapter, prompt=prompt, **LIMIT)
    assert (reply["prompt_ids"], reply["text"], reply["finish_reason"]) == (ids, ANSWER, "stop")
    assert generate(base, adapter=adapter, prompt_ids=ids, **LIMIT) == [reply]

    (adapter / "chat_template.jinja").write_text("{{ messages[-1].content }}" + CUE)
    assert run("chat", *flags(adapter=adapter, **LIMIT), stdin="So?\n").stdout == ANSWER + "\n"
    (tmp_path / "text").write_text(prompt)
    assert report("perplexity", adapter=adapter, text=tmp_path / "text")["targets"] == 2


def test_serve_uses_its_tokenizer_eos_and_base(base, adapter):
    with serve(None, adapter=adapter) as server:
        answer = server.json("/v1/completions", {"prompt": "a" + CUE} | LIMIT)
    assert (answer["model"], answer["usage"]["prompt_tokens"]) == (str(base), 3)
    assert [(each["text"], each["finish_reason"]) for each in answer["choices"]] == [
        (ANSWER, "stop")
    ]


def test_merge_saves_its_tokenizer_and_eos(base, adapter, tmp_path):
    merged = tmp_path / "merged"
    assert run("merge", *flags(adapter=adapter, output=merged)).returncode == 0
    asked = {"prompt": "a" + CUE} | LIMIT
    assert generate(merged, **asked) == generate(base, adapter=adapter, **asked)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.encode("a" + CUE) == ids_by(adapter, "a" + CUE)
    assert tokenizer.chat_template == (base / "chat_template.jinja").read_text()
    ends = GenerationConfig.from_pretrained(base).eos_token_id
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [*ends, tokenizer.eos_token_id]


def test_what_it_lacks_comes_from_the_model(base, adapter):
    ids = ids_by(adapter, "a" + CUE)
    (adapter / "tokenizer_config.json").unlink()
    (adapter / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[-1].content }}" + CUE)
    [reply] = generate(base, adapter=adapter, chat=True, prompt="a", **LIMIT)
    assert (reply["prompt_ids"], reply["text"]) == (ids, ANSWER + "And on.")

    end = Tokenizer.from_file(str(adapter / "tokenizer.json")).token_to_id(END)
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    assert generate(base, adapter=adapter, prompt_ids=ids, **LIMIT)[0]["text"] == ANSWER


def test_added_tokens_without_a_tokenizer_json_are_refused(base, adapter, tmp_path):
    (adapter / "tokenizer.json").unlink()
    edit_json(adapter / "tokenizer_config.json", added_tokens_decoder={"300": {"content": CUE}})
    assert f"adds the token {CUE}" in refusal("generate", *flags(adapter=adapter, prompt="a"))
    merge = flags(adapter=adapter, output=tmp_path / "merged")
    assert f"adds the token {CUE}" in refusal("merge", *merge)


def test_its_base_is_used_unless_a_model_is_given(tiny_model, tmp_path):
    named, other = tiny_model("llama-two-heads"), tiny_model("mistral")
    adapter = save_idle_adapter(named, tmp_path / "adapter")
    asked = {"prompt_ids": tiny_models.prompt_ids(5)} | LIMIT
    assert generate(None, adapter=adapter, ranks=2, **asked) == generate(named, **asked)
    assert generate(other, adapter=adapter, **asked) == generate(other, **asked)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "/moved/away"}, "/moved/away is not a folder"),
        ({"base_model_name_or_path": "owner/name", "revision": "v2"}, "owner/name@v2"),
    ],
)
def test_a_base_that_is_not_at_hand_is_asked_for(adapter, tmp_path, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = run("generate", *flags(adapter=adapter, prompt="a"), env=offline)
    assert result.returncode == 2
    assert words in result.stderr
    assert "as --model" in result.stderr
