"""Citations, read by Cohere's melody. Its quirks are covered here.

- Its time grows with the square of a span's length, and it leaks a stray tag in a way that
  depends on the chunks. So it gets one whole closing tag at a time, around a stand-in span.
- It does not check source numbers, which `Sources` does.
"""

import cohere_melody

from sglang_cohere.chat.reply.events import Channel, Citation

_OPENERS = ("<co>", "<co: ")
_CLOSERS = ("</co>", "</co: ")


def is_citation_tag(tag: str) -> bool:
    return tag.startswith(_OPENERS + _CLOSERS)


def may_become_citation_tag(start: str) -> bool:
    return is_citation_tag(start) or any(tag.startswith(start) for tag in _OPENERS + _CLOSERS)


class Spans:
    """Counts one channel's text, and remembers the span that is open in it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._length = 0
        self._span: list[str] | None = None

    def add(self, text: str) -> None:
        self._length += len(text)
        if self._span is not None:
            self._span.append(text)

    def tag(self, tag: str) -> list[Citation]:
        text = "".join(self._span or ())
        opens = tag.startswith(_OPENERS)
        self._span = [] if opens else None
        if opens or not text or not (sources := _sources_of(tag)):
            return []
        return [Citation(self._channel, self._length - len(text), self._length, text, sources)]


def _sources_of(closer: str) -> tuple[tuple[int, int], ...]:
    """Command R numbers its documents alone, and they count as the results of call 0."""
    options = cohere_melody.PyFilterOptions()
    if "[" in closer:
        parsed = cohere_melody.PyFilter(options.cmd3()).process_full(["<co>", "x", closer])
    else:
        pieces = ["Grounded answer:", "<co: 0>", "x", closer]
        parsed = cohere_melody.PyFilter(options.rag()).process_full(pieces)
    return tuple(
        (source.tool_call_index, result)
        for citation in parsed.citations
        for source in citation.sources
        for result in source.tool_result_indices
    )
