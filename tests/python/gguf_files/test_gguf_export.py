"""`shardlm export`, against llama.cpp running the file."""

import json
import shutil

import gguf
import numpy
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import AddedToken, Tokenizer, normalizers

import llama_cpp
from gguf_folders import MODELS, export, save
from gguf_models import TEXTS, dequantized, rewrite, tensors_of
from program import flags, generate, run, write_json_lines
from test_reference import load, logits_of
from text_support import ask
from tiny_configs import YARN_SCALING
from tiny_models import edit_json, edit_tensors, prompt_ids


def our_ids(model):
    return ask(model, [{"action": "encode", "text": text, "special": True} for text in TEXTS])


def refusal(**values):
    result = run("export", *flags(**values))
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_runs_an_export_as_transformers_runs_the_folder(name, gguf_model):
    model = gguf_model(name)
    ids = prompt_ids(150)
    expected = logits_of(load(model.folder), ids).log_softmax(-1)
    with llama_cpp.serving(model.file) as server:
        for length in (1, 9, 150):
            likeliest = server.likeliest_after(ids[:length], 20)
            theirs = expected[length - 1, list(likeliest)].tolist()
            # Its GELU comes from a table of f16.
            assert list(likeliest.values()) == pytest.approx(theirs, abs=0.01)
        theirs = [server.ids_of(text) for text in TEXTS]
    assert our_ids(model.file) == theirs
    own = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    for text, file_ids in zip(TEXTS, theirs, strict=True):
        # A file puts a word mark even before a space, where the newer layout has just one.
        if name != "mistral" or not text.startswith(" "):
            assert file_ids == own.encode(text).ids


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_a_real_tokenizer_gives_llama_cpps_ids(name, request, tmp_path):
    folder = request.getfixturevalue(name)
    file = export(tmp_path / "model.gguf", model=folder, type="q8_0")
    with llama_cpp.serving(file) as server:
        assert our_ids(file) == our_ids(folder) == [server.ids_of(text) for text in TEXTS]


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_k_m"])
@pytest.mark.parametrize("width", [256, 96])
def test_a_type_rounds_as_well_as_llama_quantize(kind, width, tmp_path):
    folder = save("qwen3", tmp_path / "model", num_hidden_layers=8, intermediate_size=width)
    exact = export(tmp_path / "exact.gguf", model=folder, type="f32")
    ours = export(tmp_path / "ours.gguf", model=folder, type=kind)
    theirs = llama_cpp.quantize(exact, tmp_path / "theirs.gguf", kind.upper())

    def types(file):
        return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(file).tensors}

    assert types(ours) == types(theirs)
    our_values, their_values = dequantized(ours), dequantized(theirs)
    for name, values in tensors_of(exact).items():
        our_error, their_error = (
            numpy.square(each[name] - values).sum() for each in (our_values, their_values)
        )
        assert our_error <= 1.01 * their_error, name


def test_a_tuned_model_gives_its_reply_in_llama_cpp_and_stops(smollm2, tmp_path):
    question = {"role": "user", "content": "Who rings the bell at Port Vell?"}
    answer = "Old Harn rings it, twice."
    rows = [{"messages": [question, {"role": "assistant", "content": answer}]}]
    options = {"data": write_json_lines(tmp_path / "rows.jsonl", rows), "batch_size": 1}
    options |= {"lora_rank": 8, "steps": 20, "lr": 2e-3, "output": tmp_path / "adapter"}
    result = run("train", *flags(model=smollm2, **options))
    assert result.returncode == 0, result.stderr

    file = export(tmp_path / "tuned.gguf", adapter=tmp_path / "adapter", type="q4_k_m")
    with llama_cpp.serving(file) as server:
        reply = server.post(
            "/v1/chat/completions", messages=[question], temperature=0, max_tokens=30
        )
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
    [ours] = generate(file, chat=True, prompt=question["content"], max_tokens=30)
    assert (ours["text"], len(ours["prompt_ids"])) == (answer, reply["usage"]["prompt_tokens"])


def test_the_ends_and_the_sampling_defaults_go_into_the_file(gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("qwen3").folder, tmp_path / "model")
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 30, "top_p": 0.75, "min_p": 0.01}
    config = sampling | {"repetition_penalty": 1.25, "eos_token_id": list(range(40, 80))}
    (folder / "generation_config.json").write_text(json.dumps(config))
    file = export(tmp_path / "model.gguf", model=folder, type="f32")
    options = {"prompt": "The ranks", "seed": 3, "max_tokens": 200}
    [expected] = generate(folder, **options)
    assert expected["finish_reason"] == "stop"
    assert generate(file, **options) == [expected]
    with llama_cpp.serving(file) as server:
        theirs = server.client.get("/props").json()["default_generation_settings"]["params"]
    assert (theirs["temperature"], theirs["top_k"], theirs["top_p"]) == (0.5, 30, 0.75)


