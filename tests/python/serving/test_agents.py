"""Real coding agents finish a task against a scripted model, and their prompts are read once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import agent_models
import coding_task
import reuse
import served_models
from agent_models import call
from agents import MODEL, Codex, Opencode
from program import find_or_skip, run
from recorder import Recorder
from server import serve

ONE_PIXEL = bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b")


def opencode_session(folder):
    def read(path):
        return call("read", filePath=str(path))

    def edit(path, old, new):
        return call("edit", filePath=str(path), oldString=old, newString=new)

    return coding_task.carry_out(Opencode(folder), read, edit, folder / "model")


def patch(path, old, new):
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"


def codex_session(folder):
    def read(path):
        return call("exec_command", cmd=f"cat {path}")

    def edit(path, old, new):
        return call("exec_command", cmd=f"apply_patch <<'EOF'\n{patch(path, old, new)}EOF")

    return coding_task.carry_out(Codex(folder), read, edit, folder / "model")


def function_name(item, namespace=None):
    namespace = item.get("namespace", namespace)
    return f"{namespace}__{item['name']}" if namespace else item["name"]


def responses_as_chat(body):
    """As docs/responses.md says, for the tools and the items that Codex sends."""
    tools, messages = [], []
    for tool in body["tools"]:
        namespace = tool["name"] if tool["type"] == "namespace" else None
        for index, each in enumerate(tool.get("tools", [tool] * (tool["type"] == "function"))):
            about = [tool["description"]] * bool(namespace and index == 0) + [each["description"]]
            function = {"name": function_name(each, namespace), "description": "\n\n".join(about)}
            function["parameters"] = each["parameters"]
            tools.append({"type": "function", "function": function})

    for item in body["input"]:
        if item["type"] == "function_call_output":
            messages.append({"role": "tool", "content": item["output"]})
            continue
        role = item.get("role", "assistant")
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "tool_calls": []})
        if item["type"] == "function_call":
            function = {"name": function_name(item), "arguments": item["arguments"]}
            messages[-1]["tool_calls"].append({"function": function})
        else:
            key = "reasoning_content" if item["type"] == "reasoning" else "content"
            text = "\n".join(part["text"] for part in item.get("content") or item["summary"])
            messages[-1][key] = "\n\n".join(filter(None, [messages[-1].get(key), text]))
    return {"messages": messages, "tools": tools}


SESSIONS = {"opencode": opencode_session, "codex": codex_session}
AS_CHAT = {Opencode: dict, Codex: responses_as_chat}


@pytest.fixture(scope="module", params=SESSIONS)
def session(request, tmp_path_factory):
    return SESSIONS[request.param](tmp_path_factory.mktemp(request.param))


def test_an_agent_reads_and_edits_a_file(session):
    coding_task.assert_finished(session)


@pytest.mark.parametrize("kind", agent_models.KINDS)
def test_what_a_turn_shares_with_an_earlier_one_is_not_read_again(session, kind, tmp_path):
    reuse.assert_read_once(reuse.replay(session, kind, tmp_path, AS_CHAT[type(session.agent)]))


def test_codex_takes_calls_of_custom_and_found_tools_and_goes_on_after_an_image(tmp_path):
    codex = Codex(tmp_path)
    # For a model of its own, it has a custom tool for patches, and defers other tools.
    codex.model = "gpt-5.5"
    (codex.project / "a.txt").write_text("old\n")
    (codex.project / "dot.gif").write_bytes(ONE_PIXEL)
    replies = [
        call("apply_patch", input=patch("a.txt", "old", "new")),
        call("tool_search", query="get_goal"),
        call("goals__get_goal"),
        call("view_image", path=str(codex.project / "dot.gif")),
        "All four are done.",
    ]
    model = agent_models.save(tmp_path / "model", replies)
    with serve(model, served_model_name=codex.model) as server, Recorder(server) as recorder:
        result = codex.run(recorder, "Go on.")
    assert (result.returncode, result.stdout.strip()) == (0, replies[-1]), result.stderr
    assert (codex.project / "a.txt").read_text() == "new\n"
    items = recorder.exchanges[-1].json["input"]
    goal, image = (item["output"] for item in items if item["type"] == "function_call_output")
    assert json.loads(goal)["goal"] is None
    assert image[0]["type"] == "input_image"


def test_codex_knows_a_full_context_by_its_error(tmp_path):
    model = agent_models.save(tmp_path / "model", ["It never gets here."])
    with (
        serve(model, served_model_name=MODEL, max_context=1024) as server,
        Recorder(server) as recorder,
    ):
        result = Codex(tmp_path).run(recorder, "Go on.")
    assert "ran out of room" in result.stderr


def test_an_agent_reaches_its_server_from_a_network_of_its_own(tmp_path):
    if run("--net", "--map-root-user", "true", program=find_or_skip("unshare")).returncode:
        pytest.skip("namespaces are not permitted")
    script = """import os, sys, urllib.request
print(os.readlink("/proc/self/ns/net"), urllib.request.urlopen(sys.argv[1]).status)"""
    with serve(served_models.save_random(tmp_path)) as server, Recorder(server) as recorder:
        command = [sys.executable, "-c", script, f"{recorder.url}/health"]
        with recorder.start_client(command, env={}, stdout=subprocess.PIPE, text=True) as client:
            network, status = client.communicate()[0].split()
    assert network != str(Path("/proc/self/ns/net").readlink())
    assert status == "200"
    assert [(each.path, each.status) for each in recorder.exchanges] == [("/health", 200)]
