"""chat as a person meets it, on a pseudo-terminal: keys, pastes, thoughts and files."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import served_models
from jobs import assert_nothing_is_left, own_launch
from program import SHARDLM, flags, run
from terminal import (
    ALT_ENTER,
    CTRL_C,
    CTRL_D,
    CTRL_Y,
    CTRL_Z,
    ESCAPE_SEQUENCE,
    PASTES_ON,
    UP,
    on_terminal,
    pasted,
    visible_lines,
)

PROMPT = "\n\n> "
DIM = r"\x1b\[2m(.*?)\x1b\[0m"
SCRIPTS = {
    "plain": ["Noted."],
    "muse": ["<think>\nLet me see.\n</think>\n\nThe ranks."],
    "escape": ["A\x1b]0;title\x07 \x9b2J\rb\tç."],
}
# A message may name its script. With no cue the model writes "!" for ever, and only a message that
# starts with "read" is read whole.
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content if message.content.startswith("read") else message.content[:40] }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% set last = messages[-1].content %}
{%- if last in ["muse", "escape"] %}<{{ last }}>{% elif last != "endless" %}<plain>{% endif %}
{%- endif %}"""


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    served_models.save_scripted(folder, SCRIPTS, num_hidden_layers=2, max_position_embeddings=2**19)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def chat(model, env=None, launch=((), ()), stdout=None, **values):
    before, after = launch
    command = [*before, SHARDLM, "chat", *flags(model=model, threads=1, **values), *after]
    with on_terminal(*command, env=env, **{"stdout": stdout} if stdout else {}) as terminal:
        terminal.expect(PROMPT)
        yield terminal
        if terminal.process.returncode is None:
            terminal.type(CTRL_D)
            assert terminal.finish() == 0


def say(terminal, keys):
    """Returns all that is shown up to the next prompt."""
    terminal.type(keys + "\r")
    return terminal.expect(PROMPT)


def saved(terminal):
    assert "Saved" in say(terminal, "/save saved.jsonl")
    row = json.loads(Path("saved.jsonl").read_text())
    Path("saved.jsonl").unlink()
    return row["messages"]


def questions(terminal):
    return [message["content"] for message in saved(terminal) if message["role"] == "user"]


