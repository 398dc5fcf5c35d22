"""Our grammars against `jsonschema`, and stop strings against a plain search."""

import functools
import itertools
import json

import jsonschema
import pytest
import xgrammar
from hypothesis import given
from hypothesis import strategies as st
from xgrammar.testing import _is_grammar_accept_string

from sglang_cohere.chat.prompt.schemas import format_for
from sglang_cohere.chat.reply.events import Reply
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser

TEXT = {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}
POINT = CLOSED | {
    "properties": {"a": {"type": "integer"}, "b": TEXT, 'c"': TEXT},
    "required": ["b"],
}
PATTERNS = [
    "^.+$",
    "^[^/]*$",
    r"^\S+\s\S+$",
    "a",
    "^a|b$",
    r'^(?:"|\\){1,2}?$',
    r"^[\sé]+$",
    "^a/b$",
]
SCHEMAS = {
    "lengths": TEXT | {"minLength": 1, "maxLength": 8},
    "nullable": {"type": ["string", "null"], "minLength": 2},
    "optional keys": POINT,
    "no required key": POINT | {"required": []},
    "two required keys": POINT | {"required": ["a", "b"]},
    "list": {"type": "array", "items": POINT, "minItems": 1, "maxItems": 2},
    "either": {"anyOf": [POINT, TEXT | {"minLength": 1}, {"enum": [1, None]}]},
    "reference": {"$defs": {"p": POINT}, "type": "array", "items": {"$ref": "#/$defs/p"}},
    "recursive": CLOSED | {"properties": {"a": {"$ref": "#"}, "b": TEXT}},
    **{pattern: TEXT | {"pattern": pattern} for pattern in PATTERNS},
}
# Python's `$` also matches before a last newline, so no text ends with one.
TEXTS = st.text('ab/é"\\\n ', max_size=4).filter(lambda text: not text.endswith("\n"))
VALUES = st.recursive(
    TEXTS | st.sampled_from([None, 1, 2]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b", 'c"', "d"]), inner, max_size=3)
    ),
    max_leaves=5,
)
POINTS = [
    dict(members)
    for count in range(4)
    for members in itertools.permutations({"a": 1, "b": "\n", 'c"': ""}.items(), count)
]
EXAMPLES = [*POINTS, *([one] for one in POINTS), [POINTS[2]] * 3, {"b": "", "a": {"b": ""}}, "a/b"]
EXAMPLES += ["".join(text) for n in range(4) for text in itertools.product('ab"\\é', repeat=n)]
EXAMPLES += ["a\nb", '" \\', "\né", None]


@functools.cache
def grammar_of(name):
    own = format_for(SCHEMAS[name])
    assert own["type"] == "grammar"
    return xgrammar.Grammar.from_structural_tag({"type": "structural_tag", "format": own})


def assert_agrees(name, value, indent=None):
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    is_valid = jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(value)
    assert _is_grammar_accept_string(grammar_of(name), text) == is_valid, text
    return is_valid


@pytest.mark.parametrize("name", SCHEMAS)
def test_grammar_takes_exactly_the_valid_values(name):
    assert {assert_agrees(name, value) for value in EXAMPLES} == {False, True}


def test_longest_length_is_enforced_and_counts_the_letters_of_an_escape():
    def takes(value):
        return _is_grammar_accept_string(grammar_of("lengths"), json.dumps(value))

    assert [takes("a" * 8), takes("a" * 9)] == [True, False]
    assert [takes("a" * 6 + "\n"), takes("\n" + "a" * 7)] == [True, False]


@given(st.sampled_from(list(SCHEMAS)), VALUES, st.sampled_from([None, 2]))
def test_grammar_agrees_on_any_value(name, value, indent):
    assert_agrees(name, value, indent)


@pytest.mark.parametrize(
    "pattern", [r"^\p{L}+$", r"^(?!a)b$", r"\ba", r"(a)\1", "(", "[", "a{2,1}", "*", "a*+"]
)
def test_pattern_that_no_grammar_can_hold_leaves_the_string_free(pattern):
    tag = {"type": "structural_tag", "format": format_for(TEXT | {"pattern": pattern})}
    assert _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(tag), '"x\\n"')


@given(
    st.text("ab\n", max_size=12),
    st.lists(st.text("ab\n", min_size=1, max_size=3), min_size=1, max_size=3),
    st.sets(st.integers(1, 70)),
)
def test_answer_ends_at_the_first_stop_however_it_is_cut(answer, stops, cuts):
    text = f"<|START_THINKING|>{stops[0]}<|END_THINKING|><|START_TEXT|>{answer}"
    parser = ReplyParser(ReplyFormat(stops=tuple(stops)))
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    reply = Reply([event for piece in pieces for event in parser.feed(piece)] + parser.finish())
    heads = (answer[:end] for end in range(len(answer) + 1))
    head = next((head for head in heads if head.endswith(tuple(stops))), answer)
    stop = max((stop for stop in stops if head.endswith(stop)), key=len, default=None)
    assert (reply.text("thinking"), parser.stop_string) == (stops[0], stop)
    assert reply.text("answer") == head.removesuffix(stop or "")
