"""Keeps a call's arguments valid JSON while they stream, whatever the model writes."""

import json
import math
import re

from sglang_cohere.chat.limits import MAX_NESTING

# A call that was cut off or cannot be read gets this argument, so that no tool takes it for whole.
# Its value is the text that could not be placed.
INCOMPLETE = "incomplete_call"

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHONS_LITERALS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(
    r'\\(["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_UNFINISHED_ESCAPE = re.compile(
    r"\\(u[0-9a-fA-F]{0,3}|u[dD][89abAB][0-9a-fA-F]{2}(\\(u[0-9a-fA-F]{0,3})?)?)?"
)
_CLOSERS = {"{": "}", "[": "]"}
_SPACE = " \t\r\n"


class ArgumentsRepair:
    """What `feed` has returned, followed by what `close` returns, is always a JSON object.

    Valid text passes unchanged. An unknown escape keeps its backslash, a raw line break is escaped,
    a trailing comma is dropped, and Python's True, False and None are read.
    """

    def __init__(self) -> None:
        self._open: list[str] = []
        self._expected = "value"
        """One of value, key, colon, comma and end."""
        self._held: list[str] = []
        """Text that may not go out yet, because the object could not be closed after it."""
        self._literal: list[str] = []
        self._string: str | None = None
        """Whether a key or a value is open."""
        self._escape = ""
        self._has_member = False
        self._has_failed = False

    @property
    def is_whole(self) -> bool:
        return self._expected == "end" and not self._has_failed

    def feed(self, text: str) -> str:
        return "".join(map(self._step, text))

    def close(self) -> str:
        if self.is_whole:
            return "".join(self._held).rstrip(_SPACE)
        unread = "".join([*self._held, *self._literal, self._escape]).lstrip(f",{_SPACE}")
        if self._expected == "end":
            unread = unread.removeprefix("}").lstrip(_SPACE)
        ending = '"' * (self._string == "value") + "".join(self._open[:0:-1])
        ending += ", " if self._has_member else "" if self._open else "{"
        return f'{ending}"{INCOMPLETE}": {json.dumps(unread, ensure_ascii=False)}}}'

    def _step(self, character: str) -> str:
        if self._has_failed:
            return self._fail(character)
        if self._string:
            return self._step_in_string(character)
        if self._literal and character in f",]}}{_SPACE}":
            return self._end_literal() + self._step(character)
        if character in _SPACE:
            self._held.append(character)
        elif self._open and character == self._open[-1] and self._may_close:
            return self._close_container(character)
        elif (self._expected, character) in (("comma", ","), ("colon", ":")):
            self._held.append(character)
            self._expected = "key" if character == "," and self._open[-1] == "}" else "value"
        elif self._expected == "key" and character == '"':
            self._held.append(character)
            self._string = "key"
        elif self._expected == "value" and (self._open or character == "{"):
            return self._begin_value(character)
        else:
            return self._fail(character)
        return ""

    @property
    def _may_close(self) -> bool:
        return self._expected in ("comma", "key" if self._open[-1] == "}" else "value")

    def _begin_value(self, character: str) -> str:
        if self._literal or character not in '"{[':
            self._literal.append(character)
            return ""
        if character != '"' and len(self._open) >= MAX_NESTING - 1:
            return self._fail(character)
        released = self._release(character)
        if character == '"':
            self._string = "value"
        else:
            self._open.append(_CLOSERS[character])
            self._expected = "key" if character == "{" else "value"
        return released

    def _close_container(self, closer: str) -> str:
        self._held = [character for character in self._held if character != ","]
        if len(self._open) == 1:
            # The last brace waits, because more text after it would make the call incomplete.
            self._held.append(closer)
            self._expected = "end"
            return ""
        self._open.pop()
        self._expected = "comma"
        return self._release(closer)

    def _end_literal(self) -> str:
        word = "".join(self._literal)
        self._literal = []
        word = _PYTHONS_LITERALS.get(word, word)
        # Clients read a larger number as infinity, and cannot send that back as JSON.
        is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
        if not is_number and word not in _PYTHONS_LITERALS.values():
            return self._fail(word)
        self._expected = "comma"
        return self._release(word)

    def _step_in_string(self, character: str) -> str:
        if self._escape or character == "\\":
            escape = self._escape + character
            self._escape = escape if _UNFINISHED_ESCAPE.fullmatch(escape) else ""
            if self._escape:
                return ""
            if _ESCAPE.fullmatch(escape):
                return self._add_to_string(escape)
            return self._add_to_string("\\\\") + self.feed(escape[1:])
        written = self._add_to_string(json.dumps(character)[1:-1] if character < " " else character)
        if character == '"':
            self._expected = "colon" if self._string == "key" else "comma"
            self._string = None
        return written

    def _add_to_string(self, text: str) -> str:
        if self._string == "value":
            return text
        self._held.append(text)
        return ""

    def _release(self, text: str) -> str:
        released = "".join(self._held) + text
        self._held = []
        self._has_member |= bool(self._open)
        return released

    def _fail(self, text: str) -> str:
        self._has_failed = True
        self._held.append(text)
        return ""


def repaired(arguments: str) -> str:
    repair = ArgumentsRepair()
    return repair.feed(arguments) + repair.close()
