"""One corpus of conversations through every published template, and through edited copies."""

import functools
import json
import re

import pytest

from sglang_cohere.chat.apis.cohere.v2_request import ChatRequest
from sglang_cohere.chat.apis.common import Progress
from sglang_cohere.chat.markers import CHATBOT, END_OF_TURN, SYSTEM, USER
from sglang_cohere.chat.reply.parser import ReplyParser
from sglang_cohere.chat.turn import TurnMaker
from support.chat import TOOLS, command_r_with
from support.external.published import reference_folder, template_text

NUMBERING = ["cmd3-v1", "cmd4", "command-r7b-tool_use", "north-mini-code"]
NUMBERING += ["command-a-rag", "command-a-reasoning"]
COMMAND_RS = ["command-r-early-tool_use", "command-r-plus-tool_use"]
NO_TOOLS = "{% set tools = [] %}"
ROLE_TOKENS = {"system": SYSTEM, "user": USER, "assistant": CHATBOT}


def said(role, text, **others):
    return {"role": role, "content": text, **others}


def calling(*ids, **others):
    calls = [
        {"id": one, "function": {"name": "weather", "arguments": f'{{"city": "w_{one}"}}'}}
        for one in ids
    ]
    return {"role": "assistant", "tool_calls": calls, **others}


def result(call_id, content):
    return said("tool", content, tool_call_id=call_id)


