"""/v2/chat through the real server and Cohere's client."""

import json
import re
import time

import cohere
import pytest

from sglang_cohere.chat.apis.cohere.v2_request import ChatRequest
from sglang_cohere.evals.pictures import data_url, picture
from support.chat import CITY, QUESTION, TOOLS, action

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(chatting, script, stream=False, messages=QUESTION, **fields):
    """The message as plain data, and the finish reason."""
    fields |= {"request_options": {"additional_body_parameters": chatting.says(script)}}
    fields |= {"model": "command-r7b-12-2024", "messages": messages}
    if not stream:
        reply = chatting.cohere.chat(**fields)
        assert reply.usage.tokens.input_tokens > reply.usage.tokens.output_tokens > 0
        return reply.message.model_dump(exclude_none=True), reply.finish_reason
    events = list(chatting.cohere.chat_stream(**fields))
    message = {}
    kinds = " ".join(event.type for event in events)
    parts = r"( content-start( content-delta| citation-start citation-end)+ content-end)*"
    calls = r"( tool-call-start( tool-call-delta)+ tool-call-end)*"
    assert re.fullmatch(f"message-start( tool-plan-delta)*{parts}{calls} message-end", kinds)
    for event in (event for event in events[:-1] if not event.type.endswith("-end")):
        ((key, value),) = event.delta.message.model_dump(exclude_none=True).items()
        if isinstance(value, str):
            message[key] = message.get(key, "") + value
        elif event.type.endswith("-start"):
            message.setdefault(key, []).append(value)
        elif key == "content":
            ((kind, text),) = value.items()
            message[key][event.index][kind] += text
        else:
            message[key][event.index]["function"]["arguments"] += value["function"]["arguments"]
    return message, events[-1].delta.finish_reason


@either_way
def test_two_step_tool_loop_has_plans_and_cites_a_result(chatting, stream):
    messages = list(QUESTION)
    for city in ("Oslo", "Lima"):
        script = "<|START_THINKING|>I will ask.<|END_THINKING|>" + action(
            ("weather", {"city": city})
        )
        message, finish = ask(chatting, script, stream, messages, tools=TOOLS)
        (call,) = message["tool_calls"]
        assert (message["tool_plan"], finish) == ("I will ask.", "TOOL_CALL")
        assert json.loads(call["function"]["arguments"]) == {"city": city}
        results = [
            {"type": "document", "document": {"data": json.dumps({city: n})}} for n in (3, 4)
        ]
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": results}]
    message, finish = ask(chatting, "It is <co>4</co: 1:[1]>.", stream, messages, tools=TOOLS)
    assert (message["content"], finish) == ([{"type": "text", "text": "It is 4."}], "COMPLETE")
    source = {"type": "tool", "id": f"{call['id']}:1", "tool_output": {"Lima": 4}}
    assert message["citations"][0]["sources"] == [source]


@either_way
def test_thinking_and_answer_are_parts_with_citations_of_their_own(chatting, stream):
    script = "<|START_THINKING|><co>Hm</co: 0:[0]><|END_THINKING|>é <co>Cold</co: 0:[1]>"
    documents = ["a", {"id": "wiki", "data": {"text": "b"}}]
    message, _ = ask(chatting, script, stream, documents=documents, thinking={"type": "enabled"})
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "text", "text": "é Cold"},
    ]
    found = [
        (c["type"], c["content_index"], c["start"], c["sources"][0]["id"])
        for c in message["citations"]
    ]
    assert found == [("THINKING_CONTENT", 0, 0, "doc:0"), ("TEXT_CONTENT", 1, 2, "wiki")]


@either_way
@pytest.mark.parametrize(
    ("fields", "finish"),
    [({"max_tokens": 2}, "MAX_TOKENS"), ({"stop_sequences": [" three"]}, "STOP_SEQUENCE")],
)
def test_finish_reason_names_the_limit(chatting, stream, fields, finish):
    message, reason = ask(chatting, "one two three four", stream, **fields)
    assert (message["content"][0]["text"], reason) == ("one two", finish)


