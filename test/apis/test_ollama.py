"""What is particular to Ollama's API."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from sglang_cohere.chat.apis.ollama.requests import ChatRequest
from support.agents.apis import ask_vendor, reply_to
from support.chat import QUESTION

WHOLE = {"messages": QUESTION, "stream": False}


def test_lists_of_models_have_the_vendors_types_and_true_figures(chatting):
    asked = {"model": "any", "system": "", "template": "", "options": None, "verbose": False}
    shown = reply_to(chatting, "/api/show", asked)
    running, listed = (chatting.server.get(f"/api/{name}") for name in ("ps", "tags"))
    pairs = [("ShowResponse", shown), ("ProcessResponse", running), ("ListResponse", listed)]
    assert ask_vendor("ollama", "validate", given=[(f"ollama:{n}", v) for n, v in pairs]) == []
    (model,) = running["models"]
    files = Path(model["name"]).glob("*.safetensors")
    count = sum(tensor.numel() for file in files for tensor in load_file(file).values())
    assert shown["model_info"]["general.parameter_count"] == count
    assert (model["size"], model["size_vram"]) == (pytest.approx(2 * count, rel=0.05), 0)


def test_options_that_change_nothing_are_accepted(chatting):
    options = {"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "tfs_z": 1, "num_ctx": 2048}
    options |= {"repeat_last_n": 64, "repeat_penalty": 1.1, "penalize_newline": True, "new": 1}
    reply = reply_to(chatting, "/api/chat", WHOLE | {"options": options}, "Hi")
    assert reply["message"]["content"] == "Hi"


@pytest.mark.parametrize("options", [{"mirostat": 2}, {"typical_p": 0.5}, {"tfs_z": 0.9}], ids=str)
def test_sampler_that_sglang_lacks_is_refused(chatting, options):
    reply = chatting.post("/api/chat", WHOLE | {"options": options})
    assert (reply.status_code, next(iter(options)) in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize("route", ["/api/chat", "/v1/chat/completions"])
def test_logprobs_hold_the_true_bytes_of_a_split_character(chatting, route):
    reply = reply_to(chatting, route, WHOLE | {"logprobs": True, "top_logprobs": 2}, "a 𓀀 b")
    entries = reply.get("logprobs") or reply["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "a 𓀀 b"
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_last_message_of_the_assistant_is_continued(shown):
    messages = [*QUESTION, {"role": "assistant", "content": "The sky is"}]
    assert shown(ChatRequest, messages=messages).endswith("The sky is")
