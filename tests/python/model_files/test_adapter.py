"""--adapter and merge, on adapters that PEFT saved, against PEFT."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_versions import edit_adapter
from program import flags, generate, run, write_json_lines
from served_models import save_random
from server import serve
from tiny_models import edit_json, edit_tensors, prompt_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = prompt_ids(9)
WEIGHTS = "adapter_model.safetensors"


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_adapter(model, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    config = LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False} | options)
    get_peft_model(load(model), config).save_pretrained(folder)
    edit_adapter(folder, lambda tensors: {name: each.to(dtype) for name, each in tensors.items()})
    return folder


def save_adapter_of_every_matrix(model, folder, size=0.1):
    """Routers and experts too, as PEFT saved them before transformers stacked the experts. Returns
    what it adds to each tensor."""
    generator = torch.Generator().manual_seed(0)
    factors, changes = {}, {}
    for name, weight in load_file(model / "model.safetensors").items():
        if weight.ndim != 2 or not (".layers." in name or ".h." in name):
            continue
        is_transposed = ".c_" in name
        outputs, inputs = (weight.T if is_transposed else weight).shape
        a = torch.randn(3, inputs, generator=generator) / inputs**0.5
        b = size * torch.randn(outputs, 3, generator=generator)
        module = "base_model.model." + name.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        changes[name] = (2 * b @ a).T if is_transposed else 2 * b @ a
    folder.mkdir()
    save_file(factors, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 3, "lora_alpha": 6}')
    return changes


def reply(model, **values):
    return generate(model, prompt_ids=PROMPT, max_tokens=6, temperature=0, **values)[0]


def logprobs_of(reference, tokens):
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def merge(**values):
    return run("merge", *flags(**values))


def refusal(model, adapter):
    result = run("generate", *flags(model=model, adapter=adapter, prompt_ids=PROMPT))
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def adapter(llama, tmp_path):
    return save_adapter(llama, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])


PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"^model.layers.1.mlp.(up|down)_proj": 7},
    "alpha_pattern": {r"layers\.\d+\.self_attn.v_proj": 20, "proj": 99},
}


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("gpt2", {}),
        ("gpt2-bare", {"target_modules": ["c_attn"], "dtype": torch.float16}),
        ("gpt2-options", {"target_modules": r".*\.1\.mlp\.c_.*"}),
        ("llama", {"use_rslora": True, "dtype": torch.bfloat16}),
        ("llama-distinct-head", {"target_modules": ["v_proj"], "layers_to_transform": 0}),
        ("mistral", PATTERNS),
        ("qwen2", {"exclude_modules": ["model.layers.0.mlp.up_proj"]}),
        ("qwen3", {"r": 33, "lora_alpha": 10.5}),
        ("gemma3", {"target_modules": ["up_proj", "k_proj", "o_proj"]}),
        ("qwen3_5_moe-wide-shared", {}),
    ],
)
def test_an_adapter_acts_and_merges_as_in_peft(tiny_model, tmp_path, variant, options):
    model = tiny_model(variant)
    adapter = save_adapter(model, tmp_path / "adapter", **options)
    reference = PeftModel.from_pretrained(load(model), adapter)
    ours = reply(model, adapter=adapter)
    assert ours["logprobs"] == pytest.approx(logprobs_of(reference, ours["token_ids"]), abs=1e-4)
    assert ours["logprobs"] != pytest.approx(reply(model)["logprobs"], abs=1e-3)

    merged = tmp_path / "new" / "merged"
    assert merge(model=model, adapter=adapter, output=merged).returncode == 0
    assert reply(merged)["logprobs"] == pytest.approx(ours["logprobs"], abs=1e-4)
    loaded, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), reference.merge_and_unload().state_dict())


@pytest.mark.parametrize("variant", ["qwen3_moe", "qwen3_5_moe"])
def test_routers_and_experts_take_an_adapter(tiny_model, tmp_path, variant):
    model, adapter = tiny_model(variant), tmp_path / "adapter"
    changes = save_adapter_of_every_matrix(model, adapter)
    assert any(".experts.4.up_proj" in name for name in changes)
    summed = shutil.copytree(model, tmp_path / "summed")
    edit_tensors(summed, lambda old: {name: old[name] + changes.get(name, 0) for name in old})
    ours = reply(model, adapter=adapter)
    assert ours["logprobs"] == pytest.approx(logprobs_of(load(summed), ours["token_ids"]), abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "weights"),
    [("gpt2", "f32"), ("llama", "bf16"), ("gemma3", "q8"), ("qwen3_5_moe", "q4")],
)
def test_no_cut_batch_or_cache_changes_a_bit(tiny_model, tmp_path, variant, weights):
    model, adapter = tiny_model(variant), tmp_path / "adapter"
    save_adapter_of_every_matrix(model, adapter)
    rows = [{"prompt_ids": ids} for ids in (PROMPT, prompt_ids(1), prompt_ids(300))]
    batch = {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "max_tokens": 6}
    common = {"adapter": adapter, "weights": weights}
    expected = generate(model, threads=1, **batch, **common)
    assert generate(model, split=[3, 0.001, 2], **batch, **common) == expected
    assert generate(model, ranks=3, stages=2, **batch, **common) == expected
    for _ in range(2):
        assert reply(model, threads=3, weight_cache=tmp_path / "cache", **common) == expected[0]


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
def test_an_adapter_leaves_the_rounding_of_the_weights_alone(tiny_model, tmp_path, weights):
    model, adapter = tiny_model("qwen3_5_moe"), tmp_path / "adapter"
    save_adapter_of_every_matrix(model, adapter, size=0)
    assert reply(model, adapter=adapter, weights=weights) == reply(model, weights=weights)


def test_the_memory_of_a_rank_counts_its_part_of_the_adapter(tmp_path):
    model, adapter = save_random(tmp_path / "model"), tmp_path / "adapter"
    save_adapter_of_every_matrix(model, adapter)

    def weights_bytes(**values):
        with serve(model, **values) as server:
            return server.json("/ranks")["ranks"][0]["weights_bytes"]

    values = sum(each.nbytes for each in load_file(adapter / WEIGHTS).values())
    assert weights_bytes(adapter=adapter) - weights_bytes() >= values


def test_a_bf16_model_merges_in_f32_or_in_bf16_without_bias(tiny_model, tmp_path):
    model, adapter = tiny_model("llama-bf16"), tmp_path / "adapter"
    changes = save_adapter_of_every_matrix(model, adapter, size=2e-4)
    change = torch.cat([each.flatten() for each in changes.values()])
    before = load_file(model / "model.safetensors")

    def saved_change(weights, dtype):
        output = tmp_path / str(weights)
        assert merge(model=model, adapter=adapter, output=output, weights=weights).returncode == 0
        assert AutoModelForCausalLM.from_pretrained(output).dtype == dtype
        after = load_file(output / "model.safetensors")
        return torch.cat([(after[name].float() - before[name]).flatten() for name in changes])

    torch.testing.assert_close(saved_change(None, torch.float32), change, rtol=0, atol=1e-7)
    rounded = saved_change("bf16", torch.bfloat16)
    assert rounded @ change / (change @ change) == pytest.approx(1, abs=0.05)
    assert reply(tmp_path / "None", weights="bf16", ranks=2) == reply(tmp_path / "bf16")


@pytest.mark.parametrize(("variant", "asks"), [("llama-bf16", True), ("llama", None)])
def test_training_in_f32_asks_for_that_rounding_after_16_bits(tiny_model, tmp_path, variant, asks):
    data = write_json_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPT}])
    common = {"data": data, "output": tmp_path / "tuned", "precision": "f32", "steps": 1}
    assert run("train", *flags(model=tiny_model(variant), **common)).returncode == 0
    config = json.loads((tmp_path / "tuned" / "config.json").read_text())
    assert config.get("shardlm_stochastic_rounding") is asks


@pytest.mark.parametrize(
    ("factor", "value", "words"),
    [
        ("lora_B", float("nan"), "layers.1.mlp.down_proj.lora_B.weight has values that are not"),
        ("lora_A", float("-inf"), "layers.1.mlp.down_proj.lora_A.weight has values that are not"),
        ("lora_", 1e30, "layers.1.mlp.down_proj.weight is not finite"),
    ],
)
def test_an_adapter_that_is_not_finite_is_refused(llama, adapter, tmp_path, factor, value, words):
    def spoil(tensors):
        for name, tensor in tensors.items():
            if f"layers.1.mlp.down_proj.{factor}" in name:
                tensor[1, 1] = value
        return tensors

    edit_adapter(adapter, spoil)
    result = merge(model=llama, adapter=adapter, output=tmp_path / "merged")
    assert result.returncode == 2
    assert words in result.stderr
    assert not (tmp_path / "merged").exists()
    if "lora_" in words:
        assert words in refusal(llama, adapter)


def stored_dtypes(folder):
    return {name: each.dtype for name, each in load_file(folder / "model.safetensors").items()}


def test_merging_keeps_the_f32_vectors_of_a_bf16_model(tiny_model, tmp_path):
    def as_published(tensors):
        kept = ("linear_attn.A_log", "linear_attn.norm.weight")
        return {name: t if name.endswith(kept) else t.bfloat16() for name, t in tensors.items()}

    model = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    adapter = save_adapter(model, tmp_path / "adapter")
    rounded, merged = tmp_path / "rounded", tmp_path / "merged"
    assert merge(model=model, adapter=adapter, output=rounded, weights="bf16").returncode == 0
    assert set(stored_dtypes(rounded).values()) == {torch.bfloat16}

    edit_tensors(model, as_published)
    assert merge(model=model, adapter=adapter, output=merged, weights="bf16").returncode == 0
    assert stored_dtypes(merged) == stored_dtypes(model)
    assert set(stored_dtypes(merged).values()) == {torch.bfloat16, torch.float32}
    before, after = (load_file(each / "model.safetensors") for each in (model, merged))
    assert all(after[name].equal(each) for name, each in before.items() if each.ndim == 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny_model, tmp_path, options, words):
    model = tiny_model("llama-biases")
    assert words in refusal(model, save_adapter(model, tmp_path, **options))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 0}, "r is 0"),
        ({"r": 5}, "has shape [4, 144]"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"alpha_pattern": {"q_proj": "8"}}, "alpha_pattern.q_proj"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight, but the model has no such"),
        ({"target_modules": ["q_proj", "k_proj"]}, "lacks model.layers.0.self_attn.k_proj"),
    ],
)
def test_a_config_that_is_wrong_is_named(llama, adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    assert words in refusal(llama, adapter)


def test_an_adapter_of_another_model_is_refused(tiny_model, adapter):
    for variant in ["gpt2", "mistral"]:
        assert "the model that the adapter was trained on" in refusal(tiny_model(variant), adapter)


def test_missing_and_damaged_files_are_named(llama, adapter, tmp_path):
    assert "is not a folder" in refusal(llama, tmp_path / "nothing")
    assert "adapter_config.json: no such file" in refusal(llama, llama)
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-1])
    assert f"{WEIGHTS}: is truncated" in refusal(llama, adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "adapter_model.bin is not in the safetensors format" in refusal(llama, adapter)


def test_an_adapter_given_as_the_model_says_what_to_type(llama, adapter):
    assert f"--model {llama} --adapter {adapter}" in refusal(adapter, None)


@pytest.mark.parametrize("as_jinja", [True, False])
def test_the_template_saved_with_an_adapter_is_used(tiny_model, smollm2, tmp_path, as_jinja):
    model = tmp_path / "model"
    reference = load(tiny_model("mistral"))
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    reference.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    reference.save_pretrained(model)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(smollm2 / name, model)
    adapter = save_adapter(model, tmp_path / "adapter")
    template = "{{ bos_token }}Q: {{ messages[0].content }} A:"
    if as_jinja:
        (adapter / "chat_template.jinja").write_text(template)
    else:
        (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))

    merged = tmp_path / "merged"
    assert merge(model=model, adapter=adapter, output=merged).returncode == 0
    asked = {"max_tokens": 4, "temperature": 0}
    [ours] = generate(model, adapter=adapter, chat=True, prompt="Why?", **asked)
    assert ours["prompt_ids"] == tokenizer.encode("<|im_start|>Q: Why? A:")
    [from_merged] = generate(merged, chat=True, prompt="Why?", **asked)
    assert from_merged == ours | {"logprobs": pytest.approx(ours["logprobs"], abs=1e-4)}
    assert AutoTokenizer.from_pretrained(merged).chat_template == template
    chat = run("chat", *flags(model=model, adapter=adapter, **asked), stdin="Why?\n")
    assert chat.stdout == ours["text"] + "\n"


def test_merge_overwrites_only_when_asked_and_never_its_inputs(llama, adapter, tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    result = merge(model=llama, adapter=adapter, output=output)
    assert result.returncode == 2
    assert "--overwrite" in result.stderr
    assert [path.name for path in output.iterdir()] == ["notes.txt"]

    assert merge(model=llama, adapter=adapter, output=output, overwrite=True).returncode == 0
    assert (output / "notes.txt").read_text() == "mine"
    for own in (output, adapter):
        result = merge(model=output, adapter=adapter, output=own, overwrite=True)
        assert result.returncode == 2
        assert "is an input" in result.stderr
