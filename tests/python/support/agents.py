"""Runs the real coding agents of env/agents.txt against a Server, each in a home of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest

import agent_models
from recorder import Recorder
from server import serve

MODEL = "local"


class Agent:
    """A subclass has a `program`, and says how to point it at a server."""

    program = None

    def __init__(self, folder):
        self.home, self.project, self.scratch = folder / "home", folder / "project", folder / "tmp"
        for made in (self.home, self.project, self.scratch):
            made.mkdir()
        self.has_session = False

    def configure(self, url, context):
        """Writes its settings under `home`, and returns the variables that it needs."""
        raise NotImplementedError

    def arguments(self, prompt):
        """To carry out one prompt and exit. With `has_session`, they continue the last session."""
        raise NotImplementedError

    def write_settings(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def run(self, recorder, prompt, context=agent_models.CONTEXT, timeout_s=240):
        """Runs to the end, whatever the exit code. It inherits no variable, and so no key."""
        installed = os.environ.get("SHARDLM_AGENTS", "")
        if not shutil.which(self.program, path=installed):
            pytest.fail(f"{self.program} is not installed; run the tests with ./dev test")
        env = {"HOME": str(self.home), "PATH": f"{installed}:{os.defpath}", "LANG": "C.UTF-8"}
        command = [self.program, *self.arguments(prompt)]
        with recorder.start_client(
            command,
            cwd=self.project,
            env=env | {"TMPDIR": str(self.scratch)} | self.configure(recorder.url, context),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout_s)
            finally:
                # Whatever it has left running goes too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        self.has_session = True
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


class Opencode(Agent):
    program = "opencode"

    def configure(self, url, context):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1"},
            "models": {MODEL: {"limit": {"context": context, "output": context // 8}}},
        }
        settings = {
            "model": f"shardlm/{MODEL}",
            "enabled_providers": ["shardlm"],
            "provider": {"shardlm": provider},
            "autoupdate": False,
            "share": "disabled",
        }
        self.write_settings(".config/opencode/opencode.json", json.dumps(settings))
        # It would also install its package for plugins.
        offline = {"npm_config_offline": "true"}
        switches = ("MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | offline

    def arguments(self, prompt):
        return ["run", *["--continue"] * self.has_session, prompt]


class Codex(Agent):
    program = "codex"
    # Codex picks its prompt and its tools by this name.
    model = MODEL

    def configure(self, url, context):
        settings = f"""
model = "{self.model}"
model_provider = "shardlm"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
model_providers.shardlm = {{ name = "shardlm", base_url = "{url}/v1" }}
# Its sandbox needs namespaces, and every command here is a script's.
sandbox_mode = "danger-full-access"
"""
        self.write_settings(".codex/config.toml", settings)
        return {}

    def arguments(self, prompt):
        resume = ["resume", "--last"] * self.has_session
        return ["exec", "--strict-config", "--skip-git-repo-check", *resume, prompt]


class Session:
    """An agent's run through `prompts`, against a model that gives `replies` in turn."""

    def __init__(self, agent, prompts, replies, folder):
        self.agent, self.replies = agent, replies
        # What it printed for each prompt.
        self.answers = []
        self.model = agent_models.save(folder, replies)
        with serve(self.model, served_model_name=MODEL) as server, Recorder(server) as recorder:
            for prompt in prompts:
                result = agent.run(recorder, prompt)
                assert result.returncode == 0, result.stdout + result.stderr + server.log()
                self.answers.append(result.stdout)
        self.exchanges = recorder.exchanges