def test_text_after_a_part_has_ended_opens_another(chatting):
    script = "<|START_THINKING|>A<|END_THINKING|>B<|START_THINKING|>C<|END_THINKING|>D"
    whole, streamed = (ask(chatting, script, stream)[0]["content"] for stream in (False, True))
    assert whole == streamed
    assert [part[part["type"]] for part in whole] == ["A", "B", "C", "D"]


def test_json_output_follows_its_schema(chatting):
    message, _ = ask(
        chatting, "Prose.", response_format={"type": "json_object", "json_schema": CITY}
    )
    assert json.loads(message["content"][0]["text"])["city"] in ("Oslo", "Lima")


def test_logprobs_follow_the_answer_and_safety_mode_changes_the_prompt(chatting):
    body = {"messages": QUESTION, "logprobs": True, **chatting.says("one two")}
    usual, off = (
        chatting.post("/v2/chat", body | {"safety_mode": m}).json() for m in ("CONTEXTUAL", "OFF")
    )
    assert [item["text"] for item in usual["logprobs"]] == ["one", " two"]
    assert usual["usage"]["tokens"]["output_tokens"] == 3
    assert off["usage"]["tokens"]["input_tokens"] < usual["usage"]["tokens"]["input_tokens"]


def test_image_takes_its_tiles_or_one_at_low_detail(seeing):
    def input_tokens(detail):
        part = {
            "type": "image_url",
            "image_url": {"url": data_url(picture(60, 30)), "detail": detail},
        }
        client = cohere.ClientV2(api_key="none", base_url=seeing.server.url)
        reply = client.chat(
            model="any", messages=[{"role": "user", "content": [part]}], max_tokens=1
        )
        return reply.usage.tokens.input_tokens

    # The BOS, two markers, and ten tokens a tile.
    assert (input_tokens("high"), input_tokens("low")) == (33, 13)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"connectors": []}, "connectors"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "robot", "content": ""}]}, "robot"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]}
                ]
            },
            "no images",
        ),
        ({"priority": 3}, "--enable-priority-scheduling"),
        ({"tool_choice": "REQUIRED"}, "no tools"),
        ({"documents": ["a " * 9000], "stream": True}, "too many tokens"),
        ({"response_format": {"type": "json_object", "json_schema": {"type": "x"}}}, "grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_gets_a_400_in_coheres_shape(chatting, fields, cause):
    reply = chatting.post("/v2/chat", {"messages": QUESTION, **fields})
    assert (reply.status_code, reply.json().keys()) == (400, {"id", "message"})
    assert cause in reply.json()["message"]


def test_wrong_key_is_refused(chatting):
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2(api_key="wrong", base_url=chatting.server.url).chat(
            model="any", messages=QUESTION
        )


def metric(chatting, name):
    lines = chatting.server.text("/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"sglang:{name}{{"))


def test_requests_count_in_the_metrics(chatting):
    before = metric(chatting, "generation_tokens_total")
    ask(chatting, "one two")
    assert metric(chatting, "generation_tokens_total") == before + 3


def test_generation_stops_when_the_client_leaves(chatting):
    before = metric(chatting, "num_aborted_requests_total")
    body = {"messages": QUESTION, "stream": True}
    with chatting.post("/v2/chat", body | chatting.says(" on" * 7000), stream=True) as reply:
        next(reply.iter_lines())
    for _ in range(100):
        if metric(chatting, "num_aborted_requests_total") > before:
            return
        time.sleep(0.2)
    pytest.fail("The request was not aborted.")


def test_routers_fields_are_taken(chatting):
    partner = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 2**63}
    body = {"messages": QUESTION, "max_tokens": 1, **partner}
    assert ChatRequest.model_validate(body).settings().items() >= partner.items()
    assert chatting.post("/v2/chat", body).status_code == 200
