"""Ends a reply at a stop string in its answer. The thinking and the calls may hold one freely."""

from collections.abc import Iterable, Sequence

from sglang_cohere.chat.reply.events import Citation, Event, Text


class Stops:
    """Holds back the end of the answer for as long as it may become a stop string."""

    def __init__(self, strings: Sequence[str], keeps_match: bool) -> None:
        self.matched: str | None = None
        self._strings = strings
        self._keeps_match = keeps_match
        self._held = ""
        self._sent = 0
        self._citations: list[Citation] = []

    def feed(self, events: Iterable[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self.matched is not None:
                break
            if isinstance(event, Text) and event.channel == "answer":
                passed += self._read(event.text)
            elif isinstance(event, Citation) and event.channel == "answer":
                self._citations.append(event)
                passed += self._send(0)
            else:
                passed += [*self.finish(), event]
        return passed

    def finish(self) -> list[Event]:
        return self._send(len(self._held)) if self.matched is None else []

    def _read(self, text: str) -> list[Event]:
        held = self._held = self._held + text
        # The one that ends first counts, so that the result does not depend on the chunks.
        found = [(at + len(s), at, s) for s in self._strings if (at := held.find(s)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return self._send(end if self._keeps_match else start)
        first = max(len(held) - max(map(len, self._strings)), 0)
        starts = (
            at
            for at in range(first, len(held))
            if any(string.startswith(held[at:]) for string in self._strings)
        )
        return self._send(next(starts, len(held)))

    def _send(self, length: int) -> list[Event]:
        """A citation follows the last of its text."""
        text, self._held = self._held[:length], self._held[length:]
        self._sent += length
        events: list[Event] = [Text("answer", text)] if text else []
        while self._citations and self._citations[0].end <= self._sent:
            events.append(self._citations.pop(0))
        return events