def test_gpt_oss_keeps_its_unrounded_yarn_and_its_context(tmp_path):
    folder = save("gpt_oss", tmp_path / "model", rope_scaling=None)
    file = export(tmp_path / "model.gguf", model=folder, type="f32")
    options = {"prompt_ids": prompt_ids(150), "max_tokens": 4, "temperature": 0}
    assert generate(file, **options) == generate(folder, **options)


def test_a_sliding_window_that_llama_cpp_lacks_becomes_the_context(tmp_path):
    folder = save("mistral", tmp_path / "model", sliding_window=100)
    result = run("export", *flags(model=folder, output=tmp_path / "model.gguf"))
    assert "that window, 100 tokens" in result.stderr
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["llama.context_length"].contents() == 100


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"hidden_act": "relu"}, "activation function"),
        ("gpt2", {"scale_attn_weights": False}, "scale of attention"),
        ("gemma3", {"query_pre_attn_scalar": 24}, "scale of attention"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3}, "no sliding window"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        (
            "qwen3",
            {"rope_parameters": YARN_SCALING | {"rope_type": "yarn", "beta_fast": 2}},
            "rope",
        ),
    ],
)
def test_a_model_that_gguf_cannot_describe_is_refused(name, changes, words, gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model(name).folder, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert words in refusal(model=folder, output=tmp_path / "out/model.gguf")
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_gguf_cannot_describe_is_refused(gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("qwen3").folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert "tokenizer has steps" in refusal(model=folder, output=tmp_path / "model.gguf")


def test_a_failed_export_leaves_the_earlier_file(gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("qwen3").folder, tmp_path / "model")
    output = export(tmp_path / "out/model.gguf", model=folder)
    before = output.read_bytes()
    assert "add --overwrite" in refusal(model=folder, output=output)
    assert "the model itself" in refusal(model=output, output=output, overwrite=True)
    assert "ends in .gguf" in refusal(model=folder, output=folder / "config.json", overwrite=True)
    edit_tensors(folder, lambda own: own | {"lm_head.weight": own["lm_head.weight"] * 1e6})
    assert "try --type bf16" in refusal(model=folder, output=output, overwrite=True)
    assert (list(output.parent.iterdir()), output.read_bytes()) == ([output], before)


@pytest.mark.parametrize(
    ("base", "kind"), [("Q4_K_M", "q4_k_m"), ("Q4_0", "q4_k_m"), ("Q8_0", "q8_0")]
)
def test_tuning_is_not_rounded_back_onto_a_quantized_bases_grid(base, kind, gguf_model, tmp_path):
    model = gguf_model("qwen3")
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=0.05, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(load(model.folder), config).save_pretrained(tmp_path / "adapter")
    tuned = {"model": model.quantized(base), "adapter": tmp_path / "adapter"}
    assert run("merge", *flags(output=tmp_path / "merged", **tuned)).returncode == 0
    result = run("export", *flags(output=tmp_path / "exact.gguf", type="f32", **tuned))
    assert "llama-quantize would round most of the tuning away" in result.stderr

    def queries(tensors):
        return numpy.stack([each for name, each in tensors.items() if "attn_q.weight" in name])

    before = queries(dequantized(model.quantized(base)))
    change = queries(tensors_of(tmp_path / "exact.gguf")) - before
    for index, source in enumerate([tuned, {"model": tmp_path / "merged"}]):
        after = queries(dequantized(export(tmp_path / f"{index}.gguf", type=kind, **source)))
        assert ((after - before) * change).sum() / (change * change).sum() == pytest.approx(
            1, abs=0.2
        )


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_the_same_tokens_in_both_programs(start, gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("gemma3").folder, tmp_path / "model")
    turns = "{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>{% endfor %}"
    edit_json(folder / "tokenizer_config.json", bos_token="<bos>", chat_template=start + turns)
    exported = export(tmp_path / "model.gguf", model=folder)
    # As some tools save it: the BOS is left to llama.cpp, and the end of a turn is a plain piece.
    fields = gguf.GGUFReader(exported).fields
    types = fields["tokenizer.ggml.token_type"].contents()
    types[fields["tokenizer.ggml.tokens"].contents().index("<end_of_turn>")] = 1
    changes = {"tokenizer__chat_template": turns, "tokenizer__ggml__token_type": types}
    changes["tokenizer__ggml__add_bos_token"] = bool(start)
    messages = [{"role": "user", "content": "The ranks"}]
    options = {"chat": True, "prompt": "The ranks", "max_tokens": 1}
    expected = generate(folder, **options)[0]["prompt_ids"]
    for file in (exported, rewrite(exported, tmp_path / "other.gguf", **changes)):
        with llama_cpp.serving(file) as server:
            theirs = server.ids_of(server.post("/apply-template", messages=messages)["prompt"])
        assert generate(file, **options)[0]["prompt_ids"] == theirs == expected


def test_llama_cpp_prints_an_added_run_of_spaces_as_spaces(gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("gemma3").folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("▁" * 7, normalized=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with llama_cpp.serving(export(tmp_path / "model.gguf", model=folder)) as server:
        printed = server.post("/detokenize", tokens=[tokenizer.token_to_id("▁" * 7)])
    assert printed["content"] == " " * 7
