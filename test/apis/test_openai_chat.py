"""The older and the newer fields of chat completions, and SGLang's own."""

import pytest

from sglang_cohere.chat.apis.openai.chat_request import ChatRequest
from support.agents.apis import reply_to
from support.chat import CITY, QUESTION, TOOLS, action

ROUTE = "/v1/chat/completions"


def complete(served, script, **fields):
    return reply_to(served, ROUTE, {"messages": QUESTION, **fields}, script)


def test_older_form_of_tools_completes_a_loop(chatting, shown):
    functions = [tool["function"] for tool in TOOLS]
    script = action(("weather", {"city": "Oslo"}))
    (choice,) = complete(chatting, script, functions=functions)["choices"]
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (call, "function_call")
    result = {"role": "function", "name": "weather", "content": "w_cold"}
    prompt = shown(
        ChatRequest, messages=[*QUESTION, choice["message"], result], functions=functions
    )
    assert (script in prompt, "w_cold" in prompt) == (True, True)
    chunks = complete(
        chatting, script, functions=functions, function_call={"name": "time"}, stream=True
    )
    assert chunks[1]["choices"][0]["delta"]["function_call"]["name"] == "time"


def test_custom_tool_gets_its_text(chatting, shown):
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    script = action(("patch", {"input": "a\nb"}))
    message = complete(chatting, script, tools=tools)["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "a\nb"}
    assert script in shown(ChatRequest, messages=[*QUESTION, message], tools=tools)


def test_only_allowed_tools_are_called(chatting):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "time"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    reply = complete(chatting, action(("weather", {})), max_tokens=100, **fields)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "time"


@pytest.mark.parametrize("content", ["Hi", [{"type": "text", "text": "Hi"}]])
def test_name_of_a_speaker_is_shown(shown, content):
    messages = [{"role": "user", "name": "Ada", "content": content}]
    assert "Ada: Hi" in shown(ChatRequest, messages=messages)


@pytest.mark.parametrize("route", ["/v1/completions", "/invocations"])
@pytest.mark.parametrize("fields", [{"suffix": "b"}, {"best_of": 2}], ids=str)
def test_completion_refuses_what_sglang_would_drop(chatting, route, fields):
    body = {"model": "any", "prompt": "a", "max_tokens": 1}
    reply = chatting.post(route, body | fields)
    assert (reply.status_code, next(iter(fields)) in reply.text) == (400, True)
    assert chatting.post(route, body).ok


def test_sglangs_own_fields_reach_it(chatting):
    ids = chatting.tokenizer.encode("one two", add_special_tokens=False)
    fields = {"input_ids": [5, 77], "rid": "mine", "return_token_ids": True}
    fields |= {"return_meta_info": True, "return_output_ids_in_sglext": True}
    reply = complete(chatting, "one two three", stop_token_ids=ids[1:], **fields)
    (choice,) = reply["choices"]
    assert (reply["id"], choice["meta_info"]["id"], choice["matched_stop"]) == (
        "mine",
        "mine",
        ids[1],
    )
    assert (choice["prompt_token_ids"], choice["response_token_ids"]) == ([5, 77], ids)
    assert (reply["sglext"], reply["metadata"]["weight_version"]) == (
        {"output_ids": [ids]},
        "default",
    )


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": " two"}, "one"),
        ({"stop": " two", "no_stop_trim": True}, "one two"),
        ({"stop_regex": " t.o"}, "one two"),
        ({"regex": "yes"}, "yes"),
        ({"response_format": {"type": "json_schema", "schema": {"const": "a"}}}, '"a"'),
    ],
    ids=str,
)
def test_each_choice_ends_as_asked(chatting, fields, content):
    choices = complete(chatting, "one two three", n=2, **fields)["choices"]
    assert [choice["message"]["content"] for choice in choices] == [content] * 2


def test_salt_keeps_a_prompt_from_the_cache_of_others(chatting):
    def cached(salt):
        usage = complete(chatting, "a", cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached("one"), cached("one") > 0, cached("two")) == (0, True, 0)


def test_types_that_are_not_jsons_are_mended(chatting):
    schema = CITY | {"properties": {"city": {"type": "varchar"}}}
    tools = [{"type": "function", "function": {"name": "a", "parameters": schema, "strict": True}}]
    reply = complete(chatting, action(("a", {"city": "x"})), tools=tools)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
