"""What is particular to the Responses API."""

import base64
import json
import time

import pytest

from sglang_cohere.chat.apis.openai.responses_request import ResponsesRequest
from support.agents.apis import ask_vendor, reply_to
from support.chat import CITY, QUESTION, action

ROUTE = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
DESK = {"type": "namespace", "name": "mcp__desk", "description": "w_desk", "tools": [WEATHER]}
PATCH = {"type": "custom", "name": "patch"}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "w_rule"'}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def respond(served, script, stream=False, **fields):
    reply = reply_to(served, ROUTE, {"input": QUESTION, "stream": stream, **fields}, script)
    if not stream:
        return reply
    pairs = [("openai.types.responses:ResponseStreamEvent", event) for event in reply]
    assert ask_vendor("openai", "validate", given=pairs) == []
    assert [event["sequence_number"] for event in reply] == list(range(len(reply)))
    done = [event["item"] for event in reply if event["type"] == "response.output_item.done"]
    assert done == reply[-1]["response"]["output"]
    return reply[-1]["response"]


def file_part(content, **fields):
    data = "data:text/plain;base64," + base64.b64encode(content).decode()
    return [{"role": "user", "content": [{"type": "input_file", "file_data": data, **fields}]}]


@either_way
def test_each_kind_of_tool_is_shown_and_called_in_its_own_form(chatting, shown, stream):
    search = {"type": "tool_search", "execution": "client", "description": "w_search"}
    tools = [DESK, PATCH, search, {"type": "web_search"}]
    script = action(
        ("mcp__desk__weather", {"city": "Oslo"}),
        ("patch", {"input": "a\nb"}),
        ("tool_search", {"query": "q"}),
    )
    response = respond(chatting, script, stream, tools=tools)
    weather, patch, searching = response["output"]
    assert (weather["namespace"], weather["name"]) == ("mcp__desk", "weather")
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
    assert (searching["type"], searching["arguments"]) == ("tool_search_call", {"query": "q"})
    assert [tool["type"] for tool in response["tools"]] == ["namespace", "custom", "tool_search"]
    results = [
        {"type": "function_call_output", "call_id": weather["call_id"], "output": "w_cold"},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "w_done"},
        {"type": "tool_search_output", "call_id": searching["call_id"]},
    ]
    results[2]["tools"] = [WEATHER | {"name": "w_found"}]
    prompt = shown(ResponsesRequest, input=[*QUESTION, *response["output"], *results], tools=tools)
    wanted = [script, "w_desk", "w_rule", "w_search", "w_cold", "w_done", "w_found"]
    assert [text for text in wanted if text not in prompt] == []


def test_call_without_its_namespace_finds_its_tool(chatting):
    (call,) = respond(chatting, action(("weather", {})), tools=[DESK])["output"]
    assert call["namespace"] == "mcp__desk"


def test_tools_beside_a_format_can_still_be_called(chatting):
    fields = {"tools": [WEATHER], "text": {"format": {"type": "json_schema", "schema": CITY}}}
    (call,) = respond(chatting, action(("weather", {"city": "Lima"})), **fields)["output"]
    (answer,) = respond(chatting, '{"city": "Oslo"}', **fields)["output"]
    assert json.loads(call["arguments"]) == {"city": "Lima"}
    assert json.loads(answer["content"][0]["text"]) == {"city": "Oslo"}


def test_server_that_stores_nothing_says_so(chatting):
    response = respond(chatting, "Hi", store=True)
    assert response["store"] is False
    reply = chatting.post(ROUTE, {"input": "And?", "previous_response_id": response["id"]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (
        400,
        "previous_response_not_found",
    )


@either_way
def test_stored_response_can_be_continued_read_and_deleted(north, stream):
    import openai

    first = respond(north, "Hm.<|END_THINKING|>Cold.", stream)
    again = [{"role": "user", "content": "And?"}]
    references = [{"id": item["id"]} for item in first["output"]]
    bodies = [
        {"input": [*QUESTION, *first["output"], *again]},
        {"input": [*QUESTION, *references, *again]},
        {"input": again, "previous_response_id": first["id"]},
    ]
    assert len({respond(north, "a", **body)["usage"]["input_tokens"] for body in bodies}) == 1
    assert north.server.get(f"{ROUTE}/{first['id']}") == first
    north.openai.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        north.openai.responses.retrieve(first["id"])


def test_background_response_completes_or_is_cancelled(north):
    slow = respond(north, " on" * 800, background=True)
    assert north.openai.responses.cancel(slow["id"]).status == "cancelled"
    quick = respond(north, "<|END_THINKING|>Hi", background=True)
    for _ in range(300):
        if (response := north.openai.responses.retrieve(quick["id"])).status != "in_progress":
            break
        time.sleep(0.1)
    assert (response.status, response.output_text) == ("completed", "Hi")


def test_compaction_leaves_the_users_words_and_a_summary(chatting, shown):
    history = [*QUESTION, {"role": "assistant", "content": "w_long"}]
    compacted = reply_to(chatting, f"{ROUTE}/compact", {"model": "a", "input": history}, "w_brief")
    assert (
        ask_vendor(
            "openai",
            "validate",
            given=[("openai.types.responses:ResponseUsage", compacted["usage"])],
        )
        == []
    )
    prompt = shown(ResponsesRequest, input=compacted["output"])
    assert [text in prompt for text in ("Oslo", "w_brief", "w_long")] == [True, True, False]
    triggered = respond(chatting, "w_brief", True, input=[*history, {"type": "compaction_trigger"}])
    assert "w_brief" in shown(ResponsesRequest, input=triggered["output"])
    assert chatting.post(f"{ROUTE}/compact", {"input": history}).status_code == 400


def test_empty_summary_replaces_no_conversation(chatting):
    reply = chatting.post(f"{ROUTE}/compact", {"model": "a", "input": "Hi"} | chatting.says(""))
    assert (reply.status_code, "no whole summary" in reply.text) == (400, True)


def test_thinking_returns_in_any_of_its_three_forms(chatting, shown):
    script = "<|START_THINKING|>w_hm<|END_THINKING|>Hi"
    thinking, answer = respond(chatting, script, include=["reasoning.encrypted_content"])["output"]
    for key in ("content", "summary", "encrypted_content"):
        history = [*QUESTION, {"type": "reasoning", key: thinking[key]}, answer, *QUESTION]
        assert "<|START_THINKING|>w_hm<|END_THINKING|>" in shown(ResponsesRequest, input=history)


def test_text_file_is_read(shown):
    history = file_part("\ufeffw_é".encode(), filename="w_name")
    assert "w_name:\nw_é" in shown(ResponsesRequest, input=history)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": file_part(b"%PDF-1.4")}, "PDF"),
        ({"input": file_part(b"\xff")}, "UTF-8"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format of type json_schema"),
        ({"conversation": "a"}, "conversation"),
        ({"background": True}, "--enable-response-store"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_in_one_sentence(chatting, fields, cause):
    message = chatting.post(ROUTE, {"input": "Hi", **fields}).json()["error"]["message"]
    assert (cause in message, ". " in message) == (True, False)


def test_agents_history_with_another_servers_items_goes_on(shown):
    history = [*file_part(b"%PDF-1.4"), {"type": "web_search_call", "id": "a"}, *QUESTION]
    history.insert(1, {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"})
    assert shown(ResponsesRequest, input=history, tools=[WEATHER]).count("was left out") == 2
