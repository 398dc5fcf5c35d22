"""Turns a reply into events, in the same way however it is cut into pieces."""

import functools
import re
from dataclasses import dataclass

from sglang_cohere.chat.markers import (
    CLOSERS,
    END_OF_TURN,
    END_THINKING,
    OPENERS,
    START_ACTION,
    START_THINKING,
)
from sglang_cohere.chat.reply.actions import ActionReader, JsonStrings
from sglang_cohere.chat.reply.citations import Spans, is_citation_tag, may_become_citation_tag
from sglang_cohere.chat.reply.events import Channel, Event, Text
from sglang_cohere.chat.reply.labels import Labels
from sglang_cohere.chat.reply.stops import Stops

# Room for a citation with hundreds of sources.
_MAX_TAG_LENGTH = 2000
_TAG = rf"<[^<>\n]{{1,{_MAX_TAG_LENGTH}}}>"
_UNFINISHED_TAG = rf"<[^<>\n]{{0,{_MAX_TAG_LENGTH}}}"


@dataclass(frozen=True)
class ReplyFormat:
    opened_by: str | None = None
    """The marker that the prompt left open."""
    controls: frozenset[str] = frozenset({END_OF_TURN})
    """The control tokens that are left out of the text, as the markers always are."""
    has_labels: bool = False
    has_tools: bool = True
    has_sources: bool = True
    """Whether there is anything to cite. If not, `<co>` in a reply is ordinary text."""
    is_json: bool = False
    separates_thinking: bool = True
    may_think_unasked: bool = False
    """Whether unmarked text at the start may turn out to be thinking, as Command 4's may."""
    stops: tuple[str, ...] = ()
    keeps_stop: bool = False


@functools.cache
def _tag_patterns(controls: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A whole tag, and the start of one at a text's end. A control token may have any shape."""
    others = sorted((c for c in controls if not re.fullmatch(_TAG, c)), key=len, reverse=True)
    starts = {control[:end] for control in others for end in range(1, len(control))}
    # A control token may follow a `<` that is text.
    tag = rf"(?!<[^<>\n]*?(?:{'|'.join(map(re.escape, others))})){_TAG}" if others else _TAG
    whole = "|".join([*map(re.escape, others), tag])
    unfinished = "|".join([*map(re.escape, starts), _UNFINISHED_TAG])
    return re.compile(f"({whole})"), re.compile(rf"(?:{unfinished})\Z")


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._held = ""
        self._markers = reply_format.controls | {*OPENERS, *CLOSERS}
        self._tag, self._unfinished_tag = _tag_patterns(reply_format.controls)
        self._labels = Labels() if reply_format.has_labels else None
        self._spans: dict[Channel, Spans] = {
            "thinking": Spans("thinking"),
            "answer": Spans("answer"),
        }
        self._block = reply_format.opened_by
        self._action = ActionReader()
        self._json = JsonStrings()
        # Outside any block, space is text only between two pieces of text.
        self._gap: list[str] = []
        self._after_marker = False
        self._unplaced: list[str] | None = None
        """That unmarked text, until a marker or the end shows what it is."""
        if reply_format.may_think_unasked and not reply_format.opened_by:
            self._unplaced = []
        self.declined_tools = False
        self._stops = Stops(reply_format.stops, reply_format.keeps_stop)

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""
        return self._stops.matched

    def feed(self, text: str) -> list[Event]:
        text = self._held + (self._labels.feed(text) if self._labels else text)
        cut = self._unfinished_from(text) if self._unfinished_tag.search(text) else len(text)
        self._held = text[cut:]
        events = self._read(text[:cut])
        return self._stops.feed(events) if self._format.stops else events

    def finish(self) -> list[Event]:
        events = self._read(self._held + (self._labels.finish() if self._labels else ""))
        events += self._place_start(None) + self._end_action() + self._flush_gap()
        return self._stops.feed(events) + self._stops.finish() if self._format.stops else events

    def _unfinished_from(self, text: str) -> int:
        """Where the end of the text may still become a tag."""
        start = max((tag.end() for tag in self._tag.finditer(text)), default=0)
        while unfinished := self._unfinished_tag.search(text, start):
            if self._may_be_tag(unfinished[0]):
                return unfinished.start()
            start = unfinished.start() + 1
        return len(text)

    def _may_be_tag(self, start: str) -> bool:
        is_cited = self._format.has_sources and may_become_citation_tag(start)
        return is_cited or any(marker.startswith(start) for marker in self._markers)

    def _read(self, text: str) -> list[Event]:
        events: list[Event] = []
        for index, piece in enumerate(self._tag.split(text)):
            is_tag = index % 2 and not self._strings.inside
            if self._unplaced is not None:
                if not (is_tag and piece in (*OPENERS, *CLOSERS)):
                    self._unplaced.append(piece)
                    continue
                events += self._place_start(piece)
            if is_tag and piece in self._markers:
                events += self._mark(piece)
            elif is_tag and self._cites and is_citation_tag(piece):
                events += [*self._flush_gap(), *self._spans[self._channel].tag(piece)]
            elif piece:
                events += self._text(piece)
        return events

    def _place_start(self, marker: str | None) -> list[Event]:
        text = "".join(self._unplaced or ())
        self._unplaced = None
        if text and marker == END_THINKING:
            self._block = START_THINKING
        return self._read(text)

    def _mark(self, marker: str) -> list[Event]:
        if marker not in OPENERS and marker not in CLOSERS:
            return []
        events = self._end_action()
        self._block = marker if marker in OPENERS else None
        self._gap = []
        self._after_marker = True
        return events

    def _text(self, text: str) -> list[Event]:
        if self._block == START_ACTION and self._format.has_tools:
            return self._counted(self._action.feed(text))
        if self._block == START_ACTION or (self._format.is_json and self._block != START_THINKING):
            for character in text:
                self._strings.step(character)
        if self._block:
            return self._counted([Text(self._channel, text)])
        text = text.lstrip() if self._after_marker else text
        events: list[Event] = []
        if words := text.rstrip():
            events = self._flush_gap() + self._counted([Text("answer", words)])
            self._after_marker = False
        self._gap.append(text[len(words) :])
        return events

    def _flush_gap(self) -> list[Event]:
        gap = "".join(self._gap)
        self._gap = []
        return self._counted([Text("answer", gap)]) if gap else []

    def _end_action(self) -> list[Event]:
        events = self._counted(self._action.finish())
        self.declined_tools |= self._action.declined
        self._action = ActionReader()
        return events

    def _counted(self, events: list[Event]) -> list[Event]:
        for event in events:
            if isinstance(event, Text):
                self._spans[event.channel].add(event.text)
        return events

    @property
    def _strings(self) -> JsonStrings:
        return self._action.strings if self._block == START_ACTION else self._json

    @property
    def _cites(self) -> bool:
        return self._format.has_sources and self._block != START_ACTION

    @property
    def _channel(self) -> Channel:
        is_apart = self._block == START_THINKING and self._format.separates_thinking
        return "thinking" if is_apart else "answer"
