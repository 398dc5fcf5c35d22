"""LiteLLM, LangChain and Ollama's client, and the same chat on an engine with no server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.chat import QUESTION, TOOLS, scripting_proxy, usual_script
from support.clients import client_program

SUPPORT = Path(__file__).parents[1] / "support"


def test_other_peoples_clients_complete_a_tool_loop_whole_and_streamed(chatting):
    command = [client_program("python"), "-P", SUPPORT / "client_loops.py"]
    # LiteLLM would fetch its list of prices.
    env = {**os.environ, "LITELLM_LOCAL_MODEL_COST_MAP": "True", "PYTHONPATH": ""}
    with scripting_proxy(chatting, usual_script) as url:
        loops = json.loads(subprocess.check_output([*command, url], env=env).splitlines()[-1])
    assert loops == {
        name: [["weather", {"city": "Oslo"}, "It is 4 degrees."]] * 2 for name in loops
    }
    assert len(loops) == 6


def test_ollamas_version_is_one_that_has_tools_and_thinking(chatting):
    version = chatting.server.get("/api/version")["version"]
    assert tuple(map(int, version.split("."))) >= (0, 9)


@pytest.mark.slow
def test_engine_gives_the_replies_of_the_server(chatting):
    bodies = [
        {"messages": QUESTION, "tools": TOOLS},
        {"messages": QUESTION, "documents": ["a", "b"]},
    ]
    bodies = [body | chatting.says(usual_script(body)) for body in bodies]
    model = chatting.server.get("/v1/models")["data"][0]["id"]
    command = [sys.executable, "-P", SUPPORT / "offline/chat.py", model, json.dumps(bodies)]
    found = json.loads(subprocess.check_output(command).splitlines()[-1])
    call, cited = (chatting.post("/v2/chat", body).json()["message"] for body in bodies)
    call["tool_calls"][0]["id"] = found["many"][0]["tool_calls"][0]["id"]
    assert found["many"] == [call, cited]
    assert found["one"] == cited
    assert found["events"][-3:] == ["content-delta", "content-end", "message-end"]
    assert "citation-start" in found["events"]
    assert "cannot be empty" in found["error"]
