"""A reply's events in the shapes of the v2 API, whole or streamed."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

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

Json = dict[str, Any]

_PART_TYPES = {"thinking": "thinking", "answer": "text"}


class ReplyView:
    """Takes the events as they come, gives the stream's, and can give the whole at the end."""

    def __init__(self, turn: Turn) -> None:
        self.id = str(uuid.uuid4())
        self._turn = turn
        self._reply = Reply()
        self._has_plan = turn.reply_format.has_tools and not turn.reasons
        self._parts: list[Channel] = []
        self._is_part_open = False
        self._citations: list[Json] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def start(self) -> Json:
        return {"type": "message-start", "id": self.id, "delta": {"message": {"role": "assistant"}}}

    def add(
        self, events: Iterable[Event], logprobs: Iterable[tuple[float, int, str]] = ()
    ) -> list[Json]:
        self._logprobs += [
            {"text": text, "token_ids": [n], "logprobs": [value]} for value, n, text in logprobs
        ]
        return [view for event in events for view in self._view(event)]

    def end(self, info: Mapping[str, Any], error: str | None = None) -> list[Json]:
        delta = {"finish_reason": "ERROR", "error": error} if error else self._outcome(info)
        return [*self._close_part(), {"type": "message-end", "id": self.id, "delta": delta}]

    def whole(self, info: Mapping[str, Any]) -> Json:
        kinds = [(_PART_TYPES[channel], self._reply.text(channel)) for channel in self._parts]
        message = {
            "role": "assistant",
            "content": [{"type": kind, kind: text} for kind, text in kinds],
            "tool_plan": self._has_plan and self._reply.text("thinking"),
            "tool_calls": [_call(call, call.arguments) for call in self._reply.calls],
            "citations": self._citations,
        }
        if not kinds and not self._reply.calls:
            message["content"] = [{"type": "text", "text": ""}]
        reply = {
            "id": self.id,
            "message": {k: v for k, v in message.items() if v},
            **self._outcome(info),
        }
        return reply | ({"logprobs": self._logprobs} if self._logprobs else {})

    def _view(self, event: Event) -> list[Json]:
        self._reply.add(event)
        last_call = len(self._reply.calls) - 1
        match event:
            case Text("thinking", text) if self._has_plan:
                return [{"type": "tool-plan-delta", "delta": {"message": {"tool_plan": text}}}]
            case Text(channel, text):
                opening = self._open_part(channel)
                content = {_PART_TYPES[channel]: text}
                delta = _delta("content-delta", self._parts.index(channel), content=content)
                return [*opening, delta | self._new_logprobs()]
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

    def _open_part(self, channel: Channel) -> list[Json]:
        if channel in self._parts:
            return []
        closing = self._close_part()
        kind = _PART_TYPES[channel]
        self._parts.append(channel)
        self._is_part_open = True
        return [
            *closing,
            _delta("content-start", len(self._parts) - 1, content={"type": kind, kind: ""}),
        ]

    def _close_part(self) -> list[Json]:
        was_open = self._is_part_open
        self._is_part_open = False
        return [{"type": "content-end", "index": len(self._parts) - 1}] if was_open else []

    def _cite(self, citation: Citation) -> list[Json]:
        if not (described := self._turn.describe(citation)):
            return []
        described["type"] = "PLAN"
        if citation.channel in self._parts:
            described["type"] = f"{_PART_TYPES[citation.channel].upper()}_CONTENT"
            described["content_index"] = self._parts.index(citation.channel)
        self._citations.append(described)
        index = len(self._citations) - 1
        return [
            _delta("citation-start", index, citations=described),
            {"type": "citation-end", "index": index},
        ]

    def _new_logprobs(self) -> Json:
        """The logprobs of all tokens since the last event, joined as one item."""
        new = self._logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self._logprobs)
        joined = {key: [item[key][0] for item in new] for key in ("token_ids", "logprobs")}
        return {"logprobs": {"text": "".join(i["text"] for i in new), **joined}} if new else {}

    def _outcome(self, info: Mapping[str, Any]) -> Json:
        ending = info["finish_reason"]
        reason = "COMPLETE"
        if ending["type"] == "length":
            reason = "MAX_TOKENS"
        elif isinstance(ending.get("matched"), str):
            reason = "STOP_SEQUENCE"
        elif self._reply.calls:
            reason = "TOOL_CALL" if self._reply.has_whole_calls else "ERROR"
        tokens = {"input_tokens": info["prompt_tokens"], "output_tokens": info["completion_tokens"]}
        usage = {
            "tokens": tokens,
            "billed_units": tokens,
            "cached_tokens": info.get("cached_tokens", 0),
        }
        return {"finish_reason": reason, "usage": usage}


def _call(call: Call, arguments: str) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _delta(kind: str, index: int, **message: Any) -> Json:
    return {"type": kind, "index": index, "delta": {"message": message}}
