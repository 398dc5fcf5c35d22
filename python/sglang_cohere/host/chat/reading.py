"""Reads the chunks that SGLang's generation yields."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.runtime_context import get_serving

from sglang_cohere.chat.reply.events import Event
from sglang_cohere.chat.reply.parser import ReplyParser
from sglang_cohere.chat.turn import Turn


class ChunkReader:
    """Reads one choice. A chunk holds all text so far, unless the server streams increments."""

    def __init__(self, turn: Turn) -> None:
        self.parser = ReplyParser(turn.reply_format)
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

    def logprobs(self, chunk: Mapping[str, Any]) -> list[tuple[float, int, str]]:
        rows = chunk["meta_info"].get("output_token_logprobs") or []
        new = rows[self._tokens :]
        self._tokens = 0 if self._is_incremental else len(rows)
        return new
