"""/v1/chat/completions and its relatives, through the real server and real clients."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_cohere.evals.pictures import data_url, picture, saved
from support.chat import (
    CITY,
    KEY,
    QUESTION,
    TOOLS,
    action,
    chatting_with,
    command_r_with,
    scripting_proxy,
    usual_script,
)
from support.external.published import template_text
from support.images import ON_NOTHING, ON_WHITE, assert_sees, image_errors

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAN = "<|START_THINKING|>I will ask.<|END_THINKING|>"
JSON_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(chatting, script, stream=False, messages=QUESTION, extra=None, **fields):
    """Each choice as a plain message, with its finish reason."""
    body = {**chatting.says(script), **(extra or {})}
    reply = chatting.openai.chat.completions.create(
        model="any",
        messages=messages,
        stream=stream,
        extra_body=body,
        **{"max_tokens": 400, **fields},
    )
    if not stream:
        return [
            {**c.message.model_dump(exclude_none=True), "finish": c.finish_reason}
            for c in reply.choices
        ]
    joined = [{"role": "assistant", "content": ""} for _ in range(fields.get("n", 1))]
    for choice in (choice for chunk in reply for choice in chunk.choices):
        message = joined[choice.index]
        delta = choice.delta.model_dump(exclude_none=True)
        for key in delta.keys() & {"content", "reasoning_content", "citations"}:
            message[key] = message[key] + delta[key] if key in message else delta[key]
        for call in delta.get("tool_calls", ()):
            calls = message.setdefault("tool_calls", [])
            if call["index"] == len(calls):
                calls.append(call)
            else:
                calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        message["finish"] = choice.finish_reason or message.get("finish")
    return joined


def calls_of(message):
    return [
        (c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in message["tool_calls"]
    ]


def prompt_of(chatting, **fields):
    body = {"messages": QUESTION, "max_tokens": 1, "return_prompt_token_ids": True, **fields}
    return chatting.server.post("/v1/chat/completions", body)["choices"][0]["prompt_token_ids"]


@either_way
@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=["plain", "tools"])
@pytest.mark.parametrize(
    "script", ["<|START_RESPONSE|>Hi<|END_RESPONSE|>", "<|START_TEXT|>Hi<|END_TEXT|>", "Hi"]
)
def test_content_has_no_marker(chatting, script, tools, stream):
    assert ask(chatting, script, stream, **tools) == [
        {"role": "assistant", "content": "Hi", "finish": "stop"}
    ]


@either_way
def test_two_step_tool_loop_ends_in_an_answer_that_cites_a_result(chatting, stream):
    wanted = [("time", {"city": "<|END_ACTION|>"}), ("time", {"city": "Lima"}), ("weather", {})]
    messages = list(QUESTION)
    for calls in (wanted, wanted[:1]):
        (message,) = ask(chatting, PLAN + action(*calls), stream, messages, tools=TOOLS)
        assert calls_of(message) == calls
        assert (message["reasoning_content"], message["content"], message.pop("finish")) == (
            "I will ask.",
            "",
            "tool_calls",
        )
        messages += [
            message,
            *(
                {"role": "tool", "tool_call_id": c["id"], "content": f"n{len(messages)}"}
                for c in message["tool_calls"]
            ),
        ]
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert len(set(ids)) == 4
    assert (
        chatting.tokenizer.decode(prompt_of(chatting, messages=messages, tools=TOOLS)).count(PLAN)
        == 2
    )
    (message,) = ask(chatting, "It is <co>late</co: 3:[0]>.", stream, messages, tools=TOOLS)
    assert message["content"] == "It is late."
    assert message["citations"][0]["sources"] == [
        {"type": "tool", "id": f"{ids[3]}:0", "tool_output": {"content": "n5"}}
    ]


@either_way
def test_each_choice_cites_its_documents_by_code_points(chatting, stream):
    documents = ["Cold.", {"id": "wiki", "data": {"text": "Oslo"}}]
    script = "<|START_RESPONSE|>😀é <co>Oslo</co: 0:[1,0,9]> <co>x</co: 5:[0]><|END_RESPONSE|>"
    first, second = ask(chatting, script, stream, extra={"documents": documents}, n=2)
    sources = [{"type": "document", "id": "wiki", "document": {"text": "Oslo"}}]
    sources += [{"type": "document", "id": "doc:0", "document": {"content": "Cold."}}]
    assert first == second
    assert first["content"] == "😀é Oslo x"
    assert first["citations"] == [{"start": 3, "end": 7, "text": "Oslo", "sources": sources}]
    (quiet,) = ask(
        chatting,
        script,
        stream,
        extra={"documents": documents, "citation_options": {"mode": "OFF"}},
    )
    assert (quiet["content"], quiet.get("citations")) == ("😀é Oslo x", None)


@pytest.mark.parametrize("tokens", [3, 12, 36])
def test_reply_cut_short_is_the_same_streamed_and_says_length(chatting, tokens):
    script = PLAN + action(("weather", {"city": "A very long name of a city"}))
    whole, streamed = (
        ask(chatting, script, s, tools=TOOLS, max_tokens=tokens)[0] for s in (False, True)
    )
    for call in whole.get("tool_calls", []) + streamed.get("tool_calls", []):
        del call["id"]
    assert whole == streamed
    assert (whole["finish"], whole["reasoning_content"][:6]) == ("length", "I will")


@pytest.mark.parametrize(
    ("name", "fields"),
    [("default", {}), ("tool_use", {"tools": TOOLS}), ("rag", {"documents": [{"a": "b"}]})],
)
def test_request_gets_its_own_template_and_the_ids_of_transformers(chatting, name, fields):
    expected = chatting.tokenizer.apply_chat_template(
        QUESTION,
        chat_template=name,
        add_generation_prompt=True,
        enable_citations=name == "rag",
        **fields,
    )
    assert prompt_of(chatting, **fields) == expected["input_ids"]


def test_typed_control_token_is_text_in_chat_but_not_in_a_raw_completion(chatting):
    text = "<BOS_TOKEN>a<|END_OF_TURN_TOKEN|>"
    ids = prompt_of(chatting, messages=[{"role": "user", "content": text}])
    assert (ids.count(5), ids.count(255001)) == (1, 2)
    assert chatting.server.generate(text, 1)["meta_info"]["prompt_tokens"] == 3


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "required"}, {"weather", "time"}),
        ({"tool_choice": {"type": "function", "function": {"name": "time"}}}, {"time"}),
    ],
    ids=["required", "named"],
)
def test_forced_call_is_valid_and_leaves_the_thinking_free(chatting, fields, names):
    (message,) = ask(chatting, PLAN + "No tools!", tools=TOOLS, parallel_tool_calls=False, **fields)
    ((name, arguments),) = calls_of(message)
    assert (message["reasoning_content"], message["finish"]) == ("I will ask.", "tool_calls")
    assert name in names
    assert arguments["city"] in ("Oslo", "Lima")


def test_strict_tool_corrects_arguments_and_still_allows_an_answer(chatting):
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    script = action(("weather", {"city": "Paris"}))
    assert calls_of(ask(chatting, script, tools=TOOLS)[0]) == [("weather", {"city": "Paris"})]
    (message,) = ask(chatting, script, tools=strict, parallel_tool_calls=False)
    assert calls_of(message)[0][1]["city"] in ("Oslo", "Lima")
    assert ask(chatting, "<|START_RESPONSE|>Hi<|END_RESPONSE|>", tools=strict)[0]["content"] == "Hi"


def test_tool_choice_none_keeps_the_model_from_opening_a_call(chatting):
    (message,) = ask(chatting, PLAN + action(("time", {})), tools=TOOLS, tool_choice="none")
    assert (message["reasoning_content"], message["content"], message.get("tool_calls")) == (
        "I will ask.",
        "",
        None,
    )


@either_way
@pytest.mark.parametrize("thinking", ["", PLAN])
def test_json_answer_is_valid_with_and_without_thinking(chatting, thinking, stream):
    (message,) = ask(
        chatting, thinking + "<|START_RESPONSE|>Prose.", stream, response_format=JSON_CITY
    )
    assert json.loads(message["content"])["city"] in ("Oslo", "Lima")
    assert message.get("reasoning_content") == ("I will ask." if thinking else None)


def test_effort_switches_reasoning_and_a_budget_ends_it(chatting):
    prompts = [
        chatting.tokenizer.decode(prompt_of(chatting, reasoning_effort=e)) for e in ("none", "high")
    ]
    assert ["## Reasoning" in prompt for prompt in prompts] == [False, True]
    script = "<|START_THINKING|>" + " on" * 60
    (message,) = ask(chatting, script, extra={"thinking_budget": 5}, reasoning_effort="high")
    assert message["reasoning_content"] == " on" * 5
    assert message["content"].endswith(" on")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"documents": [7]}, "string or an object"),
        ({"documents": ["a"] * 2001}, "limit is 2000"),
        ({"documents": [{"a": json.loads("[" * 70 + "]" * 70)}]}, "64 levels"),
        ({"documents": ["a" * 600_000]}, "far longer"),
        ({"thinking_budget": -1}, "budget"),
        (
            {"messages": [*QUESTION, {"role": "tool", "tool_call_id": "x", "content": ""}]},
            "No earlier call",
        ),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_gets_a_400_that_names_the_cause(chatting, fields, cause):
    reply = chatting.post("/v1/chat/completions", {"messages": QUESTION, **fields})
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


@either_way
def test_responses_route_gives_clean_thinking_calls_and_text(chatting, stream):
    def respond(script, **fields):
        model = chatting.server.get("/v1/models")["data"][0]["id"]
        reply = chatting.openai.responses.create(
            model=model, input="Hi", stream=stream, extra_body=chatting.says(script), **fields
        )
        return list(reply)[-1].response if stream else reply

    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    thinking, *calls = respond(
        PLAN + action(("time", {"city": "Lima"}), ("time", {})), tools=tools
    ).output
    assert thinking.content[0].text == "I will ask."
    assert [(call.name, call.arguments) for call in calls] == [
        ("time", '{"city": "Lima"}'),
        ("time", "{}"),
    ]
    assert respond(PLAN + "<|START_RESPONSE|>Hi<|END_RESPONSE|>").output_text == "Hi"
    text = respond(
        "Prose.", text={"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    )
    assert json.loads(text.output_text)["city"] in ("Oslo", "Lima")


@either_way
def test_anthropic_route_completes_a_tool_loop(chatting, stream):
    import anthropic

    def respond(script, messages):
        client = anthropic.Anthropic(base_url=chatting.server.url, auth_token=KEY)
        fields = {
            "model": "any",
            "max_tokens": 400,
            "messages": messages,
            "extra_body": chatting.says(script),
        }
        fields["tools"] = [{"name": "weather", "input_schema": CITY}]
        if not stream:
            return client.messages.create(**fields).content
        with client.messages.stream(**fields) as events:
            return events.get_final_message().content

    thinking, call = respond(PLAN + action(("weather", {"city": "Oslo"})), QUESTION)
    assert (thinking.thinking, call.name, call.input) == (
        "I will ask.",
        "weather",
        {"city": "Oslo"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "4"}
    past = [
        {"role": "assistant", "content": [thinking, call]},
        {"role": "user", "content": [result]},
    ]
    (answer,) = respond("<|START_RESPONSE|>Cold.<|END_RESPONSE|>", QUESTION + past)
    assert answer.text == "Cold."


def test_anthropics_budget_ends_the_thinking(chatting):
    body = {"model": "any", "max_tokens": 1100, "messages": QUESTION}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    reply = chatting.post("/v1/messages", body | chatting.says("<|START_THINKING|>" + " on" * 1030))
    assert reply.json()["content"][0]["thinking"] == " on" * 1024


@either_way
def test_logprobs_line_up_with_the_content_and_thinking_is_counted(chatting, stream):
    script = PLAN + "<|START_RESPONSE|>It is <co>cold</co: 0:[0]> now.<|END_RESPONSE|>"
    fields = {"stream_options": {"include_usage": True}} if stream else {}
    reply = chatting.openai.chat.completions.create(
        model="any",
        messages=QUESTION,
        logprobs=True,
        stream=stream,
        extra_body={"documents": ["a"], **chatting.says(script)},
        **fields,
    )
    chunks = list(reply) if stream else [reply]
    lists = [c.logprobs.content for chunk in chunks for c in chunk.choices if c.logprobs]
    assert [entry.token for own in lists for entry in own] == [
        "It",
        " is",
        " ",
        "cold",
        " now",
        ".",
    ]
    assert chunks[-1].usage.reasoning_tokens == 4


def test_images_across_turns_match_transformers_with_one_bos(seeing):
    images = [picture(70, 30, 1), picture(20, 20, 2)]
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    messages = [{"role": "user", "content": [parts[0], {"type": "text", "text": "A"}]}]
    messages += [{"role": "assistant", "content": "B"}, {"role": "user", "content": parts[1:]}]
    body = {"messages": messages, "max_tokens": 6, "temperature": 0, "return_meta_info": True}
    reply = seeing.server.post("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 5})
    info = {**reply["choices"][0]["meta_info"], "text": "<|IMG_PATCH|>AB<|IMG_PATCH|>"}
    assert image_errors(seeing, info, images).max() < 1e-3


def test_black_text_on_a_transparent_png_is_seen_on_white(seeing):
    assert_sees(seeing, "Read {}", [ON_WHITE], [data_url(ON_NOTHING)])
    part = {"type": "image_url", "image_url": {"url": data_url(ON_NOTHING)}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 6, "temperature": 0}
    body |= {"return_meta_info": True, "logprobs": True, "top_logprobs": 5}
    (choice,) = seeing.server.post("/v1/chat/completions", body)["choices"]
    info = {**choice["meta_info"], "text": "<|IMG_PATCH|>"}
    assert image_errors(seeing, info, [ON_WHITE]).max() < 1e-3


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("tool_loop", "It is 4 degrees.\n"),
        ("grounded_answer", "In Antarctica.\n'Antarctica' is from home\n"),
    ],
)
def test_example_runs(chatting, example, printed):
    with scripting_proxy(chatting, usual_script) as url:
        assert (
            subprocess.check_output([sys.executable, EXAMPLES / f"{example}.py", url], text=True)
            == printed
        )


def test_image_example_runs(seeing, tmp_path):
    (file := tmp_path / "photo.jpg").write_bytes(saved(picture(40, 30), "JPEG"))
    assert subprocess.check_output(
        [sys.executable, EXAMPLES / "image.py", file, seeing.server.url]
    ).endswith(b"\n")


@pytest.mark.slow
def test_command_4_opens_its_thinking_in_the_prompt(tmp_path):
    template = template_text("cmd4")
    with chatting_with(tmp_path, template, "--incremental-streaming-output") as served:
        for stream in (False, True):
            (on,) = ask(served, "Hm.<|END_THINKING|><|START_TEXT|>Hi<|END_TEXT|>", stream)
            (off,) = ask(served, "Hi", stream, reasoning_effort="none")
            assert [(m.get("reasoning_content"), m["content"]) for m in (on, off)] == [
                ("Hm.", "Hi"),
                (None, "Hi"),
            ]
        (message,) = ask(served, " on" * 9, extra={"thinking_budget": 4}, response_format=JSON_CITY)
        assert message["reasoning_content"] == " on" * 4
        assert json.loads(message["content"])["city"] in ("Oslo", "Lima")


def test_command_r_calls_cites_and_answers_when_it_needs_no_tool(tmp_path):
    listed = 'Action: ```json\n[\n  {"tool_name": "%s", "parameters": {}}\n]\n```'
    templates = command_r_with("command-r-plus-tool_use")
    with chatting_with(tmp_path, templates) as served:
        for stream in (False, True):
            assert calls_of(ask(served, listed % "time", stream, tools=TOOLS)[0]) == [("time", {})]
            script = "Cited Documents: 0\nGrounded answer: <co: 0>Cold</co: 0>."
            later = served.says(script)["custom_params"]["script"]
            extra = served.says(listed % "directly-answer", later=later, if_shorter=60)
            extra["documents"] = ["a"]
            message, second = ask(served, "", stream, extra=extra, tools=TOOLS, n=2)
            assert message == second
            assert (message["content"], message["finish"]) == ("Cold.", "stop")
            assert message["citations"][0]["sources"][0]["id"] == "doc:0"
            tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
            reply = served.openai.responses.create(
                model="any", input="Hi", tools=tools, stream=stream, extra_body=extra
            )
            assert (list(reply)[-1].response if stream else reply).output_text == "Cold."
        (message,) = ask(
            served, "No.", tools=TOOLS, tool_choice="required", parallel_tool_calls=False
        )
        assert calls_of(message)[0][1]["city"] in ("Oslo", "Lima")


@pytest.mark.slow
def test_users_own_parser_flag_wins(tmp_path):
    template = template_text("cmd3-v1")
    with chatting_with(tmp_path, template, "--reasoning-parser", "qwen3") as served:
        assert "leaves chat to SGLang, because a flag names a parser" in served.server.log
        assert ask(served, "<think>A</think>B")[0]["reasoning_content"] == "A"
        assert "names a parser" in served.post("/v2/chat", {"messages": QUESTION}).json()["message"]
