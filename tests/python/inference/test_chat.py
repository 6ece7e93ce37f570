"""chat, from a pipe and on a terminal."""

import json
import os
import pty
import select
import shutil
import subprocess
import termios
import time

import pytest

from program import SHARDLM, flags, generate, run, write_json_lines
from tiny_models import edit_json


def reply_to(model, tmp_path, *turns, system=None):
    """What `generate` answers to a conversation that starts with the user."""
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    path = write_json_lines(tmp_path / "conversation.jsonl", [{"messages": messages}])
    return generate(model, input=path, max_tokens=12)[0]["text"]


def test_each_reply_is_that_of_the_whole_conversation(smollm2, tmp_path):
    system = "Be brief."
    first = reply_to(smollm2, tmp_path, "My name is Ada.", system=system)
    second = reply_to(smollm2, tmp_path, "My name is Ada.", first, "Who am I?", system=system)
    afresh = reply_to(smollm2, tmp_path, "Who am I?", system=system)
    assert second != afresh

    lines = "My name is Ada.\r\n\nWho am I?\n/reset\nWho am I?\n/exit\nnever read\n"
    result = run("chat", *flags(model=smollm2, system=system, max_tokens=12, ranks=3), stdin=lines)
    assert (result.returncode, result.stdout) == (0, f"{first}\n{second}\n{afresh}\n")


def test_a_full_context_forgets_the_oldest_turns(smollm2, tmp_path):
    model = shutil.copytree(smollm2, tmp_path / "model")
    edit_json(model / "config.json", max_position_embeddings=80)
    lines = "Name a colour, please, and say why.\nName a tree, please, and say why.\n"
    result = run("chat", *flags(model=model, max_tokens=12), stdin=lines)
    assert result.returncode == 0
    assert "oldest turns are forgotten" in result.stderr
    assert result.stdout.endswith(reply_to(model, tmp_path, lines.splitlines()[1]) + "\n")


def test_a_loaded_conversation_goes_on_with_the_turns_that_fit(smollm2, tmp_path):
    turns = [text for number in range(200) for text in (f"Say {number}.", f"{number}.")]
    roles = ["user", "assistant"] * 200
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    path = write_json_lines(tmp_path / "long.jsonl", [{"messages": messages}])
    options = flags(model=smollm2, max_tokens=12, max_context=120, system="Be brief.")
    result = run("chat", *options, stdin=f"/load {path}\nWhat did I ask first?\n/save {path}\n")
    # With 30 tokens kept for the reply, there is room for three of the old turns.
    reply = reply_to(smollm2, tmp_path, *turns[-6:], "What did I ask first?", system="Be brief.")
    assert (result.returncode, result.stdout) == (0, reply + "\n")
    saved = [message["content"] for message in json.loads(path.read_text())["messages"]]
    assert saved == ["Be brief.", *turns, "What did I ask first?", reply]


def test_a_system_message_joins_the_first_turn_if_the_template_has_no_place_for_it(
    smollm2, tmp_path
):
    model = shutil.copytree(smollm2, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for message in messages %}"
        "{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n"
    )
    result = run(
        "chat", *flags(model=model, system="I am Ada.", max_tokens=12), stdin="Who am I?\n"
    )
    assert result.stdout == reply_to(model, tmp_path, "I am Ada.\n\nWho am I?") + "\n"


def test_a_model_without_a_template_is_refused(gpt2):
    result = run("chat", *flags(model=gpt2, ranks=2), stdin="Hello\n")
    assert result.returncode == 2
    assert "chat template" in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_lines_can_be_edited_and_recalled_on_a_terminal(smollm2, tmp_path, ranks):
    controller, terminal = pty.openpty()
    command = [SHARDLM, "chat", *flags(model=smollm2, max_tokens=12, ranks=ranks)]
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C"}
    with subprocess.Popen(
        command, stdin=terminal, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:

        def type_at_prompt(keys):
            shown = b""
            while not shown.endswith(b"\n> "):
                assert select.select([controller], [], [], 60)[0], shown
                shown += os.read(controller, 4096)
            # The editor shows its prompt just before it takes over the terminal.
            while termios.tcgetattr(terminal)[3] & termios.ICANON:
                assert process.poll() is None
                time.sleep(0.001)
            os.write(controller, keys.encode())

        try:
            # Ctrl-A goes to the start of the line, and the up arrow recalls earlier ones.
            type_at_prompt("is a café?x\x7f\x01What \r")
            type_at_prompt("/reset\r")
            type_at_prompt("\x1b[A\x1b[A\r")
            type_at_prompt("\x04")
            replies = process.communicate(timeout=60)[0].decode()
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)
    assert process.returncode == 0
    assert replies == 2 * (reply_to(smollm2, tmp_path, "What is a café?") + "\n")
