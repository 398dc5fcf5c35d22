"""Finds the tokens that wrote the answer, so that logprobs line up with it."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from sglang_cohere.chat.reply.events import Event, Text
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser

Token = TypeVar("Token")


class AnswerTokens(Generic[Token]):
    """Reads a reply token by token, and leaves out markers, thinking, calls and citation tags."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._parser = ReplyParser(reply_format)
        self._controls = reply_format.controls
        self._waiting: list[tuple[Token, str]] = []
        self._last: Token

    def add(
        self, tokens: Sequence[tuple[Token, str]], ending: Mapping[str, Any] | None
    ) -> list[tuple[Token, str]]:
        """Takes and gives tokens with their texts. The texts that it gives join to the answer.

        `ending` is SGLang's finish reason, which comes with the last tokens.
        """
        kept = []
        for token, text in _before_stop(tokens, ending.get("matched") if ending else None):
            self._last = token
            if text not in self._controls:
                self._waiting.append((token, text))
            kept += self._writers_of(self._parser.feed(text))
        return kept + self._writers_of(self._parser.finish()) if ending else kept

    def _writers_of(self, events: list[Event]) -> list[tuple[Token, str]]:
        """Matches from the end, since what the parser has dropped lies before what it gives."""
        if not events:
            return []
        answer = "".join(e.text for e in events if isinstance(e, Text) and e.channel == "answer")
        writers = []
        start = len(answer)
        for token, text in reversed(self._waiting):
            end = start
            for character in reversed(text):
                start -= start > 0 and answer[start - 1] == character
            if start < end:
                writers.append((token, answer[start:end]))
        if start:
            # This much was held back from a token that has gone out already.
            token, text = writers.pop() if writers else (self._last, "")
            writers.append((token, answer[:start] + text))
        self._waiting = []
        return writers[::-1]


def _before_stop(tokens: Sequence[tuple[Token, str]], stop: Any) -> Sequence[tuple[Token, str]]:
    """SGLang cuts what its own stops match from the text, but not from the logprobs."""
    if isinstance(stop, int):
        return tokens[:-1]
    room = "".join(text for _, text in tokens).find(stop) if isinstance(stop, str) else -1
    if room < 0:
        return tokens
    kept = []
    for token, text in tokens:
        if room > 0:
            kept.append((token, text[:room]))
        room -= len(text)
    return kept
