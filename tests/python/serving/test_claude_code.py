"""Claude Code finishes a task against a scripted model, and its prompts are read once."""

import copy
import dataclasses
import json

import pytest

import agent_models
import coding_task
import reuse
from agent_models import call
from agents import MODEL, Session
from claude_code import BILLING, ClaudeCode, as_chat
from recorder import Recorder
from server import serve


def read(path):
    return call("Read", file_path=str(path))


def edit(path, old, new):
    return call("Edit", file_path=str(path), old_string=old, new_string=new)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claude")
    return coding_task.carry_out(ClaudeCode(folder), read, edit, folder / "model")


@pytest.fixture(scope="module")
def busy_session(session, tmp_path_factory):
    """With --print it makes no side requests, so one of another run follows each turn. And each
    request has a billing line of its own, as in some of its releases."""
    folder = tmp_path_factory.mktemp("aside")
    agent = ClaudeCode(folder)
    agent.options = ("--tools", "")
    aside = Session(agent, ["Name this session."], session.replies, folder / "model").exchanges[-1]

    def numbered(request, number):
        body = request.json
        assert body["system"][0]["text"].startswith(BILLING)
        body["system"][0]["text"] += f" cch={number:05};"
        if request is aside:
            body["messages"][0]["content"] = f"Name a session that is at step {number}."
        return dataclasses.replace(request, body=json.dumps(body).encode(), headers={})

    requests = [each for turn in session.exchanges if turn.body for each in (turn, aside)]
    busy = copy.copy(session)
    busy.exchanges = [numbered(request, number) for number, request in enumerate(requests)]
    return busy


def test_it_reads_and_edits_a_file(session):
    coding_task.assert_finished(session)


@pytest.mark.parametrize("kind", agent_models.KINDS)
def test_what_a_turn_shares_with_an_earlier_one_is_not_read_again(busy_session, kind, tmp_path):
    turns = reuse.replay(busy_session, kind, tmp_path, as_chat)
    reuse.assert_read_once(turns[::2])


def test_it_goes_on_after_a_picture_and_compacts_a_full_context(tmp_path):
    agent = ClaudeCode(tmp_path)
    picture = agent.project / "dot.gif"
    picture.write_bytes(b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;")
    model = agent_models.save(tmp_path / "model", [read(picture), "It is a dot."])
    # Beside the 18,000 tokens of its own, the context has room for one of these.
    prompt = "Look at dot.gif. " + "ÿ" * 4000
    with (
        serve(model, served_model_name=MODEL, max_context=32768) as server,
        Recorder(server) as recorder,
    ):
        assert "It is a dot." in agent.run(recorder, prompt).stdout
        assert b'"image"' in recorder.exchanges[-1].body
        assert "It is a dot." in agent.run(recorder, prompt).stdout
    [refused] = [each for each in recorder.exchanges if each.status != 200]
    assert b"prompt is too long" in refused.response
