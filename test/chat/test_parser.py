"""The reply parser, with no server."""

import collections
import json
import re

import cohere_melody
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_cohere.chat.markers import CLOSERS, END_OF_TURN, OPENERS, START_THINKING
from sglang_cohere.chat.reply.arguments import INCOMPLETE, repaired
from sglang_cohere.chat.reply.events import Reply
from sglang_cohere.chat.reply.logprobs import AnswerTokens
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser
from support.chat import action

OLD = ReplyFormat(has_labels=True)
CUT = '{"a": "b", "incomplete_call": ""}'
UNREAD = '{"incomplete_call": "a}"}'
FORMATS = [
    ReplyFormat(),
    OLD,
    ReplyFormat(START_THINKING),
    ReplyFormat(is_json=True),
    ReplyFormat(may_think_unasked=True),
    ReplyFormat(has_tools=False, has_sources=False),
]
FRAGMENTS = [
    *OPENERS, *CLOSERS, END_OF_TURN, "<co>", "</co: 0:[1,2],1:[0]>", "</co>", "<co: 1>", "</co: 1>",
    *'<>{}[]",:\\ \n`', "<|", "<co", "é", "😀", "�", "Z", "QQ", "null", '"tool_name": "f"',
    '"parameters": ', '{"tool_name": "f", "parameters": {"Z": ', '"tool_call_id": "0",',
    "\nAction: ```json\n[", "\nPlan:", "\nGrounded answer:", "\nAnswer:", "\nCited Documents:",
]  # fmt: skip


def parse(pieces, reply_format=FORMATS[0]):
    parser = ReplyParser(reply_format)
    reply = Reply([event for piece in pieces for event in parser.feed(piece)] + parser.finish())
    calls = [(call.name, call.arguments, call.is_whole) for call in reply.calls]
    return reply.text("thinking"), reply.text("answer"), calls, reply.citations


def in_every_cut(text, reply_format=FORMATS[0]):
    whole = parse([text], reply_format)
    assert parse(text, reply_format) == whole
    for place in range(len(text)):
        assert parse([text[:place], text[place:]], reply_format) == whole
    return whole


@pytest.mark.parametrize(
    "text",
    ["<|START_RESPONSE|>Hi<|END_RESPONSE|>", "<|START_TEXT|>Hi<|END_TEXT|>\n", f"Hi{END_OF_TURN}"],
)
def test_answer_has_no_marker(text):
    assert in_every_cut(text) == ("", "Hi", [], [])


@pytest.mark.parametrize("opener", [None, START_THINKING], ids=["by the model", "by the prompt"])
@pytest.mark.parametrize("answer", ["<|START_RESPONSE|>B<|END_RESPONSE|>", "\nB"])
def test_thinking_and_answer_are_parted(opener, answer):
    text = ("" if opener else START_THINKING) + f"A <|END_THINKING|>{answer}"
    assert in_every_cut(text, ReplyFormat(opener))[:2] == ("A ", "B")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"tool_name": "f", "parameters": {}}', "{}"),
        ('{"tool_name": "f"}', "{}"),
        ('{"tool_name": "f", "parameters": null }', "{}"),
        ('{"parameters": {"a": [1, {}]} , "tool_name": "f"}', '{"a": [1, {}]}'),
        ('{"tool_name": "f", "parameters": "{\\"a\\": 1}"}', '{"a": 1}'),
        (
            '{"tool_name": "f", "parameters": {"a": "\\"<|END_ACTION|>}"}\n}',
            '{"a": "\\"<|END_ACTION|>}"}',
        ),
    ],
)
def test_call_is_read_whatever_its_keys_and_strings(body, arguments):
    text = f"<|START_ACTION|>[{body}, {body}]<|END_ACTION|>"
    assert in_every_cut(text) == ("", "", [("f", arguments, True)] * 2, [])


