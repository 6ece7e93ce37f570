"""Drafts make replies no different. tests/mpi/speculation_test.cpp tries many more cuts."""

import copy
import json
import shutil

import numpy
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from program import (
    BIN,
    SHARDLM,
    flags,
    generate,
    generate_with_counts,
    run,
    without_counts,
    write_json_lines,
)
from server import serve
from tiny_configs import VOCABULARY
from tiny_models import edit_json, edit_tensors, prompt_ids, randomize

CUTS = [{}, {"ranks": 2}, {"ranks": 3, "stages": 2}]
SAMPLED = {"temperature": 0.3, "seed": 3, "repetition_penalty": 1.05}
TEXT = "The ferry leaves the island at six, and the bakery on the quay opens an hour later."
COPY = [{"role": "user", "content": f"Repeat this sentence exactly: {TEXT}"}]


class PredictionHead(torch.nn.Module):
    """As vLLM reads it. transformers has only its parts."""

    def __init__(self, model):
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(model.model.norm) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * model.config.hidden_size, model.config.hidden_size, False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1])])
        randomize(self)

    def forward(self, model, hidden, next_ids):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([next_ids])))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        count = len(next_ids)
        # Qwen3.5 has a position for each of time, height and width.
        shape = (1, count) if model.config.model_type == "qwen3_next" else (3, 1, count)
        rotation = model.model.rotary_emb(joined, torch.arange(count).expand(shape))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](joined, rotation, attention_mask=mask))


def add_head(source, folder):
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    head = PredictionHead(model)
    own = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    edit_tensors(folder, lambda tensors: tensors | own)
    return model, head


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@torch.inference_mode()
def test_the_prediction_head_matches_pytorch(tiny_model, tmp_path, name):
    model, head = add_head(tiny_model(name), tmp_path / "model")
    prompt, following = prompt_ids(90), prompt_ids(4)
    hidden = model.model(torch.tensor([prompt]), use_cache=False).last_hidden_state
    expected = []
    for count in range(1, 5):
        latest = head(model, hidden, prompt[1:] + following[:count])[:, -1:]
        expected.append(model.lm_head(latest)[0, 0])
        hidden = torch.cat([hidden, latest], 1)

    lists = [",".join(map(str, ids)) for ids in (prompt, following)]
    arguments = [tmp_path / "model", "f32", lists[0], tmp_path / "logits", f"head={lists[1]}"]
    result = run(*arguments, program=BIN / "infer_tool")
    assert result.returncode == 0, result.stderr
    logits = numpy.fromfile(tmp_path / "logits", numpy.float32).reshape(4, VOCABULARY)
    torch.testing.assert_close(torch.from_numpy(logits), torch.stack(expected), atol=1e-3, rtol=0)


def assert_same_replies(model, tmp_path, drafts, **options):
    rows = [{"prompt_ids": prompt_ids(length) * 2} for length in (5, 30, 70)]
    options |= {"input": write_json_lines(tmp_path / "prompts.jsonl", rows), "max_tokens": 60}
    for sampling in ({}, SAMPLED):
        plain = generate_with_counts(model, draft="off", **options, **sampling)
        assert [(each["drafted"], each["accepted"]) for each in plain] == [(0, 0)] * 3
        for draft, cut in zip(drafts, CUTS, strict=True):
            # Drafts follow the clock, so on a busy machine a run may rightly have none.
            for _ in range(5):
                results = generate_with_counts(model, draft=draft, **options, **sampling, **cut)
                assert list(map(without_counts, results)) == list(map(without_counts, plain))
                if any(each["drafted"] for each in results):
                    break
            else:
                pytest.fail(f"nothing was drafted with {cut}")


def test_a_draft_model_of_another_family_changes_nothing(tiny_model, tmp_path):
    drafts = [tiny_model(name) for name in ("qwen3_5", "gpt2", "mistral")]
    assert_same_replies(tiny_model("gemma3"), tmp_path, drafts, weights="q8", kv="q8")


@pytest.mark.parametrize("name", ["gemma4_small", "gpt_oss", "qwen4-ngrams", "qwen4-sparse"])
def test_drafts_change_nothing_beside_other_kinds_of_layer(name, tiny_model, tmp_path):
    assert_same_replies(tiny_model(name), tmp_path, [tiny_model(name)] * 3, weights="bf16")


def test_a_prediction_head_changes_nothing_beside_an_adapter(tiny_model, tmp_path):
    model, _ = add_head(tiny_model("qwen3_5"), tmp_path / "model")
    lora = LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    assert_same_replies(tmp_path / "model", tmp_path, [None] * 3, adapter=tmp_path / "adapter")


