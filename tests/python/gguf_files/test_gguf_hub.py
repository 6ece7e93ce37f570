"""`owner/repo:TAG` against a mock hub."""

import huggingface_hub
import pytest

import llama_cpp
from gguf_models import rewrite
from mock_hub import MockHub
from program import run
from test_hub import hub, user  # noqa: F401

MODEL = MockHub.id
NAMES = [
    "tiny-Q4_K_M.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-UD-Q4_K_XL.gguf",
    "tiny.f16.gguf",
    "tiny-BF16.gguf",
    "mmproj-F16.gguf",
    "a/tiny-Q8_0.gguf",
    "b/tiny-Q8_0.gguf",
    "../tiny-Q2_K.gguf",
]


@pytest.fixture
def repository(hub, gguf_model):  # noqa: F811
    hub.publish(dict.fromkeys(NAMES, gguf_model("qwen3").quantized("Q8_0").read_bytes()))
    return hub


@pytest.fixture
def client(user):  # noqa: F811
    return user


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("Q4_K_M", "tiny-Q4_K_M.gguf"),
        ("ud-q4_k_m", "tiny-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("F16@main", "tiny.f16.gguf"),
        ("b/tiny-Q8_0.gguf", "b/tiny-Q8_0.gguf"),
    ],
)
def test_a_tag_downloads_its_file_alone_and_once(tag, name, repository, client):
    file = client.download(f"{MODEL}:{tag}")
    assert {request.file for request in repository.downloads()} == {name}
    repository.requests.clear()
    assert client.download(f"{MODEL}:{tag}") == file
    assert repository.requests == []
    assert str(file) == huggingface_hub.try_to_load_from_cache(MODEL, name, client.cache)


def test_a_file_that_python_downloaded_needs_no_network(repository, client):
    file = huggingface_hub.hf_hub_download(MODEL, NAMES[0], **client.python_options)
    repository.requests.clear()
    assert (str(client.download(f"{MODEL}:Q4_K_M")), repository.requests) == (file, [])
    assert client.download(f"{MODEL}:BF16").name == "tiny-BF16.gguf"


@pytest.mark.parametrize(
    ("suffix", "words"),
    [
        ("", "has GGUF files: BF16, F16, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL. Choose one"),
        (":Q2_K", "no GGUF file for Q2_K. It has BF16, F16"),
        (":Q8_0", f"Name one, as in {MODEL}:a/tiny-Q8_0.gguf or"),
        (":Q4_K_M@absent", "no branch, tag or commit named 'absent'"),
    ],
)
def test_a_tag_that_names_no_one_file_is_told_the_choices(suffix, words, repository, client):
    assert words in client.error(MODEL + suffix)
    assert repository.downloads() == []


def test_all_the_parts_of_a_file_are_downloaded(repository, client, gguf_model, tmp_path):
    llama_cpp.call(
        "llama-gguf-split",
        "--split-max-tensors",
        9,
        gguf_model("qwen3").file,
        tmp_path / "tiny-F32",
    )
    parts = sorted(tmp_path.glob("tiny-F32-*"))
    repository.publish({f"F32/{part.name}": part.read_bytes() for part in parts})
    first = client.download(f"{MODEL}:F32")
    assert first.name == "tiny-F32-00001-of-00003.gguf"
    assert [part.read_bytes() for part in sorted(first.parent.iterdir())] == [
        part.read_bytes() for part in parts
    ]


def test_a_plan_and_a_refusal_take_only_the_header(repository, client, gguf_model, tmp_path):
    # A header that takes more than one request.
    file = rewrite(gguf_model("qwen3").file, tmp_path / "a.gguf", general__license="x" * 1_500_000)
    other = rewrite(file, tmp_path / "b.gguf", general__architecture="mamba")
    repository.publish({"a-F32.gguf": file.read_bytes(), "b-F16.gguf": other.read_bytes()})
    environment = {"HF_HUB_CACHE": str(client.cache), "HF_ENDPOINT": repository.url}
    plan = run("plan", "--model", f"{MODEL}:F32", "--json", env=environment)
    assert (plan.returncode, plan.stdout) == (0, run("plan", "--model", file, "--json").stdout)
    assert "mamba" in client.error(f"{MODEL}:F16")
    assert list(client.cache.glob("*/blobs/*")) == []


def test_offline_mode_finds_what_is_cached_and_asks_for_nothing(repository, client):
    file = client.download(f"{MODEL}:Q4_K_XL")
    repository.requests.clear()
    client.env["HF_HUB_OFFLINE"] = "1"
    assert client.download(f"{MODEL}:Q4_K_XL") == file
    assert "offline mode forbids" in client.error(f"{MODEL}:BF16")
    assert repository.requests == []
