"""Real coding agents finish a task against a scripted model, and their prompts are read once."""

import subprocess
import sys
from pathlib import Path

import pytest

import agent_models
import coding_task
import reuse
import served_models
from agent_models import call
from agents import Opencode
from program import find_or_skip, run
from recorder import Recorder
from server import serve


def opencode_session(folder):
    def read(path):
        return call("read", filePath=str(path))

    def edit(path, old, new):
        return call("edit", filePath=str(path), oldString=old, newString=new)

    return coding_task.carry_out(Opencode(folder), read, edit, folder / "model")


SESSIONS = {"opencode": opencode_session}


@pytest.fixture(scope="module", params=SESSIONS)
def session(request, tmp_path_factory):
    return SESSIONS[request.param](tmp_path_factory.mktemp(request.param))


def test_an_agent_reads_and_edits_a_file(session):
    coding_task.assert_finished(session)


@pytest.mark.parametrize("kind", agent_models.KINDS)
def test_what_a_turn_shares_with_an_earlier_one_is_not_read_again(session, kind, tmp_path):
    reuse.assert_read_once(reuse.replay(session, kind, tmp_path))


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
