"""Any v2 request gets a prompt or a ValueError, and any reply parses the same however it is cut."""

import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.chat.apis.cohere.v2_request import ChatRequest
from sglang_cohere.chat.markers import CLOSERS, END_OF_TURN, OPENERS
from sglang_cohere.chat.reply.events import Reply
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser
from sglang_cohere.chat.turn import TurnMaker
from support.chat import CITY, TOOLS, action, command_r_with
from support.external.published import template_text
from support.mutations import damaged_bytes, damaged_json

CALL = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
RESULT = {"type": "document", "document": {"id": "r", "data": {"degrees": 4}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "How cold?"}]},
    {"role": "assistant", "tool_plan": "I will ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": [RESULT]},
]
DOCUMENTS = ["one", {"id": "b", "data": {"text": "two"}}, {"title": "three"}]
JSON_ANSWER = {"type": "json_object", "json_schema": CITY}
REQUESTS = [
    {"messages": MESSAGES, "tools": TOOLS, "strict_tools": True, "tool_choice": "REQUIRED"},
    {"messages": MESSAGES, "tools": TOOLS, "documents": DOCUMENTS, "safety_mode": "STRICT"},
    {"messages": MESSAGES[:2], "response_format": JSON_ANSWER, "thinking": {"token_budget": 5}},
    {"messages": MESSAGES[:2], "documents": DOCUMENTS, "citation_options": {"mode": "fast"}},
]
WORDS = [*ChatRequest.model_fields, "user", "assistant", "tool", "id", "data", "$ref", "$defs"]
WORDS += ["content", "properties", "type", "{{ 1 }}", "\ud800", '"\\ud800"', "NaN", END_OF_TURN]

REPLIES = [
    "<|START_THINKING|>A <co>b</co: 0:[0]><|END_THINKING|>" + action(("f", {"a": ["}", 1]})),
    "<|START_RESPONSE|>é <co>one</co: 0:[0,1],1:[0]> and <co>two</co: 1:[0]><|END_RESPONSE|>",
    'Plan: a\nAction: ```json\n[{"tool_name": "f", "parameters": {"a": "b"}}]\n```',
    "Relevant Documents: 0\nCited Documents: 0\nAnswer: a\nGrounded answer: <co: 0>a</co: 0>",
]
PIECES = [*OPENERS, *CLOSERS, END_OF_TURN, *'<>{}[]",:\\\n`', "<co>", "</co: ", "9" * 30, "\\ud800"]
FORMATS = st.builds(
    ReplyFormat,
    st.sampled_from([None, *OPENERS]),
    st.just(frozenset({"<PAD>"})),
    *[st.booleans()] * 6,
)


@pytest.fixture(scope="module")
def makers(tokenizer):
    templates = [template_text(name) for name in ("cmd3-v1", "cmd4")]
    templates.append(command_r_with("command-r-plus-tool_use"))
    return [TurnMaker(one, tokenizer, 8192) for one in templates]


@given(
    generation=st.integers(0, 2),
    body=st.sampled_from(REQUESTS).flatmap(lambda sample: damaged_json(sample, WORDS)),
)
def test_damaged_v2_request_is_refused_or_gets_a_prompt(makers, generation, body):
    turn = None
    with contextlib.suppress(ValueError):
        request = ChatRequest.model_validate_json(json.dumps(body))
        turn = makers[generation].prepare(request.conversation())
    if turn:
        assert turn.prompt_ids.count(turn.prompt_ids[0]) == 1, "exactly one BOS"
        described = [turn.describe(citation) for citation in turn.parse(REPLIES[1]).citations]
        assert json.dumps(
            [described, turn.grammar, request.settings()], ensure_ascii=False
        ).encode()


def parsed(pieces, reply_format):
    parser = ReplyParser(reply_format)
    reply = Reply([event for piece in pieces for event in parser.feed(piece)] + parser.finish())
    calls = [(call.name, call.arguments, call.is_whole) for call in reply.calls]
    return (
        {"thinking": reply.text("thinking"), "answer": reply.text("answer")},
        calls,
        reply.citations,
    )


@given(
    reply_format=FORMATS,
    damaged=st.sampled_from(REPLIES).flatmap(
        lambda sample: damaged_bytes(sample.encode(), [piece.encode() for piece in PIECES])
    ),
    cuts=st.sets(st.integers(1, 200)),
)
def test_damaged_reply_parses_the_same_however_it_is_cut(reply_format, damaged, cuts):
    text = damaged.decode(errors="replace")
    texts, calls, citations = whole = parsed([text], reply_format)
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert parsed(pieces, reply_format) == parsed(text, reply_format) == whole
    assert all(texts[c.channel][c.start : c.end] == c.text for c in citations)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments, _ in calls)
    assert json.dumps([texts, calls], ensure_ascii=False).encode()


@pytest.mark.parametrize("key", ["properties", "required"])
def test_tool_schema_with_a_part_of_the_wrong_type_is_refused(key):
    tool = {"function": {"name": "f", "parameters": {**CITY, key: True}}}
    with pytest.raises(ValueError, match=f"tool f, `{key}` must be"):
        ChatRequest(messages=MESSAGES[:2], tools=[tool]).conversation()
