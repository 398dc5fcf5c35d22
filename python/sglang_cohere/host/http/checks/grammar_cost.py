"""Estimates the work of compiling grammars, from the rules into which XGrammar turns each kind.

At each place in a rule, XGrammar tries the vocabulary against all that may come next. So the work
is the sum of those choices. A step is one choice that few tokens match. The weights were fitted to
XGrammar 0.2.9 with Cohere's 256,000 tokens, where a million steps take 3 to 5 s of one core.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from xgrammar import Grammar

from sglang_cohere.host.http.limits import MAX_GRAMMAR_STEPS

_STEPS_A_CHARACTER = 8
# A class that holds most letters matches much of the vocabulary, and more if it holds the space.
_STEPS_FOR_LETTERS = 2_500
_STEPS_FOR_TEXT = 10_000
# XGrammar writes out a repetition up to this many times, and counts the rest.
_MAX_COPIES = 128
# It has a shortcut for the characters of a JSON string that has a length.
_STRING_CHARACTER = r"(([^\"\\\r\n]))"

_LITERAL = r'"(?:[^"\\]++|\\.)*+"'
_RULE = re.compile(r"^([\w.-]+)\S* ::= (.*)", re.MULTILINE)
_PATTERN = re.compile(rf"Regex\(({_LITERAL})")
_ELEMENT = re.compile(
    rf"({_LITERAL}|\[(?:[^\]\\]++|\\.)*+\]|[\w.-]+|\||\(=)(?:\{{(\d+), (-?\d+)\}}|(\*))?"
)


class _Element(NamedTuple):
    text: str
    """A quoted literal, a class of characters, or the name of a rule."""
    is_optional: bool = False
    copies: int = 1


class _Summary(NamedTuple):
    choices: int = 0
    """The steps that it takes to try each way in which it can begin."""
    may_be_empty: bool = False
    splits: int = 0
    """If any run of letters matches it, in how many places one may stand. Otherwise 0."""


_Rules = dict[str, list[list[_Element]]]


class CostMeter:
    """Adds up grammars. Rules of one shape count once, because XGrammar reuses their results."""

    def __init__(self) -> None:
        self.steps = 0
        self._shapes: set[tuple[str, tuple[tuple[_Summary, int], ...]]] = set()

    def add(self, grammar: Grammar) -> None:
        text = str(grammar)
        # Reading the rules takes time too, so their size alone can end the count.
        self.steps += len(text) // 2
        if self.steps > MAX_GRAMMAR_STEPS:
            return
        rules = _read_rules(text)
        summaries: dict[str, _Summary] = {}
        for name in _used_first(rules):
            ways = [_join([_summarise(e, summaries) for e in way]) for way in rules[name]]
            choices, may_be_empty, splits = zip(*ways, strict=True)
            summaries[name] = _Summary(sum(choices), any(may_be_empty), max(splits))
        for ways_of_rule in rules.values():
            for way in ways_of_rule:
                self._add_way(way, summaries)

    def _add_way(self, way: list[_Element], summaries: dict[str, _Summary]) -> None:
        literals = "".join(element.text for element in way if element.text[0] == '"')
        self.steps += _STEPS_A_CHARACTER * len(literals)
        shape = tuple((_summarise(element, summaries), element.copies) for element in way)
        if (literals, shape) in self._shapes:
            return
        self._shapes.add((literals, shape))
        choices = optional_run = 0
        for own, copies in reversed(shape):
            choices = own.choices + (choices if own.may_be_empty else 0)
            optional_run = optional_run + 1 if own.may_be_empty else 0
            # Several ways to match the same text also slow the scheduler down at every token.
            overlap = max(choices // _STEPS_FOR_TEXT, optional_run, 1)
            self.steps += choices * overlap * max(copies, own.splits)


def _read_rules(text: str, prefix: str = "") -> _Rules:
    rules: _Rules = {}
    for name, body in _RULE.findall(text):
        ways: list[list[_Element]] = [[]]
        rules[prefix + name] = ways
        if pattern := _PATTERN.match(body):
            # A schema's pattern stays a regular expression, which has rules of its own.
            with contextlib.suppress(RuntimeError, ValueError):
                inner = f"{prefix}{name}/"
                rules |= _read_rules(str(Grammar.from_regex(json.loads(pattern[1]))), inner)
                ways[0].append(_Element(f"{inner}root"))
            continue
        for word, low, high, star in _ELEMENT.findall('"c"' if body == _STRING_CHARACTER else body):
            if word == "(=":  # A hint at what follows the rule.
                break
            if word == "|":
                ways.append([])
            elif word != '""':
                copies = min(max(int(low or 1), int(high or 1), 1), _MAX_COPIES)
                spelt = word if word[0] in '"[' else prefix + word
                ways[-1].append(_Element(spelt, bool(star) or low == "0", copies))
    return rules


def _used_first(rules: _Rules) -> Iterator[str]:
    """Each rule after those that it uses. Chains of rules run too deep for recursion."""
    seen = set()
    waiting = [(name, False) for name in rules]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            yield name
        elif name in rules and name not in seen:
            seen.add(name)
            waiting.append((name, True))
            waiting += [(element.text, False) for way in rules[name] for element in way]


def _summarise(element: _Element, summaries: dict[str, _Summary]) -> _Summary:
    if element.text[0] == "[":
        own = _summarise_class(element.text)
    else:
        own = summaries.get(element.text, _Summary(1))
    may_be_empty = own.may_be_empty or element.is_optional
    return _Summary(own.choices, may_be_empty, own.splits * element.copies)


def _join(parts: list[_Summary]) -> _Summary:
    needed = [index for index, part in enumerate(parts) if not part.may_be_empty]
    opening = parts[: needed[0] + 1] if needed else parts
    takes_letters = all(parts[index].splits for index in needed)
    splits = max((part.splits for part in parts), default=0) if takes_letters else 0
    return _Summary(sum(part.choices for part in opening), not needed, splits)


@functools.lru_cache(maxsize=256)
def _summarise_class(text: str) -> _Summary:
    try:
        matched = re.findall(re.sub(r"\\0", r"\\x00", text), " etaoinsr")
    except re.error:
        return _Summary(_STEPS_FOR_TEXT, splits=1)
    if len(matched) < 5:
        return _Summary(1)
    return _Summary(_STEPS_FOR_TEXT if " " in matched else _STEPS_FOR_LETTERS, splits=1)
