"""Reads the chunks that SGLang's generation yields."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import HTTPException
from sglang.srt.entrypoints.openai.utils import token_id_to_bytes

from sglang_cohere.chat.apis.common import Logprob, Progress
from sglang_cohere.chat.reply.events import Event, Text
from sglang_cohere.chat.reply.logprobs import AnswerTokens
from sglang_cohere.chat.reply.parser import ReplyFormat, ReplyParser

_ROWS = ("output_token_logprobs", "output_top_logprobs")


class ChunkReader:
    """Reads one reply. A chunk holds all of it so far, unless the server streams increments."""

    def __init__(self, manager: Any, reply_format: ReplyFormat, progress: Progress) -> None:
        self.parser = ReplyParser(reply_format)
        self.progress = progress
        self._manager = manager
        self._answer_tokens: AnswerTokens[Logprob] = AnswerTokens(reply_format)
        self._characters = 0
        self._lists: dict[str, list[Any]] = {name: [] for name in ("output_ids", *_ROWS)}
        self._thinking: list[str] = []

    def read(self, chunk: Mapping[str, Any]) -> tuple[list[Event], list[Logprob]]:
        """The new events, and the logprobs of the new tokens that wrote the answer."""
        details = chunk["meta_info"]
        ending = details.get("finish_reason")
        if ending and ending["type"] == "abort" and ending.get("status_code"):
            raise HTTPException(ending["status_code"], ending.get("message") or "aborted")
        text = chunk.get("text") or ""
        events = self.parser.feed(text[self._characters :])
        if not self._manager.incremental_streaming_output:
            self._characters = max(len(text), self._characters)
        events += self.parser.finish() if ending else []
        if stop := self.parser.stop_string:
            if not ending:
                self._manager.abort_request(details["id"])
            ending = {"type": "stop", "matched": stop}
        self._thinking += [
            e.text for e in events if isinstance(e, Text) and e.channel == "thinking"
        ]
        self._extend("output_ids", chunk)
        rows, tops = (self._extend(name, details) for name in _ROWS)
        self._note(chunk, ending)
        if _ROWS[0] not in details:
            return events, []
        # The reader of tokens finds our stop strings for itself.
        return events, self._logprobs(rows, tops, details.get("finish_reason"))

    def _extend(self, name: str, fields: Mapping[str, Any]) -> Sequence[Any]:
        known = self._lists[name]
        new = (fields.get(name) or [])[
            0 if self._manager.incremental_streaming_output else len(known) :
        ]
        known += new
        return new

    def _note(self, chunk: Mapping[str, Any], ending: Mapping[str, Any] | None) -> None:
        progress, details = self.progress, chunk["meta_info"]
        progress.prompt_tokens = details.get("prompt_tokens") or progress.prompt_tokens
        progress.cached_tokens = details.get("cached_tokens") or 0
        progress.written_tokens = details.get("completion_tokens") or 0
        progress.prompt_ids = chunk.get("prompt_token_ids") or progress.prompt_ids
        progress.output_ids = self._lists["output_ids"]
        if not ending:
            return
        progress.ending, progress.matched = ending["type"], ending.get("matched")
        rows = {name: self._lists[name] for name in _ROWS if details.get(name)}
        progress.details = {**details, **rows, "finish_reason": ending}
        if self._thinking:
            count = self._manager.turn_maker.tokenizer.count("".join(self._thinking))
            progress.thinking_tokens = min(count, progress.written_tokens)

    def _logprobs(self, rows: Sequence[Any], tops: Sequence[Any], ending: Any) -> list[Logprob]:
        tops = tops or [None] * len(rows)
        tokens = [self._logprob(row, top or ()) for row, top in zip(rows, tops, strict=True)]
        kept = self._answer_tokens.add([(token, token.text) for token in tokens], ending)
        # A token that also holds part of a tag is cut to what it adds to the answer.
        return [
            token if text == token.text else token._replace(text=text, raw=text.encode())
            for token, text in kept
        ]

    def _logprob(self, row: Sequence[Any], top: Sequence[Any] = ()) -> Logprob:
        value, token_id, text = row[0], row[1], row[2] or ""
        is_partial = "\ufffd" in text
        raw = is_partial and token_id_to_bytes(self._manager.tokenizer, token_id)
        return Logprob(
            value, token_id, text, bytes(raw or text.encode()), [*map(self._logprob, top)]
        )
