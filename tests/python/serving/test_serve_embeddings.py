"""/v1/embeddings, against sentence-transformers."""

import json
import shutil

import numpy
import openai
import pytest
import torch

import gguf_models
import served_models
import tiny_configs
import tiny_models
from gguf_folders import export, save
from mock_hub import MockHub
from program import run
from references import with_references
from server import serve
from training_reference import load_model

TEXTS = ["Hi", " Ein längerer Satz, 🙂\n", "".join(f"line {n}\n" for n in range(90))]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def write_recipe(folder, pooling, modules=("Transformer", "Pooling", "Normalize"), **files):
    """As Qwen3-Embedding's folder has it."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(modules) if index > 0)]
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(zip(paths, modules, strict=True))
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    files |= {"modules": listed, "1_Pooling/config": {"word_embedding_dimension": 64} | pooling}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def save_decoder(folder, config):
    """With no head and no prefix to its names, as embedding models are published."""
    config = {key: value for key, value in config.items() if key != "vocab_size"}
    config |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
    served_models.save_with_tokenizer(folder, [], served_models.JSON_CALL, **config)
    (folder / "chat_template.jinja").rename(folder / "unused.jinja")
    tiny_models.edit_json(folder / "tokenizer_config.json", pad_token=served_models.OTHER_EOS)
    tiny_models.edit_tensors(
        folder,
        lambda tensors: {
            name.removeprefix("model."): tensor
            for name, tensor in tensors.items()
            if name.startswith("model.")
        },
    )
    return folder


def encode_with_reference(folders, texts):
    from sentence_transformers import SentenceTransformer

    # One more, as the library itself saves it today.
    SentenceTransformer(folders["chat"], device="cpu").save(folders["saved"])
    return {
        name: SentenceTransformer(folder, device="cpu").encode(texts, batch_size=1).tolist()
        for name, folder in folders.items()
        if name != "chat"
    }


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    place = tmp_path_factory.mktemp("embeddings")
    last = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    prompts = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
    qwen3 = tiny_configs.llama("qwen3", head_dim=16)
    made = {
        "last": write_recipe(save_decoder(place / "last", qwen3), last),
        "all": write_recipe(
            save_decoder(place / "all", tiny_configs.llama("mistral", sliding_window=70)),
            {"pooling_mode": MODES},
            ("Transformer", "Pooling"),
        ),
        "prompted": write_recipe(
            save_decoder(place / "prompted", tiny_configs.qwen3_5()),
            {"pooling_mode_mean_tokens": True},
            config_sentence_transformers=prompts,
        ),
        "chat": write_recipe(
            save_decoder(place / "chat", qwen3), last, config_sentence_transformers=prompts
        ),
        "saved": place / "saved",
    }
    (made["chat"] / "unused.jinja").rename(made["chat"] / "chat_template.jinja")
    return made


@pytest.fixture(scope="module")
def expected(folders):
    return with_references(encode_with_reference, folders, TEXTS)


def embed(server, texts, **options):
    response = server.client().embeddings.create(model="", input=texts, **options)
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return numpy.array([item.embedding for item in response.data], numpy.float32)


@pytest.mark.parametrize("name", ["last", "all", "prompted", "saved"])
def test_vectors_are_those_of_sentence_transformers_on_any_cut(folders, expected, name):
    with serve(folders[name]) as server:
        ours = embed(server, TEXTS)
        numpy.testing.assert_allclose(ours, expected[name], atol=1e-4, rtol=1e-4)
        assert (embed(server, TEXTS[2], encoding_format="float") == ours[2]).all()
    with serve(folders[name], ranks=3, stages=2) as server:
        assert (embed(server, TEXTS * 30) == numpy.tile(ours, (30, 1))).all()


@pytest.fixture(scope="module")
def server(folders):
    with serve(folders["last"], max_context=1024) as server:
        yield server


def test_token_ids_fewer_dimensions_and_usage(server):
    whole = embed(server, TEXTS[:2])
    ids = [server.json("/tokenize", {"prompt": text})["tokens"] for text in TEXTS[:2]]
    assert (embed(server, ids) == whole).all()
    start = whole[:, :10] / numpy.linalg.norm(whole[:, :10], axis=1, keepdims=True)
    numpy.testing.assert_allclose(embed(server, ids, dimensions=10), start, atol=1e-6)
    usage = server.json("/v1/embeddings", {"input": ids})["usage"]
    assert usage == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "input", "is missing"),
        ({"input": []}, "input", "empty list"),
        ({"input": ["a", ""]}, "input", "empty text"),
        ({"input": [[1], []]}, "input", "input[1]"),
        ({"input": [[10**6]]}, "input", "input[0]"),
        ({"input": ["a"] * 1025}, "input", "more than 1024"),
        ({"input": ["a", "a" * 1024]}, "input", "input[1]: this model's maximum context length"),
        ({"input": "a", "dimensions": 65}, "dimensions", "have 64"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
    ],
)
def test_bad_requests_name_their_cause(server, body, param, cause):
    response = server.request("POST", "/v1/embeddings", body)
    error = json.loads(response.body)["error"]
    assert (response.status, error["param"], cause in error["message"]) == (400, param, True), error


def test_a_model_either_embeds_or_replies(server, tmp_path):
    with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
        server.client().completions.create(model="", prompt="Hi")
    with (
        serve(served_models.save_random(tmp_path)) as other,
        pytest.raises(openai.BadRequestError, match="was not trained to embed"),
    ):
        embed(other, "Hi")


def test_a_model_with_no_final_norm_embeds_its_mixed_streams(tmp_path):
    config = {key: value for key, value in tiny_configs.qwen4().items() if key != "vocab_size"}
    served_models.save_with_tokenizer(tmp_path, [], served_models.JSON_CALL, **config)
    write_recipe(tmp_path, {"pooling_mode": "lasttoken"}, ("Transformer", "Pooling"))
    ids = [5, 6, 7, 8]
    with torch.no_grad():
        states = load_model(tmp_path).model(torch.tensor([ids])).last_hidden_state
    with serve(tmp_path) as server:
        numpy.testing.assert_allclose(embed(server, ids), states[:, -1], atol=1e-4)


def test_a_recipe_that_cannot_be_followed_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["last"], tmp_path / "model")
    write_recipe(folder, {}, ("Transformer", "Pooling", "Dense"))
    assert "module 2 is Dense" in run("serve", "--model", folder).stderr
    assert "no use" in run("serve", "--model", folders["all"], "--prefix-cache", tmp_path).stderr
    write_recipe(folder, {"pooling_mode": "median"})
    assert "median" in run("serve", "--model", folder).stderr


def test_a_text_that_is_not_finite_fails_alone(folders, tmp_path):
    folder = shutil.copytree(folders["last"], tmp_path / "model")

    def damage(tensors):
        tensors["embed_tokens.weight"][7] = float("nan")
        return tensors

    tiny_models.edit_tensors(folder, damage)
    with serve(folder) as server:
        before = embed(server, [[1, 2, 3]])
        with pytest.raises(openai.InternalServerError, match="not finite"):
            embed(server, [[1, 2, 3], [7] * 40])
        assert (embed(server, [[1, 2, 3]]) == before).all()


@pytest.mark.parametrize(("number", "mode"), [(1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_a_gguf_file_states_its_pooling_too(tmp_path, number, mode):
    folder = write_recipe(save("qwen3", tmp_path / "model"), {"pooling_mode": mode})
    plain = export(tmp_path / "plain.gguf", model=folder, type="f16")
    file = gguf_models.rewrite(plain, tmp_path / "model.gguf", qwen3__pooling_type=number)
    with serve(folder) as reference, serve(file, weights="f32") as server:
        numpy.testing.assert_allclose(
            embed(server, TEXTS[:2]), embed(reference, TEXTS[:2]), atol=2e-3
        )


def test_the_recipe_is_downloaded_even_if_the_rest_was_cached(folders, server, tmp_path):
    hub, folder = MockHub(), folders["last"]
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.publish({str(path.relative_to(folder)): path.read_bytes() for path in files})
    with hub.front, hub.store:
        for home in ("fresh", "cached"):
            env = {"HF_HUB_CACHE": str(tmp_path / home), "HF_ENDPOINT": hub.url}
            if home == "cached":
                run("generate", "--model", MockHub.id, "--prompt", "Hi", env=env)
                assert list((tmp_path / home).rglob("model.safetensors"))
            with serve(MockHub.id, env=env) as downloaded:
                assert (embed(downloaded, "Hi") == embed(server, "Hi")).all()