def turn(question, answer="Noted."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def rank_processes(terminal):
    """Rank 0 is the one that has the terminal, and comes first."""
    found = [terminal.process.pid]
    for pid in found:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            found += map(int, children.read_text().split())
    ranks = [pid for pid in found[1:] if Path(f"/proc/{pid}/exe").samefile(SHARDLM)]
    device = Path(os.ttyname(terminal.device))
    return sorted(ranks, key=lambda pid: Path(f"/proc/{pid}/fd/0").readlink() != device)


# Messages.


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_paste_is_one_message_that_waits_for_enter(reciter, ranks):
    long = "".join(f"Zeile {number}: größer, 大きい\t🙂\n" for number in range(3000)) + "end"
    assert len(long.encode()) > 100_000
    pastes = {
        "one\rtwo\r\nthree\n\n\tfour\r": "one\ntwo\nthree\n\n\tfour",
        "/exit\r/reset": "/exit\n/reset",
        '"""A docstring."""': '"""A docstring."""',
        f"keys {CTRL_C}{CTRL_D}{UP} are text": f"keys {CTRL_C}{CTRL_D}{UP} are text",
        long: long,
    }
    with chat(reciter, ranks=ranks, env={"LC_ALL": "C"}) as terminal:
        assert PASTES_ON in terminal.output
        for paste in pastes:
            say(terminal, pasted(paste))
        say(terminal, "Before " + pasted("a\rb\r") + "aftex\x7fr")
        say(terminal, UP + UP)
        assert questions(terminal) == [*pastes.values(), "Before a\nb\nafter", long]


def test_several_lines_can_be_typed(reciter):
    typed = {
        '"""one\r\r/exit\r\n\ttwo"""': "one\n\n/exit\n\ttwo",
        '"""\rapart\r"""': "apart",
        '"""/word"""': "/word",
        '"""' + pasted('"""Doc."""') + '\r"""': '"""Doc."""',
        f"up{ALT_ENTER}down": "up\ndown",
    }
    with chat(reciter) as terminal:
        for keys in typed:
            say(terminal, keys)
        assert questions(terminal) == list(typed.values())


def test_a_pipe_has_one_message_a_line_and_sends_unknown_words(reciter):
    result = run("chat", *flags(model=reciter), stdin='"""a\n/word\n/save piped.jsonl\n')
    assert (result.returncode, result.stdout) == (0, "Noted.\nNoted.\n")
    assert json.loads(Path("piped.jsonl").read_text())["messages"] == turn('"""a') + turn("/word")


def test_what_is_typed_during_loading_or_a_reply_is_kept_whole(reciter):
    ahead = "line\n" * 2000 + "end"
    with on_terminal(SHARDLM, "chat", *flags(model=reciter, ranks=2, threads=1)) as terminal:
        terminal.expect(PASTES_ON)
        terminal.type(pasted("early\rlines") + "\rendless\r")
        terminal.expect("!!!")
        terminal.type(pasted(ahead) + "\rhalf" + CTRL_C)
        terminal.expect("Noted." + PROMPT)
        say(terminal, " done")
        assert questions(terminal) == ["early\nlines", "endless", ahead, "half done"]


def test_an_unknown_command_is_told_of_and_a_path_is_sent(reciter):
    with chat(reciter) as terminal:
        assert "not sent: /retyr is no command" in say(terminal, "/retyr")
        assert "not sent: there is no message" in say(terminal, "/retry")
        assert "not saved: name a file" in say(terminal, "/save")
        listed = say(terminal, "/help")
        assert all(word in listed for word in ["/retry", "/save FILE", "/load FILE", "/undo"])
        say(terminal, "/etc/hosts is what?")
        assert questions(terminal) == ["/etc/hosts is what?"]


# Ctrl-C, and the other ways out.


def assert_ctrl_c_stops_a_reply(terminal):
    terminal.type("endless\r")
    shown = terminal.expect("!!!")
    terminal.type(CTRL_C)
    shown += terminal.expect(PROMPT)
    say(terminal, "more")
    question, reply = turn("endless", "!" * shown.count("!"))
    assert saved(terminal) == [question, reply | {"weight": 0}, *turn("more")]


@pytest.mark.parametrize("cut", [{}, {"ranks": 2}, {"ranks": 2, "stages": 2}], ids=str)
def test_ctrl_c_stops_a_reply_which_stays(reciter, cut):
    with chat(reciter, **cut) as terminal:
        assert_ctrl_c_stops_a_reply(terminal)


def test_ctrl_c_stops_a_reply_across_hosts(reciter, cluster):
    with chat(reciter, launch=own_launch(cluster, "host0,host1")) as terminal:
        assert_ctrl_c_stops_a_reply(terminal)
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize("cut", [{}, {"ranks": 2, "stages": 2}], ids=str)
def test_a_long_prompt_shows_progress_and_can_be_stopped(reciter, cut):
    with chat(reciter, **cut) as terminal:
        say(terminal, "first")
        terminal.type(pasted("read this\n" * 38_000) + "\r")
        assert re.search(
            r"the prompt \[[= ]{20}\] \d+ of 380\d{3} tokens$", terminal.expect(" tokens")
        )
        terminal.type(CTRL_C)
        assert visible_lines(terminal.expect(PROMPT))[0].startswith("Stopped before the reply")
        assert saved(terminal) == turn("first")
        terminal.type("/retry\r")
        terminal.expect("Reading the prompt [")
        terminal.type(CTRL_C)
        terminal.expect(PROMPT)
        say(terminal, "second")
        assert saved(terminal) == turn("first") + turn("second")


def test_ctrl_c_at_the_prompt_clears_the_line_or_says_how_to_leave(reciter):
    with chat(reciter) as terminal:
        terminal.type(CTRL_C)
        terminal.expect("Ctrl-D or /exit leaves.\n> ")
        say(terminal, "dropped" + pasted("a\rb") + CTRL_C + "kept")
        say(terminal, "regretted" + CTRL_C + CTRL_Y)
        say(terminal, '"""given\rup' + CTRL_C + "last")
        assert questions(terminal) == ["kept", "regretted", "last"]


def test_ctrl_c_spares_the_reader_of_the_replies(reciter):
    command = shlex.join([str(SHARDLM), "chat", *flags(model=reciter, threads=1)])
    with on_terminal("sh", "-c", command + " | tee replies") as terminal:
        terminal.expect(PROMPT)
        terminal.type("endless\r")
        terminal.expect("!!!")
        terminal.type(CTRL_C + "muse\r" + CTRL_D)
        assert terminal.finish() == 0
    assert Path("replies").read_text().lstrip("!") == f"\n{SCRIPTS['muse'][0]}\n"


def test_a_second_ctrl_c_leaves_if_a_rank_hangs(reciter):
    with chat(reciter, ranks=2) as terminal:
        os.kill(rank_processes(terminal)[1], signal.SIGSTOP)
        # A Ctrl-C that comes before the first step simply stops the reply.
        while True:
            terminal.type("endless\r")
            terminal.expect("endless\n")
            time.sleep(0.1)
            terminal.type(CTRL_C)
            if terminal.expect("Stopp") and terminal.expect(" ") == "ing ":
                break
        terminal.expect("Ctrl-C again leaves")
        terminal.type(CTRL_C)
        assert terminal.finish() == 130


def test_ctrl_c_leaves_if_the_rank_that_reads_it_is_frozen(reciter):
    with chat(reciter, ranks=2) as terminal:
        os.kill(rank_processes(terminal)[0], signal.SIGSTOP)
        terminal.wait_until(lambda: terminal.type(CTRL_C) or terminal.process.poll())
        assert terminal.finish() == 130


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_and_restores_the_terminal(reciter, ranks, number):
    with chat(reciter, ranks=ranks, stdout=subprocess.DEVNULL) as terminal:
        terminal.process.send_signal(number)
        assert terminal.finish() == 128 + number


def test_an_error_restores_the_terminal(reciter):
    with chat(reciter, ranks=2) as terminal:
        os.kill(rank_processes(terminal)[0], signal.SIGKILL)
        assert terminal.finish() == 1
    with on_terminal(SHARDLM, "chat", "--model", "./missing") as terminal:
        assert terminal.finish() == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_z_lends_the_terminal_to_the_shell(reciter, ranks):
    command = shlex.join([str(SHARDLM), "chat", *flags(model=reciter, ranks=ranks, threads=1)])
    with on_terminal("sh", "-mc", f"{command}; echo suspended; read line; fg") as terminal:
        terminal.expect(PROMPT)
        terminal.type(CTRL_Z)
        terminal.expect("suspended\n")
        assert terminal.has_first_modes()
        terminal.type("\r")
        terminal.expect(PASTES_ON)
        assert_ctrl_c_stops_a_reply(terminal)
        terminal.type(CTRL_D)
        assert terminal.finish() == 0


def test_with_a_pipe_ctrl_c_ends_it(reciter):
    command = shlex.join([str(SHARDLM), "chat", *flags(model=reciter, threads=1)])
    with on_terminal("bash", "-c", f"exec {command} < <(echo endless)") as terminal:
        terminal.expect("!!!")
        terminal.type(CTRL_C)
        assert terminal.finish() == 130


# Replies.

THOUGHT_SHOWN = ["Thinking...", "Let me see.", "...done thinking.", "", "The ranks.", "", "> "]
THOUGHT_SAVED = {"role": "assistant", "content": "The ranks.", "reasoning_content": "Let me see."}

# What gives the form away in a template, and a reply's texts, with special tokens between them.
THOUGHTS = {
    "special tags": ("<think>", ["<think>", "Let me see.", "</think>", "The ranks."]),
    "mistral": ("[THINK]", ["[THINK]", "Let me see.", "[/THINK]", "The ranks."]),
    "gemma4": (
        "<|turn><|channel>",
        ["<|channel>", "thought\nLet me see.", "<channel|>", "The ranks."],
    ),
    "harmony": (
        "<|channel|><|message|>",
        [
            "<|channel|>",
            "analysis<|message|>Let me see.",
            "<|end|>",
            "<|start|>assistant<|channel|>final<|message|>The ranks.",
        ],
    ),
}


def assert_thought_is_apart(terminal):
    shown = say(terminal, "muse")
    assert re.sub(ESCAPE_SEQUENCE, "", shown).split("\n")[1:] == THOUGHT_SHOWN
    assert saved(terminal)[1] == THOUGHT_SAVED
    return "".join(re.findall(DIM, shown))


def test_a_thought_is_dim_and_has_a_label(reciter):
    with chat(reciter) as terminal:
        assert assert_thought_is_apart(terminal) == "Thinking...Let me see....done thinking."
    with chat(reciter, env={"NO_COLOR": "1"}) as terminal:
        assert assert_thought_is_apart(terminal) == ""


@pytest.mark.parametrize("form", THOUGHTS)
def test_so_is_one_with_other_markers(form, tmp_path):
    sign, script = THOUGHTS[form]
    model = served_models.save_scripted(tmp_path / "model", {"muse": script}, markers=script[::2])
    turns = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(f"Use {sign}.{turns}<muse>")
    with chat(model) as terminal:
        assert "Let me see." in assert_thought_is_apart(terminal)


def test_a_reply_cannot_drive_the_terminal_but_is_saved_and_piped_as_it_is(reciter):
    [written] = SCRIPTS["escape"]
    shown = "A\\x1b]0;title\\x07 \\x9b2Jb\tç.\n"
    with chat(reciter) as terminal:
        assert shown in say(terminal, "escape")
        assert saved(terminal) == turn("escape", written)
        say(terminal, "/save kept.jsonl")
        assert shown in say(terminal, "/load kept.jsonl")
    with Path("replies").open("wb") as replies, chat(reciter, stdout=replies) as terminal:
        terminal.type("escape\r")
        terminal.expect(PROMPT)
    assert Path("replies").read_bytes() == f"{written}\n".encode()
    options = flags(model=reciter, prompt="escape", chat=True)
    with on_terminal(SHARDLM, "generate", *options) as terminal:
        assert shown in terminal.expect("first token")


def test_a_conversation_with_a_cut_reply_is_saved_over_its_own_file(reciter):
    lines = "endless\n/save own\n/save own\n/load own\nmore\n/save own\n"
    result = run("chat", *flags(model=reciter, max_tokens=3), stdin=lines)
    assert result.returncode == 0, result.stderr


def test_no_key_types_junk_freezes_the_chat_or_loses_a_message(reciter):
    word_left, page_up, f9, stop_output = "\x1b[1;5D", "\x1b[5~", "\x1b[20~", "\x13"
    with chat(reciter) as terminal:
        say(terminal, f"one three{word_left}{page_up}{f9}two ")
        terminal.type(f'{stop_output}"""first\rsecond')
        terminal.expect("second")
        terminal.type(CTRL_C)
        terminal.expect("brings it back")
        say(terminal, UP)
        assert questions(terminal) == ["one two three", "first\nsecond"]


def test_a_reply_that_is_cut_off_says_why(reciter):
    with chat(reciter, max_tokens=20) as terminal:
        assert "cut off" not in say(terminal, "short")
        assert "cut off at its limit of 20 tokens" in say(terminal, "endless")
        assert [message.get("weight") for message in saved(terminal)] == [None, None, None, 0]
    with chat(reciter, max_context=128) as terminal:
        assert "the context of 128 tokens is full" in say(terminal, "endless")
        assert "not sent: " in say(terminal, "read " * 40)
        assert questions(terminal) == ["endless"]


def test_retry_gives_a_new_reply_in_the_place_of_the_last(tmp_path):
    model = served_models.save_random(tmp_path / "model")
    with chat(model, max_tokens=16, ignore_eos=True, seed=1) as terminal:
        versions = []
        for line in ["Why?", "/retry", "/retry", "/undo"]:
            say(terminal, line)
            question, reply = saved(terminal)
            assert question["content"] == "Why?"
            versions.append(reply["content"])
    assert len(set(versions)) == 3
    assert versions[3] == versions[1]


# Files.


def test_the_whole_conversation_is_saved_as_a_row_that_train_reads(reciter, tmp_path):
    system = [{"role": "system", "content": "Be brief."}]
    home = {"HOME": str(tmp_path)}
    with chat(reciter, env=home, system="Be brief.", max_context=128, ranks=2) as terminal:
        shown = "".join(say(terminal, line) for line in ["muse", "one", "two", "three", "four"])
        assert "the oldest turns are forgotten" in shown
        say(terminal, "/save ~/my chat.jsonl")
    [line] = Path("my chat.jsonl").read_text().splitlines()
    later = turn("one") + turn("two") + turn("three") + turn("four")
    assert json.loads(line) == {"messages": [*system, turn("muse")[0], THOUGHT_SAVED, *later]}

    Path("plain.jinja").write_text(served_models.TEMPLATE)
    options = {"data": "my chat.jsonl", "chat_template": "plain.jinja", "dry_run": True}
    result = run("train", *flags(model=reciter, json=True, **options))
    assert result.returncode == 0, result.stderr
    [row] = json.loads(result.stdout)["data"]
    tokenizer = Tokenizer.from_file(str(reciter / "tokenizer.json"))
    learned = tokenizer.decode([label for label in row["labels"] if label >= 0])
    assert learned == "<think>Let me see.</think>The ranks." + "Noted." * 4


def test_only_this_conversations_file_is_replaced_without_asking(reciter):
    Path("notes.txt").write_text("Mine")
    Path("notes.txt").chmod(0o600)
    Path("link").symlink_to("notes.txt")
    with chat(reciter) as terminal:
        say(terminal, "one")
        for refusal in ["\r", "no\r", "y" + CTRL_C]:
            terminal.type("/save link\r")
            terminal.expect("[y/N] ")
            terminal.type(refusal)
            assert "not saved" in terminal.expect(PROMPT)
            assert Path("notes.txt").read_text() == "Mine"
        assert "Saved 2 messages" in say(terminal, "/save link\ry")
        say(terminal, "two")
        assert "Saved 4 messages" in say(terminal, "/save 'notes.txt'")
        say(terminal, "/reset")
        say(terminal, "other")
        assert "not saved" in say(terminal, "/save notes.txt\rn")
        say(terminal, "/load notes.txt")
        say(terminal, "three")
        assert "Saved 6 messages" in say(terminal, "/save notes.txt")
        assert "not saved: .: is a folder" in say(terminal, "/save .")
        assert "not saved: no/such: cannot be written" in say(terminal, "/save no/such")
    assert (Path("link").is_symlink(), Path("notes.txt").stat().st_mode & 0o777) == (True, 0o600)
    assert sorted(map(str, Path().iterdir())) == ["link", "notes.txt"]

    before = Path("notes.txt").read_text()
    result = run("chat", *flags(model=reciter), stdin="one\n/save notes.txt\ny\n")
    assert (result.returncode, Path("notes.txt").read_text()) == (2, before)


def test_a_bad_file_is_named_and_nothing_is_lost(reciter):
    row = json.dumps({"messages": turn("loaded")})
    faults = {
        "": "is empty",
        "Some words": "is no conversation",
        '{"text": "a"}': "is no conversation",
        row[:-9]: "bad:1",
        f"{row}\n{row}\n": "has 2 rows",
        '{"messages": []}': "has no messages",
        '{"messages": [{"role": "user", "content": 7}]}': "messages[0].content must be a string",
        '{"messages": [{"role": "elf", "content": "a"}]}': "messages[0].role must be",
        " " * (2**24 + 1): "is larger than 16 MiB",
    }
    with chat(reciter) as terminal:
        say(terminal, "mine")
        assert "not loaded: bad: " in say(terminal, "/load bad")
        for text, cause in faults.items():
            Path("bad").write_text(text)
            shown = say(terminal, "/load bad")
            assert "not loaded: bad" in shown
            assert cause in shown
        assert saved(terminal) == turn("mine")


def test_load_takes_an_edited_file_and_undo_brings_back_what_was_replaced(reciter):
    messages = [{"role": "system", "content": "Süß"}, turn("muse")[0]]
    messages.append(THOUGHT_SAVED | {"weight": 0})
    text = json.dumps({"messages": messages}, indent=2, ensure_ascii=False)
    Path("from page.json").write_text("\ufeff" + text + "\n\n", newline="\r\n")
    with chat(reciter) as terminal:
        say(terminal, "first")
        assert "You: muse\nThe ranks." in say(terminal, "/load from\\ page.json")
        assert saved(terminal) == messages
        say(terminal, "/reset")
        say(terminal, "third")
        for expected in [messages, turn("first"), turn("third")]:
            say(terminal, "/undo")
            assert saved(terminal) == expected
