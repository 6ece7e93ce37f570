"""An export and its Modelfile, in Ollama."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest
from transformers import AutoTokenizer

from gguf_folders import export
from program import ROOT, flags, generate, run
from tiny_models import edit_json

OLLAMA = os.environ.get("SHARDLM_OLLAMA", ROOT / ".env/ollama/bin/ollama")
CHATS = [
    [{"role": role, "content": f"Text {index}"} for index, role in enumerate(roles)]
    for roles in (["user"], ["system", "user"], ["system", "user", "assistant", "user"])
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The proxy keeps anything that it might ask of its makers on this machine.
    own = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": f"http://{address}"}
    own["HOME"] = str(tmp_path_factory.mktemp("ollama"))
    command = [OLLAMA, "serve"]
    with (
        subprocess.Popen(command, env=os.environ | own, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://{address}", timeout=300, trust_env=False) as client,
    ):

        def chat_with(modelfile):
            result = run("create", "tuned", "-f", modelfile, program=OLLAMA, env=own)
            assert result.returncode == 0, result.stderr
            request = {"model": "tuned", "stream": False, "keep_alive": 0}
            return lambda **values: client.post("/api/chat", json=request | values).json()

        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    client.get("/")
                    break
                time.sleep(0.05)
            yield chat_with
        finally:
            process.terminate()


def test_ollama_gives_the_templates_own_prompt_and_the_same_reply(ollama, smollm2, tmp_path):
    file = export(tmp_path / "my model.gguf", model=smollm2, type="f16")
    chat = ollama(tmp_path / "my model.Modelfile")
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    for messages in CHATS:
        expected = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        rendered = chat(messages=messages, _debug_render_only=True)
        assert rendered["_debug_info"]["rendered_template"] == expected

    question = "What is 2 + 2? Give only the number."
    [ours] = generate(file, chat=True, prompt=question, max_tokens=30)
    reply = chat(messages=[{"role": "user", "content": question}], options={"num_predict": 30})
    assert (reply["message"]["content"], reply["done_reason"]) == (ours["text"], "stop")


def test_a_templates_text_stays_text_and_its_bos_comes_once(ollama, gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("llama").folder, tmp_path / "model")
    odd = '{% raw %}"""{{ .System }} \\ é\nFROM x{% endraw %}'
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", chat_template="<s>" + odd + turns)
    export(tmp_path / "odd.gguf", model=folder)
    chat = ollama(tmp_path / "odd.Modelfile")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(CHATS[2], tokenize=False)
    rendered = chat(messages=CHATS[2], _debug_render_only=True)
    assert "<s>" + rendered["_debug_info"]["rendered_template"] == expected


def test_a_template_that_numbers_its_turns_gets_no_modelfile(gguf_model, tmp_path):
    folder = shutil.copytree(gguf_model("llama").folder, tmp_path / "model")
    turns = "{% for m in messages %}Round {{ loop.index }}: {{ m.content }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=turns)
    result = run("export", *flags(model=folder, output=tmp_path / "model.gguf"))
    assert (result.returncode, "no form for Ollama" in result.stderr) == (0, True)
    assert not (tmp_path / "model.Modelfile").exists()