def test_a_head_in_a_shard_of_its_own_is_used_and_a_damaged_one_is_skipped(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "sharded")
    model, head = add_head(folder, tmp_path / "whole")
    own = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file(own, folder / "mtp.safetensors")
    (folder / "model.safetensors").rename(folder / "rest.safetensors")
    names = {"model.embed_tokens.weight": "rest.safetensors"} | dict.fromkeys(
        own, "mtp.safetensors"
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    options = flags(model=folder, prompt_ids=[1, 2, 3], max_tokens=9)

    whole = run("generate", *options)
    assert (whole.returncode, "note" in whole.stderr) == (0, False)
    narrow = own | {"mtp.fc.weight": torch.zeros(3, model.config.hidden_size)}
    save_file(narrow, folder / "mtp.safetensors")
    damaged = run("generate", *options)
    assert damaged.stdout == whole.stdout
    assert "mtp.fc.weight has shape [3, 64]" in damaged.stderr


def test_a_prediction_head_takes_no_page_from_the_model(tiny_model, smollm2, tmp_path):
    add_head(tiny_model("qwen3_5"), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, tmp_path / "model")

    def pages(draft):
        with serve(tmp_path / "model", draft=draft, kv_memory=0.3) as server:
            assert ("prediction head" in server.log()) == (draft == "off")
            return server.metrics()['shardlm_kv_pages{state="free"}']

    assert pages("auto") == pages("off") > 1


def test_a_prediction_head_gives_way_when_the_model_fits_only_without_it(tiny_model, tmp_path):
    add_head(tiny_model("qwen3_5"), tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", max_position_embeddings=2**24)
    [first] = generate(tmp_path / "model", prompt_ids=[1, 2], max_tokens=1)
    edit_json(tmp_path / "model" / "generation_config.json", eos_token_id=first["token_ids"][0])

    def notes_in_2_gb(max_tokens):
        options = flags(model=tmp_path / "model", prompt_ids=[1, 2], max_tokens=max_tokens)
        script = 'ulimit -v 2000000 && exec "$@"'
        result = run("-c", script, "sh", SHARDLM, "generate", *options, program="sh")
        assert result.returncode == 0, result.stderr
        return result.stderr

    # A token takes 512 bytes in the model's cache, and as many in the head's.
    assert "prediction head" not in notes_in_2_gb(1_000_000)
    assert "will not draft: memory is too short" in notes_in_2_gb(2_500_000)


def test_a_draft_model_with_a_shorter_context_drafts_as_far_as_it_can(tiny_model, tmp_path):
    short = shutil.copytree(tiny_model("llama"), tmp_path / "short")
    edit_json(short / "config.json", max_position_embeddings=20)
    options = {"prompt_ids": prompt_ids(17), "max_tokens": 30}
    model = tiny_model("llama")
    assert generate(model, draft=short, **options) == generate(model, draft="off", **options)


def test_a_draft_that_cannot_serve_is_refused_by_name(smollm2, gpt2, tmp_path):
    for draft, cause in [
        (gpt2, "has another vocabulary"),
        (tmp_path, "the draft model: "),
        ("", "give auto, off, lookup or a model"),
    ]:
        result = run("generate", "--model", smollm2, "--prompt", "Hi", "--draft", draft)
        assert (result.returncode, result.stdout) == (2, "")
        assert cause in result.stderr


def test_a_stop_string_within_a_draft_ends_the_reply_there(smollm2, tmp_path):
    options = {"input": write_json_lines(tmp_path / "copy.jsonl", [{"messages": COPY}])}
    [result] = generate_with_counts(smollm2, stop="bakery", **options)
    assert result["text"].endswith("at six, and the ")
    assert result["accepted"] > 0
    assert [without_counts(result)] == generate(smollm2, stop="bakery", draft="off", **options)


def test_a_server_gives_the_same_replies_under_grammars_and_keeps_salts_apart(smollm2):
    names = ["name_of_the_harbour_master", "number_of_sailings_each_day"]
    schema = {
        "type": "object",
        "properties": {
            name: {"enum": ["The old ferry of the northern isles", 7]} for name in names
        },
        "required": names,
        "additionalProperties": False,
    }
    story = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 30}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    tool = {"type": "function", "function": {"name": "book_a_crossing", "parameters": schema}}
    bodies = [
        story | {"response_format": form, "max_tokens": 80},
        story | {"tools": [tool], "tool_choice": "required", "max_tokens": 80},
        story | {"cache_salt": "north"},
        story | {"cache_salt": "south"},
        story | {"cache_salt": "north"},
    ]

    def replies(draft):
        with serve(smollm2, draft=draft, weights="q8") as server:
            for body in bodies:
                before = server.metrics()["shardlm_accepted_tokens_total"]
                asked = body | {"seed": 1, "temperature": 1, "logprobs": True, "top_logprobs": 2}
                [choice] = server.json("/v1/chat/completions", asked)["choices"]
                for call in choice["message"].get("tool_calls") or []:
                    del call["id"]
                yield choice, server.metrics()["shardlm_accepted_tokens_total"] - before

    expected, _ = zip(*replies("off"), strict=True)
    choices, accepted = zip(*replies("auto"), strict=True)
    assert choices == expected
    # Nothing but the grammar knows the first reply's names.
    assert accepted[0] > 0
    assert accepted[3] < accepted[4]
    assert tuple(choice for choice, _ in replies(smollm2)) == expected
