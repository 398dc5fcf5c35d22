"""A reply's events in the shapes of the v2 API, whole or streamed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_cohere.chat.apis.bodies import (
    Json,
)
from sglang_cohere.chat.apis.cohere.shared import finish_reason, usage_of
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.reply.events import (
    Call,
    CallArguments,
    CallEnd,
    CallStart,
    Channel,
    Citation,
    Event,
    Reply,
    Text,
)
from sglang_cohere.chat.turn import Turn

_PART_TYPES = {"thinking": "thinking", "answer": "text"}


@dataclass
class _Part:
    channel: Channel
    start: int
    """Where it begins in all of its channel's text."""
    pieces: list[str] = field(default_factory=list)

    def holding(self, text: str) -> Json:
        return {"type": _PART_TYPES[self.channel], _PART_TYPES[self.channel]: text}


class ReplyView(View):
    def __init__(self, turn: Turn, progress: Sequence[Progress]) -> None:
        super().__init__(turn, progress)
        self._reply = Reply()
        self._has_plan = turn.reply_format.has_tools and not turn.reasons
        self._parts: list[_Part] = []
        self._open: _Part | None = None
        self._lengths = {"thinking": 0, "answer": 0}
        self._citations: list[Json] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0

    def start(self) -> list[Json]:
        delta = {"message": {"role": "assistant"}}
        return [{"type": "message-start", "id": self.id, "delta": delta}]

    def keep_alive(self) -> Json:
        return {"type": "debug"}

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        self._logprobs += logprobs
        return [view for event in events for view in self._view(event)]

    def end(self) -> list[Json]:
        return self._end_with(self._outcome())

    def fail(self, status: int, message: str) -> list[Json]:
        return self._end_with({"finish_reason": "ERROR", "error": message})

    def whole(self) -> Json:
        message = {
            "role": "assistant",
            "content": [part.holding("".join(part.pieces)) for part in self._parts],
            "tool_plan": self._has_plan and self._reply.text("thinking"),
            "tool_calls": [_call(call, call.arguments) for call in self._reply.calls],
            "citations": self._citations,
        }
        if not self._parts and not self._reply.calls:
            message["content"] = [{"type": "text", "text": ""}]
        reply: Json = {"id": self.id, "message": {k: v for k, v in message.items() if v}}
        if self._logprobs:
            reply["logprobs"] = [_joined([one]) for one in self._logprobs]
        return reply | self._outcome()

    def _view(self, event: Event) -> list[Json]:
        self._reply.add(event)
        last_call = len(self._reply.calls) - 1
        match event:
            case Text("thinking", text) if self._has_plan:
                plan = {"type": "tool-plan-delta", "delta": {"message": {"tool_plan": text}}}
                return [*self._close_part(), plan]
            case Text(channel, text):
                return self._write(channel, text)
            case Citation():
                return self._cite(event)
            case CallStart():
                call = _call(self._reply.calls[-1], "")
                return [*self._close_part(), _delta("tool-call-start", last_call, tool_calls=call)]
            case CallArguments(text):
                call = {"function": {"arguments": text}}
                return [_delta("tool-call-delta", last_call, tool_calls=call)]
            case CallEnd():
                return [{"type": "tool-call-end", "index": last_call}]

    def _write(self, channel: Channel, text: str) -> list[Json]:
        """A part that has ended cannot go on, so later text of its channel begins another."""
        views = []
        if not self._open or self._open.channel != channel:
            views = self._close_part()
            self._open = _Part(channel, self._lengths[channel])
            views.append(_delta("content-start", len(self._parts), content=self._open.holding("")))
            self._parts.append(self._open)
        self._open.pieces.append(text)
        self._lengths[channel] += len(text)
        delta = _delta("content-delta", len(self._parts) - 1, content={_PART_TYPES[channel]: text})
        if new := self._logprobs[self._logprobs_sent :] if channel == "answer" else None:
            delta["logprobs"] = _joined(new)
            self._logprobs_sent = len(self._logprobs)
        return [*views, delta]

    def _close_part(self) -> list[Json]:
        was_open = self._open
        self._open = None
        return [{"type": "content-end", "index": len(self._parts) - 1}] if was_open else []

    def _cite(self, citation: Citation) -> list[Json]:
        place: Json = {"type": "PLAN"}
        for index, part in reversed(list(enumerate(self._parts))):
            if part.channel == citation.channel:
                before = max(part.start - citation.start, 0)
                place = {"type": f"{_PART_TYPES[part.channel].upper()}_CONTENT"}
                place |= {"content_index": index, "text": citation.text[before:]}
                place |= {"start": citation.start + before - part.start}
                place |= {"end": citation.end - part.start}
                break
        if not (described := self.turn.describe(citation)):
            return []
        self._citations.append(described | place)
        index = len(self._citations) - 1
        return [
            _delta("citation-start", index, citations=self._citations[-1]),
            {"type": "citation-end", "index": index},
        ]

    def _end_with(self, delta: Json) -> list[Json]:
        return [*self._close_part(), {"type": "message-end", "id": self.id, "delta": delta}]

    def _outcome(self) -> Json:
        reason = finish_reason(self.progress[0])
        if reason == "COMPLETE" and self._reply.calls:
            reason = "TOOL_CALL" if self._reply.has_whole_calls else "ERROR"
        return {"finish_reason": reason, "usage": usage_of(self.progress)}


def _joined(logprobs: Sequence[Logprob]) -> Json:
    values, token_ids, texts, *_ = zip(*logprobs, strict=True)
    return {"text": "".join(texts), "token_ids": list(token_ids), "logprobs": list(values)}


def _call(call: Call, arguments: str) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _delta(kind: str, index: int, **message: Any) -> Json:
    return {"type": kind, "index": index, "delta": {"message": message}}