def test_arguments_stream_while_they_are_written():
    events = ReplyParser(ReplyFormat()).feed(
        '<|START_ACTION|>[{"tool_name": "f", "parameters": {"a": "b'
    )
    assert Reply(events).calls[0].arguments == '{"a": "b'


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'{"a": "x\|y \d \u12"}', {"a": r"x\|y \d \u12"}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        (r'{"a": "\ud800"}', {"a": r"\ud800"}),
        ('{"a": [1, True, None,],}', {"a": [1, True, None]}),
    ],
)
def test_arguments_that_are_nearly_json_become_what_was_meant(written, meant):
    text = f'<|START_ACTION|>[{{"tool_name": "f", "parameters": {written}}}]<|END_ACTION|>'
    ((_, arguments, is_whole),) = in_every_cut(text)[2]
    assert (json.loads(arguments), is_whole) == (meant, True)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text()) | st.dictionaries(st.text(), inner | st.text()),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), VALUES), st.sampled_from([None, 2]), st.booleans())
def test_valid_arguments_pass_unchanged_and_cut_ones_are_marked(value, indent, is_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=is_ascii)
    assert repaired(text) == text
    assert all(INCOMPLETE in json.loads(repaired(text[:cut])) for cut in range(len(text)))


@pytest.mark.parametrize("number", ["1e-300", "1.0e+100", "-2E0005", "1e-999", "9" * 300])
def test_very_small_or_large_number_leaves_a_call_whole(number):
    written = f'{{"tol": {number}, "path": "a"}}'
    text = f'<|START_ACTION|>[{{"tool_name": "f", "parameters": {written}}}]<|END_ACTION|>'
    assert in_every_cut(text)[2] == [("f", written, True)]


@pytest.mark.parametrize("number", ["1e999", "-1e999", "9" * 5000, "9" * 300 + "e99"], ids=len)
def test_number_that_clients_would_read_as_infinity_marks_the_call(number):
    assert json.loads(repaired(f'{{"a": {number}}}')) == {INCOMPLETE: f'"a": {number}}}'}


@settings(max_examples=1000)
@given(st.lists(st.sampled_from([*'{{}[]""",:\\ \nu1a-.', "d83d", "NaN", "true", '{"a": '])))
def test_any_arguments_become_a_json_object(fragments):
    value = json.loads(repaired("".join(fragments)), parse_constant=pytest.fail)
    assert isinstance(value, dict)
    assert json.dumps(value, ensure_ascii=False).encode()


def test_thinking_that_was_not_asked_for_stays_out_of_the_answer():
    unasked = ReplyFormat(may_think_unasked=True)
    text = "Hm.<|END_THINKING|><|START_TEXT|>Hi<|END_TEXT|>"
    assert in_every_cut(text, unasked)[:2] == ("Hm.", "Hi")
    assert in_every_cut("Hi", unasked)[:2] == ("", "Hi")


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_answers_tokens_join_to_the_answer(size):
    text = "Hm.<|END_THINKING|><|START_RESPONSE|>a < b <co>cc</co: 0:[0]> d<|END_RESPONSE|>"
    pieces = re.findall(rf"<\|\w+\|>|(?:(?!<\|).){{1,{size}}}", text)
    tokens = AnswerTokens(ReplyFormat(START_THINKING, frozenset({*OPENERS, *CLOSERS})))
    kept = tokens.add(list(enumerate(pieces)), {"type": "length"})
    assert "".join(part for _, part in kept) == "a < b cc d"
    assert not any("Hm" in pieces[place] or "<|" in pieces[place] for place, _ in kept)


@pytest.mark.parametrize(
    ("body", "answer", "calls"),
    [
        ('[{"tool_name": "f", "parameters": {"a": "b', "", [("f", CUT, False)]),
        ('[{"tool_name": "wea', '{"tool_name": "wea', []),
        ('[{"tool_name": "f", "parameters": {a}}]', "", [("f", UNREAD, False)]),
        ("I refuse.", "I refuse.", []),
    ],
)
def test_broken_call_is_not_whole_and_loses_nothing(body, answer, calls):
    assert in_every_cut(f"<|START_ACTION|>{body}")[1:3] == (answer, calls)


