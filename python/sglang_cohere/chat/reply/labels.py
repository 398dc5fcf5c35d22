"""Command R opens the parts of a reply with labels. This rewrites them as Command 3's markers."""

import re

from sglang_cohere.chat.markers import START_ACTION, START_RESPONSE, START_THINKING

_MARKERS = {"Plan:": START_THINKING, "Reflection:": START_THINKING}
_MARKERS["Grounded answer:"] = START_RESPONSE
_NOT_SHOWN = ("Relevant Documents:", "Cited Documents:")
# The same answer usually follows, with citations.
_DRAFT = "Answer:"
_LABELS = (*_MARKERS, *_NOT_SHOWN, _DRAFT)
_ACTION = re.compile(r"Action:\s*(?:```(?:json)?)?\s*(?=[\[{])")
_MAX_LABEL_LENGTH = 40


class Labels:
    def __init__(self) -> None:
        self._line_start: str | None = ""
        """The start of a line, while it may still be a label."""
        self._draft: list[str] | None = None
        self._is_hidden = self._skips_space = self._is_answering = False
        self._gap: list[str] = []

    def feed(self, text: str) -> str:
        return "".join(map(self._step, text))

    def finish(self) -> str:
        rest = self._show(self._line_start or "")
        return rest if self._draft is None else START_RESPONSE + "".join(self._draft)

    def _step(self, character: str) -> str:
        if self._line_start is None:
            if character == "\n" and not self._is_answering:
                self._line_start = ""
            shown = self._show(character)
            self._is_hidden &= character != "\n"
            return shown
        start = self._line_start + character
        if start in _LABELS:
            return self._open(start, "")
        if len(start) <= _MAX_LABEL_LENGTH:
            if _ACTION.match(start):
                return self._open("Action:", character)
            squeezed = "Action:" + "".join(start[7:].split()) if start[:7] == "Action:" else start
            if any(label.startswith(squeezed) for label in (*_LABELS, "Action:```json")):
                self._line_start = start
                return ""
        self._line_start = "" if character == "\n" else None
        return self._show(start)

    def _open(self, label: str, rest: str) -> str:
        self._line_start = None
        self._skips_space = label not in _NOT_SHOWN
        self._gap = []
        self._is_hidden = label in _NOT_SHOWN
        if self._is_hidden:
            return ""
        if label == _DRAFT:
            self._draft = [] if self._draft is None else [*self._draft, "\n"]
            return ""
        marker = _MARKERS.get(label, START_ACTION)
        draft = self._draft
        self._draft = None
        self._is_answering = marker == START_RESPONSE
        kept = START_RESPONSE + "".join(draft) if draft and not self._is_answering else ""
        return kept + marker + self._show(rest)

    def _show(self, text: str) -> str:
        """Space waits for what follows it, because the space around a label is not text."""
        if self._is_hidden or not text:
            return ""
        if text.isspace():
            self._gap += [] if self._skips_space else [text]
            return ""
        text = "".join(self._gap) + text
        self._gap = []
        self._skips_space = False
        if self._draft is None:
            return text
        self._draft.append(text)
        return ""
