"""Model folders for the tests. They are shared: copy one before changing it."""

import dataclasses
import functools
import os
import signal
from pathlib import Path

import pytest

# A shell's background job ignores SIGINT, and the programs that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise SIGHUP under nohup. A handler, unlike an ignored signal, is not passed on.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# Beside other tests, the threads of PyTorch would spend their time waiting for one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("gguf_folders", "gguf_models", "jobs", "program", "small_runs")
pytest.register_assert_rewrite("agents", "chaos", "coding_task", "reuse", "terminal")


def hub_folder(model_id):
    """The model's folder in the Hugging Face cache, downloaded first if it is not there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ):
        path = try_to_load_from_cache(model_id, name)
        if not isinstance(path, str):
            path = hf_hub_download(model_id, name)
    return Path(path).parent


@pytest.fixture(scope="session")
def smollm2():
    return hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return hub_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(name) is the folder of one of tiny_variants.VARIANTS, saved on first use.
    Keywords change its config."""
    # Imported here so that tests that need no PyTorch start at once.
    import tiny_models
    import tiny_variants

    @functools.cache
    def folder(name, **changes):
        variant = tiny_variants.VARIANTS[name]
        changed = dataclasses.replace(variant, config=variant.config | changes)
        return tiny_models.save(changed, tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture(scope="session")
def gguf_model(tmp_path_factory):
    """gguf_model(name) is one of gguf_folders.MODELS, saved and exported on first use.
    Keywords change its config."""
    import gguf_models

    @functools.cache
    def exported(name, **changes):
        return gguf_models.Exported(name, tmp_path_factory.mktemp(name), **changes)

    return exported


@pytest.fixture
def current_peft():
    """The PEFT of env/references.txt, which stands in for conda-forge's older one in this test."""
    from peft_versions import using_current_peft

    with using_current_peft() as module:
        yield module


@pytest.fixture
def small_run(tmp_path):
    from small_runs import SmallRun

    return SmallRun(tmp_path)


@pytest.fixture
def cluster():
    """Three hosts, as network namespaces."""
    import namespaces

    from program import find_or_skip

    find_or_skip("ip", path=namespaces.SEARCH_PATH)
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    with namespaces.make_cluster(3) as made:
        yield made
