"""Reads a JSON list of tool calls while it is written.

melody's reader needs the keys in one order, cuts a string at a marker, and drops what is not
JSON. Here, whatever is not part of a call comes back as text.
"""

import json
from typing import Any

from sglang_cohere.chat.reply.arguments import ArgumentsRepair
from sglang_cohere.chat.reply.events import CallArguments, CallEnd, CallStart, Event, Text

# Command R's way to say that it needs no tool.
_NO_TOOL = ("directly_answer", "directly-answer")
_BETWEEN_CALLS = frozenset("[],` \t\r\n")


class JsonStrings:
    """Knows whether the text so far ends inside a string."""

    def __init__(self) -> None:
        self.inside = self._escaped = False

    def step(self, character: str) -> bool:
        """Whether the character belongs to a string, its quotes included."""
        was_inside = self.inside
        if character == '"' and not self._escaped:
            self.inside = not was_inside
        self._escaped = was_inside and character == "\\" and not self._escaped
        return was_inside or self.inside


class ActionReader:
    def __init__(self) -> None:
        self.strings = JsonStrings()
        self.declined = False
        """Whether the model said that it needs no tool."""
        self._call: _CallReader | None = None
        self._depth = 0
        self._is_prose = False

    def feed(self, text: str) -> list[Event]:
        events: list[Event] = []
        for index, character in enumerate(text):
            if not self._depth:
                self._is_prose |= character != "{" and character not in _BETWEEN_CALLS
                if self._is_prose:
                    return [*events, Text("answer", text[index:])]
            in_string = self.strings.step(character)
            if not self._call:
                if character == "{":
                    self._call = _CallReader()
                    self._depth = 1
                continue
            if not in_string:
                self._depth += (character in "{[") - (character in "}]")
            if not self._depth:
                events += self.finish(is_closed=True)
            elif self._depth == 1 and not in_string and character in ":,":
                events += self._call.punctuate(character)
            else:
                self._call.add(character)
        return events + (self._call.flush() if self._call else [])

    def finish(self, is_closed: bool = False) -> list[Event]:
        call = self._call
        self._call = None
        self._depth = 0
        if not call:
            return []
        events = call.finish(is_closed)
        self.declined |= call.name in _NO_TOOL
        return events


class _CallReader:
    """One object of the list, member by member."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._key: Any = None
        self._has_key = self._awaits_value = self._is_streaming = False
        self._raw: list[str] = []
        self._member_start = self._value_start = self._sent = 0
        self._arguments: str | None = None
        self._repair = ArgumentsRepair()
        self._strays: list[str] = []

    def add(self, character: str) -> None:
        if self._awaits_value and not character.isspace():
            self._is_streaming = character == "{" and self._wants_arguments and self._is_announced
            self._sent = len(self._raw)
            self._awaits_value = False
        self._raw.append(character)

    def punctuate(self, character: str) -> list[Event]:
        if character == ",":
            events = self._end_member()
            self._raw.append(character)
            self._member_start = len(self._raw)
            return events
        if not self._has_key:
            self._key = _loads(self._since(self._member_start))
            self._has_key = True
            self._raw.append(character)
            self._value_start = len(self._raw)
            self._awaits_value = True
        else:
            self.add(character)
        return []

    def flush(self) -> list[Event]:
        """The arguments that are new. Space at their end waits, since it may lie outside them."""
        if not self._is_streaming or self._raw[-1].isspace():
            return []
        text = self._since(self._sent)
        self._sent = len(self._raw)
        return self._send(text)

    def finish(self, is_closed: bool) -> list[Event]:
        events = self._end_member()
        if self.name is None:
            return [Text("answer", "{" + self._since(0) + "}" * is_closed)]
        if self._is_announced:
            if self._arguments is None and is_closed:
                self._arguments = "{}"
                events += self._send("{}")
            events += [CallArguments(self._repair.close()), CallEnd(self._repair.is_whole)]
        return events + [Text("answer", stray) for stray in self._strays]

    @property
    def _is_announced(self) -> bool:
        return self.name is not None and self.name not in _NO_TOOL

    @property
    def _wants_arguments(self) -> bool:
        is_new = self._has_key and self._arguments is None and not self._is_streaming
        return is_new and self._key in ("parameters", "arguments")

    def _end_member(self) -> list[Event]:
        value = self._since(self._value_start).strip() if self._has_key else ""
        events: list[Event] = []
        if self._is_streaming:
            self._arguments = value
            rest = self._since(self._sent).rstrip()
            events = self._send(rest)
        elif self._wants_arguments:
            self._arguments = _as_object(value)
            events = self._send(self._arguments) if self._is_announced else []
        elif self._key == "tool_name" and self.name is None and _is_name(name := _loads(value)):
            self.name = name
            if self._is_announced:
                events = [CallStart(name), *self._send(self._arguments or "")]
        elif self._key != "tool_call_id" and (member := self._since(self._member_start).strip()):
            self._strays.append(member)
        self._key = None
        self._has_key = False
        self._awaits_value = False
        self._is_streaming = False
        return events

    def _send(self, arguments: str) -> list[Event]:
        return [CallArguments(text)] if (text := self._repair.feed(arguments)) else []

    def _since(self, start: int) -> str:
        return "".join(self._raw[start:])


def _as_object(value: str) -> str:
    """Models also write null for no arguments, and an object inside a string."""
    inner = _loads(value)
    if isinstance(inner, str) and isinstance(_loads(inner), dict) and _is_encodable(inner):
        return inner
    return "{}" if value == "null" else value


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and _is_encodable(value)


def _is_encodable(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return None
