"""Several adapters on one server: each request has the bits that it would get alone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import served_models
import tiny_configs
import tiny_models
from gguf_folders import export, save
from peft_versions import STACKS, TABLES, load_base, save_tuned
from program import run
from server import serve
from test_serve_engine import PAGE_TOKENS, SEEDED, bits_of, cached_tokens, complete, prompt_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ALL = {"target_modules": "all-linear"}
SOME = {"target_modules": ["k_proj", "up_proj"], "r": 17}
# Two adapters for each, with other modules and ranks.
MODELS = {
    "llama": (tiny_configs.llama(tie_word_embeddings=True), ALL, {"target_modules": TABLES}),
    "fused": (
        tiny_configs.gpt2(),
        {"target_modules": ["c_attn", "c_proj"]},
        {"target_modules": ["c_attn", "c_fc"], "r": 5},
    ),
    "experts": (
        tiny_configs.qwen3_5_moe(),
        ALL | {"target_parameters": STACKS},
        {"target_modules": ["lm_head"], "target_parameters": STACKS, "r": 2},
    ),
    "shared keys": (tiny_configs.gemma4_small(vocab_size_per_layer_input=1000), ALL, SOME),
}
BODIES = [SEEDED, SEEDED | {"prompt": prompt_of(70, 2), "echo": True, "seed": 8}]


def save_model(config, folder):
    config = {key: value for key, value in config.items() if key != "vocab_size"}
    served_models.save_with_tokenizer(folder, [], served_models.JSON_CALL, **config)
    return folder


def named(adapters):
    return [word for name, folder in adapters.items() for word in ("--adapter", f"{name}={folder}")]


def replies(server, **fields):
    return [complete(server, body | fields)["choices"][0] for body in BODIES]


def assert_as_alone(model, adapters, cuts, **values):
    alone = {}
    for name, folder in ({"base": None} | adapters).items():
        with serve(model, adapter=folder, **values) as server:
            alone[name] = replies(server)
    assert len({str(each) for each in alone.values()}) == len(alone)
    for cut in cuts:
        with (
            serve(model, *named(adapters), served_model_name="base", **values | cut) as server,
            ThreadPoolExecutor(2 * len(alone)) as clients,
        ):
            together = list(clients.map(lambda name: replies(server, model=name), [*alone] * 2))
            assert together == [*alone.values()] * 2
            # They took far fewer steps than they would one after another.
            metrics = server.metrics()
            assert metrics["shardlm_steps_total"] < 0.8 * metrics["shardlm_generated_tokens_total"]


@pytest.mark.parametrize("weights", ["f32", "q4"])
@pytest.mark.parametrize("kind", MODELS)
def test_adapters_and_the_base_share_a_batch_with_their_own_bits(
    current_peft, tmp_path, kind, weights
):
    config, *options = MODELS[kind]
    model = save_model(config, tmp_path / "model")
    adapters = {name: tmp_path / name for name in ("one", "two")}
    for folder, own in zip(adapters.values(), options, strict=True):
        save_tuned(current_peft, load_base(model), folder, **own)
    cuts = [{}, {"ranks": 3, "stages": 2}] if weights == "f32" else [{"ranks": 2}]
    assert_as_alone(model, adapters, cuts, weights=weights, draft="off")


def test_they_run_on_a_gguf_file_and_with_drafts(current_peft, tmp_path):
    folder = save("qwen3", tmp_path / "model")
    adapters = {name: tmp_path / name for name in ("one", "two")}
    for adapter, own in zip(adapters.values(), (ALL, SOME), strict=True):
        save_tuned(current_peft, load_base(folder), adapter, **own)
    file = export(tmp_path / "model.gguf", model=folder, type="q4_k_m")
    assert_as_alone(file, adapters, [{"ranks": 2, "draft": file}])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return served_models.save_random(tmp_path_factory.mktemp("model"))


@pytest.fixture
def adapters(current_peft, model, tmp_path):
    save_tuned(current_peft, load_base(model), tmp_path / "one", **ALL)
    return {"one": tmp_path / "one", "a/b": shutil.copytree(tmp_path / "one", tmp_path / "lr=1")}


def test_each_has_its_own_pages_template_and_entry(model, adapters):
    (adapters["a/b"] / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    messages = [{"role": "user", "content": "Hi"}]
    # With no --model, the base is the one that they name.
    with serve(None, *named(adapters)) as server:
        client = server.client()
        listed = [(each.id, getattr(each, "parent", None)) for each in client.models.list()]
        assert listed == [(str(model), None), ("one", str(model)), ("a/b", str(model))]
        assert client.models.retrieve("a/b").id == "a/b"
        for expected in (0, 2 * PAGE_TOKENS):
            for name, _ in listed:
                response = complete(server, SEEDED | {"model": name})
                assert (response["model"], cached_tokens(response)) == (name, expected)
        counts = [
            client.chat.completions.create(model=name, messages=messages, max_tokens=1).usage
            for name, _ in listed
        ]
        assert counts[0].prompt_tokens == counts[1].prompt_tokens > counts[2].prompt_tokens == 3
        assert server.json("/tokenize", {"model": "a/b", "messages": messages})["count"] == 3
        absent = server.request("POST", "/v1/completions", SEEDED | {"model": "two"})
        assert (absent.status, b'\\"one\\", \\"a/b\\"' in absent.body) == (404, True)


def test_an_adapters_own_tokenizer_closes_its_thought(current_peft, tmp_path):
    scripts = {"go": ["<think>", "Some long thought", "</think>", "The answer."]}
    base = served_models.save_scripted(tmp_path / "base", scripts, markers=["<think>", "</think>"])
    adapter = tmp_path / "adapter"
    save_tuned(current_peft, load_base(base), adapter)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(base / name, adapter)
    file = base / "tokenizer.json"
    file.write_text(file.read_text().replace("think>", "reserved>"))
    body = {"messages": [{"role": "user", "content": "Hi"}], "model": "tuned", "max_tokens": 30}
    body |= {"chat_template_kwargs": {"cue": "<go>"}, "thinking_token_budget": 2, "temperature": 0}
    with serve(base, adapter=f"tuned={adapter}") as server:
        message = server.json("/v1/chat/completions", body)["choices"][0]["message"]
    assert message["content"] == "The answer."
    assert 0 < len(message["reasoning_content"]) < len("Some long thought")


def test_a_folder_with_an_equals_sign_is_still_one_adapter(model, adapters, tmp_path):
    cache = {"weight_cache": tmp_path / "weights"}
    with serve(model, adapter=adapters["a/b"], **cache) as server:
        alone = bits_of(complete(server, SEEDED))
    for _ in range(2):
        with serve(model, *named(adapters), **cache) as server:
            assert bits_of(complete(server, SEEDED | {"model": "a/b"})) == alone
            assert bits_of(complete(server, SEEDED)) != alone


def refusal(*arguments):
    result = run("serve", "--port", 0, *arguments)
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_bad_lists_of_adapters_are_refused(model, adapters):
    one = adapters["one"]
    assert "each needs a name" in refusal("--adapter", one, *named(adapters))
    assert "each needs a name" in refusal(*named(adapters), "--adapter", one)
    assert "two adapters have the name one" in refusal(*named(adapters), "--adapter", f"one={one}")
    assert "expected DIR, or NAME=DIR" in refusal("--adapter", f"={one}")
    assert "has the base's name" in refusal(*named(adapters), "--served-model-name", "one")
    assert "absent" in refusal("--model", model, "--adapter", "one=absent")
    tiny_models.edit_json(one / "adapter_config.json", base_model_name_or_path="other/model")
    assert "one and a/b name different bases" in refusal(*named(adapters))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "is DoRA"),
        ({"modules_to_save": ["lm_head"]}, "replaces the base's lm_head.weight"),
        ({"vocabulary": 300}, "resizes the base's vocabulary"),
        ({"target_modules": ["lm_head"], "changes": True}, "replaces the base's lm_head.weight"),
    ],
)
def test_one_that_changes_the_base_is_refused_by_name(
    current_peft, model, tmp_path, options, cause
):
    options = dict(options)
    base = load_base(model, options.pop("vocabulary", None))
    base.lm_head.weight.data[-1, -1] += options.pop("changes", False)
    save_tuned(current_peft, base, tmp_path, **options)
    assert cause in refusal("--adapter", f"one={tmp_path}")
