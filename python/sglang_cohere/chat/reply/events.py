"""What the parser makes of a reply. Every API is a view of these events."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Channel = Literal["thinking", "answer"]


class Text(NamedTuple):
    channel: Channel
    text: str


class Citation(NamedTuple):
    """The offsets count code points in the channel's clean text."""

    channel: Channel
    start: int
    end: int
    text: str
    sources: tuple[tuple[int, int], ...]
    """Each is the number of a call, and of one of its results."""


class CallStart(NamedTuple):
    name: str


class CallArguments(NamedTuple):
    """More of the call that started last."""

    text: str


class CallEnd(NamedTuple):
    is_whole: bool


Event = Text | Citation | CallStart | CallArguments | CallEnd


@dataclass
class Call:
    name: str
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False
    # The model's own ids are counters, which repeat from turn to turn.
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class Reply:
    """The events so far, joined."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._texts: dict[Channel, list[str]] = {"thinking": [], "answer": []}
        self.citations: list[Citation] = []
        self.calls: list[Call] = []
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case Text(channel, text):
                self._texts[channel].append(text)
            case Citation():
                self.citations.append(event)
            case CallStart(name):
                self.calls.append(Call(name))
            case CallArguments(text):
                self.calls[-1].pieces.append(text)
            case CallEnd(is_whole):
                self.calls[-1].is_whole = is_whole

    def text(self, channel: Channel) -> str:
        return "".join(self._texts[channel])

    @property
    def has_whole_calls(self) -> bool:
        return bool(self.calls) and all(call.is_whole for call in self.calls)