def tool_taking(**properties):
    function = {"name": "w_tool", "description": 'w_say "hi"', "parameters": {}}
    function["parameters"] = {"type": "object", "properties": properties}
    return [{"type": "function", "function": function}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASK = said("user", "w_ask")
AGAIN = said("user", "w_again")
ANSWER = said("assistant", "w_answer")
FOUND = [{"type": "document", "document": {"data": {"w_key": f"w_found{n}"}}} for n in (1, 2)]
NESTED = {"type": "object", "properties": {"w_inner": {"enum": ["w_choice"]}}}
# Every word that begins with `w_` must reach the prompt.
HISTORIES = {
    "one question": [ASK],
    "system first": [said("system", "w_rule"), ASK],
    "system alone": [said("system", "w_rule")],
    "two systems": [said("system", "w_rule"), said("system", "w_more"), ASK],
    "system in the middle": [ASK, ANSWER, said("system", "w_rule"), AGAIN],
    "system last": [said("system", "w_rule"), ASK, said("system", "w_more")],
    "two questions": [ASK, AGAIN],
    "two answers": [ASK, ANSWER, said("assistant", "w_further"), AGAIN],
    "greeting first": [said("assistant", "w_hello"), ASK],
    "answer last": [ASK, ANSWER],
    "empty answer": [ASK, said("assistant", ""), AGAIN],
    "null answer": [ASK, said("assistant", None), AGAIN],
    "empty question": [said("user", ""), ANSWER, AGAIN],
    "parts": [
        said("system", parts("w_rule", "w_more")),
        said("user", parts("w_ask", "w_also")),
        said("assistant", parts("w_answer", "w_further")),
        AGAIN,
    ],
    "call with no plan": [ASK, calling("a"), result("a", "w_sunny")],
    "text beside a call": [ASK, calling("a", content="w_look"), result("a", "w_sunny")],
    "results out of order": [ASK, calling("a", "b"), result("b", "w_two"), result("a", "w_one")],
    "two results of a call": [ASK, calling("a"), result("a", "w_one"), result("a", "w_two")],
    "result in parts": [ASK, calling("a"), result("a", parts("w_one", "w_two"))],
    "result in documents": [ASK, calling("a"), result("a", FOUND)],
    "result in JSON": [ASK, calling("a"), result("a", '{"w_key": ["w_one", 2]}')],
    "empty result": [ASK, calling("a"), result("a", "")],
    "call with no result": [ASK, calling("a"), AGAIN],
    "an id used twice": [ASK, calling("a"), result("a", "w_1"), calling("a"), result("a", "w_2")],
    "after a tool loop": [ASK, calling("a"), result("a", "w_sunny"), ANSWER, AGAIN],
}
EXTRAS = {
    "alone": {},
    "tools": {"tools": TOOLS},
    "documents": {"documents": ["w_page", {"id": "x", "data": {"w_title": "w_text", "n": 3}}]},
    "both": {"tools": TOOLS, "documents": ["w_page"]},
    "no thinking": {"tools": TOOLS, "thinking": {"type": "disabled"}},
    "no call": {"tools": TOOLS, "tool_choice": "NONE"},
}
SCHEMAS = {
    "nested": tool_taking(w_outer=NESTED),
    "nullable": tool_taking(w_maybe={"type": ["string", "null"]}),
    "any of": tool_taking(w_either={"anyOf": [{"type": "integer"}, NESTED]}),
    "list": tool_taking(w_many={"type": "array", "items": NESTED, "description": "w_about"}),
    "untyped": tool_taking(w_any={}, w_all=True),
    "none": [{"type": "function", "function": {"name": "w_tool"}}],
}


def templates_of(name):
    if name in COMMAND_RS:
        return command_r_with(name)
    text = template_text(name)
    # Command A's `rag` template is its `tool_use` one with the tools switched off.
    return {"rag": text, "tool_use": text.replace(NO_TOOLS, "")} if name.endswith("rag") else text


@pytest.fixture(scope="module")
def maker_of(tokenizer):
    @functools.cache
    def maker_of(template):
        """Takes a published template's name, or a template's text."""
        is_name = template in NUMBERING + COMMAND_RS
        return TurnMaker(templates_of(template) if is_name else template, tokenizer, 8192)

    return maker_of


@pytest.fixture
def prompt(maker_of, tokenizer):
    def render(template, messages, **fields):
        maker = maker_of(template)
        return tokenizer.decode(ChatRequest(messages=messages, **fields).prepare(maker).prompt_ids)

    return render


def words(value):
    return re.findall(r"w_\w+", json.dumps(value))


def test_every_template_of_the_reference_data_is_tested():
    files = (reference_folder() / "templates").glob("*.jinja")
    assert {file.stem.removesuffix("-hf") for file in files} <= {*NUMBERING, *COMMAND_RS}


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("template", NUMBERING + COMMAND_RS)
def test_nothing_is_refused_lost_or_garbled(prompt, template, extra):
    for name, messages in HISTORIES.items():
        text = prompt(template, messages, **EXTRAS[extra])
        # Command R answers from a prompt that holds the results, and not the calls.
        is_answering = template in COMMAND_RS and extra in ("alone", "documents", "no call")
        sent = [{**m, "tool_calls": None} if is_answering else m for m in messages]
        assert [w for w in words([sent, EXTRAS[extra]]) if w not in text] == [], name
        assert not re.search(r"\{'(type|role)'|\bNone<\||\d{15}", text), name
        turns = text.split("<|START_OF_TURN_TOKEN|>")[1:]
        # Command R+'s template leaves a turn of calls open.
        closed = [turn for turn in turns[:-1] if "\nAction:\n" not in turn]
        assert {turn.count(END_OF_TURN) for turn in closed} == {1}, name
        for message in (m for m in messages if m["role"] != "tool"):
            for word in words(message.get("content")):
                (turn,) = (turn for turn in turns if word in turn)
                assert turn.startswith(ROLE_TOKENS[message["role"]]), name
        spoken = [w for m in messages if m["role"] != "tool" for w in words(m.get("content"))]
        assert sorted(spoken, key=text.index) == spoken, name


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("template", NUMBERING + COMMAND_RS)
def test_any_schema_of_a_tool_is_shown_whole(prompt, template, schema):
    text = prompt(template, [ASK], tools=SCHEMAS[schema])
    assert [word for word in words(SCHEMAS[schema]) if word not in text] == []


@pytest.mark.parametrize("documents", [[], ["a"]], ids=["alone", "after documents"])
@pytest.mark.parametrize("template", NUMBERING)
def test_result_is_one_result_with_the_number_of_its_call(prompt, template, documents):
    text = prompt(template, HISTORIES["results out of order"], tools=TOOLS, documents=documents)
    calls = dict(re.findall(r'"tool_call_id": "(\d)", "tool_name": "weather", .*?"(w_.)"', text))
    results = re.findall(r'"tool_call_id": "(\d)",\s+"results": \{\s+"0": (.*)\s+\},', text)
    tied = {calls[number]: words(json.loads(value)) for number, value in results if number in calls}
    assert tied == {"w_a": ["w_one"], "w_b": ["w_two"]}


@pytest.mark.parametrize("template", NUMBERING + COMMAND_RS)
def test_plan_reaches_the_prompt(prompt, template):
    messages = [ASK, calling("a", tool_plan="w_plan"), result("a", "w_sunny")]
    assert "w_plan" in prompt(template, messages, tools=TOOLS)


@pytest.mark.parametrize("key", ["tool_plan", "thought"])
def test_plan_is_found_under_the_key_of_an_edited_copy(prompt, key):
    # This copy is llama.cpp's, which has its own key.
    before, after = template_text("command-r7b-tool_use").split("reasoning_content")
    edited = before + key + after
    messages = [ASK, calling("a", tool_plan="w_plan"), result("a", "w_sunny")]
    assert "<|START_THINKING|>w_plan<|END_THINKING|>" in prompt(edited, messages, tools=TOOLS)


def test_reasoning_that_is_on_by_default_is_a_thinking_part(maker_of):
    request = ChatRequest(messages=[ASK], tools=TOOLS)
    turn = request.prepare(maker_of("command-a-reasoning"))
    view = request.view(turn, [Progress(prompt_tokens=1, ending="length")])
    opener = "" if turn.reply_format.opened_by else "<|START_THINKING|>"
    view.add([*ReplyParser(turn.reply_format).feed(f"{opener}Hm.<|END_THINKING|>")], [], 0)
    assert view.whole()["message"]["content"] == [{"type": "thinking", "thinking": "Hm."}]


def test_north_that_thinks_with_reasoning_off_answers_cleanly(maker_of):
    request = ChatRequest(messages=[ASK], thinking={"type": "disabled"})
    turn = request.prepare(maker_of("north-mini-code"))
    reply = turn.parse("Hm.<|END_THINKING|><|START_TEXT|>Hi<|END_TEXT|>")
    assert reply.text("answer") == "Hi"


@pytest.mark.parametrize("arguments", [r'{"a": "w_x\|y"}', '{"a": "w_x', "w_x", '["w_x"]'])
@pytest.mark.parametrize("template", NUMBERING + COMMAND_RS)
def test_any_past_arguments_can_be_sent_back(prompt, template, arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}, result("a", "Failed.")]
    assert "w_x" in prompt(template, messages, tools=TOOLS)
