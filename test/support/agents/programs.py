"""Starts each agent with the settings of docs/agents.md, in a home of its own.

Their telemetry and updates are off. Anything else that they send goes to the same loopback
address, as their proxy, which refuses it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_cohere.evals.pictures import picture, saved
from support.chat import KEY

_FOLDER = Path(sys.prefix).with_name(".venv") / "agents"
MODEL = "north"
CONTEXT = 32768
# Far more than the server has, so that only the server's error can make an agent compact.
_CLAIMED_CONTEXT = 200_000


class Agent:
    name = None

    def __init__(self, home, url):
        self._program = _FOLDER / self.name / "bin" / self.name
        if not self._program.exists():
            pytest.skip(f"{self.name} is absent; scripts/agents installs it")
        self.home, self.url = home, url
        (home / "work").mkdir()
        (image := home / "screen.png").write_bytes(saved(picture(60, 30), "PNG"))
        self.mcp = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("mcp_server.py")),
            str(image),
        ]

    def run(self, *arguments, **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "NO_PROXY": "127.0.0.1"}
        env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "npm_config_registry"), self.url)
        return subprocess.run(
            [self._program, *arguments],
            env=env | variables,
            cwd=self.home / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )


class Codex(Agent):
    """It compacts by its own count of the tokens, and never on an error."""

    name = "codex"

    def say(self, text, resumes):
        (folder := self.home / ".codex").mkdir(exist_ok=True)
        (folder / "config.toml").write_text(f"""
            model = "{MODEL}"
            model_provider = "sglang"
            model_context_window = {CONTEXT}
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            otel.metrics_exporter = "none"
            features = {{ apps = false, plugins = false }}

            [model_providers.sglang]
            name = "SGLang"
            base_url = "{self.url}/v1"
            env_key = "SGLANG_API_KEY"

            [mcp_servers.desk]
            command = {json.dumps(self.mcp[0])}
            args = {json.dumps(self.mcp[1:])}
            required = true
        """)
        resuming = ["resume", "--last"] * resumes
        return self.run("exec", "--skip-git-repo-check", *resuming, text, SGLANG_API_KEY=KEY)


class OpenCode(Agent):
    name = "opencode"

    def say(self, text, resumes):
        model = {"limit": {"context": _CLAIMED_CONTEXT, "output": 8192}}
        model |= {"modalities": {"input": ["text", "image"], "output": ["text"]}}
        provider = {"npm": "@ai-sdk/openai-compatible", "models": {MODEL: model}}
        provider["options"] = {"baseURL": f"{self.url}/v1", "apiKey": KEY}
        config = {"provider": {"sglang": provider}, "model": f"sglang/{MODEL}"}
        config |= {"enabled_providers": ["sglang"], "share": "disabled", "autoupdate": False}
        config["mcp"] = {"desk": {"type": "local", "command": self.mcp}}
        names = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        variables = {f"OPENCODE_DISABLE_{name}": "1" for name in names} | {"OPENCODE_PURE": "1"}
        variables["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        return self.run("run", *["--continue"] * resumes, text, **variables)


class ClaudeCode(Agent):
    name = "claude"

    def say(self, text, resumes):
        servers = {"mcpServers": {"desk": {"command": self.mcp[0], "args": self.mcp[1:]}}}
        flags = ["--mcp-config", json.dumps(servers), "--allowedTools", "mcp__desk"]
        return self.run(
            "--print",
            text,
            *flags,
            *["--continue"] * resumes,
            ANTHROPIC_BASE_URL=self.url,
            ANTHROPIC_API_KEY=KEY,
            ANTHROPIC_MODEL=MODEL,
            CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(_CLAIMED_CONTEXT),
            ENABLE_TOOL_SEARCH="false",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
        )


class OllamaCli(Agent):
    name = "ollama"

    def command(self, *arguments):
        return self.run(*arguments, OLLAMA_HOST=self.url)