def test_marker_in_a_json_answer_is_part_of_its_string():
    value = json.dumps({"a": "<|END_RESPONSE|><co>"})
    assert (
        in_every_cut(f"<|START_RESPONSE|>{value}<|END_RESPONSE|>", ReplyFormat(is_json=True))[1]
        == value
    )


def test_tags_stay_where_there_is_nothing_to_cite():
    text = "<code><co>a</co: 0:[0]> a < b"
    assert in_every_cut(text, ReplyFormat(has_sources=False))[1] == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Just an answer.\nAction: none", ("", "Just an answer.\nAction: none", [])),
        ("Relevant Documents: 0\nCited Documents: None\nAnswer: Hi", ("", "Hi", [])),
        ("Answer: Hi\nGrounded answer: Ho\nPlan: b", ("", "Ho\nPlan: b", [])),
        (
            'Plan: Ask.\nAction: ```json\n[\n  {"tool_name": "f", "parameters": {"a": 1}}\n]\n```',
            ("Ask.", "", [("f", '{"a": 1}', True)]),
        ),
        ('Action:\n```json\n[{"tool_name": "directly-answer", "parameters": {}}]```', ("", "", [])),
    ],
)
def test_command_r_labels_are_read(text, expected):
    assert in_every_cut(text, OLD)[:3] == expected


def test_command_r_citation_names_its_documents():
    _, answer, _, (citation,) = in_every_cut("Grounded answer: é <co: 0,2>b</co: 0,2>", OLD)
    assert (answer, *citation[1:]) == ("é b", 2, 3, "b", ((0, 0), (0, 2)))


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=24), st.sampled_from(FORMATS), st.randoms())
def test_any_output_in_any_chunks_gives_one_result_and_keeps_its_text(
    fragments, reply_format, random
):
    text = "".join(fragments)
    cuts = sorted(random.choices(range(len(text) + 1), k=random.randrange(12)))
    thinking, answer, calls, citations = whole = parse([text], reply_format)
    assert (
        parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], reply_format)
        == whole
    )
    assert parse(text, reply_format) == whole
    assert all(isinstance(json.loads(arguments), dict) for _, arguments, _ in calls)
    for citation in citations:
        clean = thinking if citation.channel == "thinking" else answer
        assert clean[citation.start : citation.end] == citation.text
    # These are not shown by design: ids, lists of documents, drafts, and what lies inside a tag.
    if not re.search(r"tool_call_id|Cited|\nAnswer|</?co[^>]*[ZQé😀�]", text):
        kept = collections.Counter(
            thinking + answer + "".join(name + rest for name, rest, _ in calls)
        )
        assert all(kept[letter] == text.count(letter) for letter in "ZQé😀�")


WORDS = st.text("abé😀 ", min_size=1, max_size=6).map(lambda text: f"x{text}y")


@given(WORDS, st.lists(st.tuples(WORDS, WORDS, st.integers(0, 9)), max_size=4), st.booleans())
def test_well_formed_reply_is_read_as_melody_reads_it(thought, spans, calls):
    cited = "".join(f"{before}<co>{span}</co: {n}:[1,{n}]>" for before, span, n in spans)
    body = action(*((f"f{n}", {"a": span}) for _, span, n in spans))
    text = f"<|START_THINKING|>{thought}<|END_THINKING|>"
    text += body if calls else f"<|START_RESPONSE|>{cited}<|END_RESPONSE|>"
    theirs = cohere_melody.PyFilter(cohere_melody.PyFilterOptions().cmd3()).process_full_text(text)
    thinking, answer, found_calls, citations = parse([text])
    assert (thinking, answer) == (theirs.reasoning, theirs.content or "")
    assert found_calls == [(call.name, call.arguments, True) for call in theirs.tool_calls]
    assert [c[1:4] for c in citations] == [
        (c.start_index, c.end_index, c.text) for c in theirs.citations
    ]
