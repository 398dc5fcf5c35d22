"""Reads the chunks that SGLang's generation yields."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_serving

from sglang_cohere.chat.apis.common import Logprob
from sglang_cohere.chat.reply.events import Event
from sglang_cohere.chat.reply.logprobs import AnswerTokens
from sglang_cohere.chat.reply.parser import ReplyParser
from sglang_cohere.chat.turn import Turn


class ChunkReader:
    """Reads one choice. A chunk holds all text so far, unless the server streams increments."""

    def __init__(self, turn: Turn) -> None:
        self.parser = ReplyParser(turn.reply_format)
        self.answer_tokens: AnswerTokens[Any] = AnswerTokens(turn.reply_format)
        self._characters = 0
        self._tokens = 0
        self._is_finished = False
        self._is_incremental = get_serving().incremental_streaming_output

    def events(self, chunk: Mapping[str, Any]) -> list[Event]:
        if self._is_finished:
            return []
        text = chunk.get("text") or ""
        events = self.parser.feed(text[self._characters :])
        self._characters = 0 if self._is_incremental else max(len(text), self._characters)
        self._is_finished = chunk["meta_info"].get("finish_reason") is not None
        return events + self.parser.finish() if self._is_finished else events

    def logprobs(self, chunk: Mapping[str, Any]) -> list[Logprob]:
        """The logprobs of the chunk's new tokens that wrote the answer."""
        if (rows := chunk["meta_info"].get("output_token_logprobs")) is None:
            return []
        new = [(row, row[2] or "") for row in rows[self._tokens :]]
        self._tokens = 0 if self._is_incremental else len(rows)
        kept = self.answer_tokens.add(new, chunk["meta_info"].get("finish_reason"))
        return [Logprob(row[0], row[1], text) for row, text in kept]


def answer_entries(tokens: AnswerTokens[Any], entries: list[Any], ending: Any) -> list[Any]:
    """Of OpenAI's logprob entries, as objects or dictionaries, those that wrote the answer."""
    kept = []
    for entry, text in tokens.add([(entry, dict(entry)["token"]) for entry in entries], ending):
        # A token that also holds part of a tag is cut to what it adds to the answer.
        cut = {} if text == dict(entry)["token"] else {"token": text, "bytes": list(text.encode())}
        kept.append(entry | cut if isinstance(entry, dict) else entry.model_copy(update=cut))
    return kept
