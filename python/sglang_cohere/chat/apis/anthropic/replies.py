"""A reply's events as the blocks of one of Anthropic's messages, whole or streamed."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.apis.sealing import sealed
from sglang_cohere.chat.reply.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Citation,
    Event,
    Reply,
    Text,
)
from sglang_cohere.chat.turn import Turn

_ERROR_TYPES = {429: "rate_limit_error", 503: "overloaded_error"}


class Shape(NamedTuple):
    model: str
    max_tokens: int | None
    hides_thinking: bool
    """If so, the thinking travels only in its signature."""
    locations: Mapping[str, Json]


class MessageView(View):
    def __init__(self, turn: Turn, progress: Sequence[Progress], shape: Shape) -> None:
        super().__init__(turn, progress)
        self.id = f"msg_{uuid.uuid4().hex}"
        self._shape = shape
        self._reply = Reply()
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []

    def start(self) -> list[Json]:
        message: Json = self.whole() | {"stop_reason": None, "stop_sequence": None}
        message["usage"] |= {"output_tokens": 0}
        return [{"type": "message_start", "message": message}]

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        return [view for event in events for view in self._view(event)]

    def end(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._outcome(), "usage": self._usage()}
        return [*self._close(), last, {"type": "message_stop"}]

    def fail(self, status: int, message: str) -> list[Json]:
        return [error_body(status, message)]

    def whole(self) -> Json:
        frame = {"id": self.id, "type": "message", "role": "assistant", "model": self._shape.model}
        return {**frame, "content": list(self._blocks), **self._outcome(), "usage": self._usage()}

    def _view(self, event: Event) -> list[Json]:
        self._reply.add(event)
        match event:
            case Text("thinking", text):
                views = self._extend({"type": "thinking", "thinking": "", "signature": ""}, text)
                is_shown = not self._shape.hides_thinking
                return [*views, self._delta("thinking", thinking=text)] if is_shown else views
            case Text(_, text):
                views = self._extend({"type": "text", "text": ""}, text)
                return [*views, self._delta("text", text=text)]
            case Citation(channel="answer"):
                return self._cite(event)
            case CallStart(name):
                call_id = self._reply.calls[-1].id
                return self._extend({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case CallArguments(text):
                self._pieces.append(text)
                return [self._delta("input_json", partial_json=text)]
            case CallEnd():
                return self._close()
        return []

    def _extend(self, empty: Json, text: str = "") -> list[Json]:
        views = []
        if not self._open or self._open["type"] != empty["type"]:
            views = self._close()
            self._open = dict(empty)
            views.append(self._block_event("start", content_block=empty))
        self._pieces.append(text)
        return views

    def _cite(self, citation: Citation) -> list[Json]:
        """A citation belongs to a whole block, so the block ends with the cited words."""
        sources = (self.turn.describe(citation) or {}).get("sources", ())
        places = [
            self._shape.locations[s["id"]] for s in sources if s["id"] in self._shape.locations
        ]
        if not places or not self._open or self._open["type"] != "text":
            return []
        self._open["citations"] = places
        return [self._delta("citations", citation=place) for place in places] + self._close()

    def _close(self) -> list[Json]:
        if not (block := self._open):
            return []
        text = "".join(self._pieces)
        views = []
        if block["type"] == "thinking":
            is_hidden = self._shape.hides_thinking
            block["thinking"] = "" if is_hidden else text
            block["signature"] = sealed(text if is_hidden else "")
            views.append(self._delta("signature", signature=block["signature"]))
        else:
            block |= {"text": text} if block["type"] == "text" else {"input": json.loads(text)}
        views.append(self._block_event("stop"))
        self._blocks.append(block)
        self._open = None
        self._pieces = []
        return views

    def _delta(self, kind: str, **fields: Any) -> Json:
        return self._block_event("delta", delta={"type": f"{kind}_delta", **fields})

    def _block_event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}

    def _outcome(self) -> Json:
        progress = self.progress[0]
        if progress.ending == "length":
            is_own_limit = progress.written_tokens == self._shape.max_tokens
            reason = "max_tokens" if is_own_limit else "model_context_window_exceeded"
        elif progress.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._reply.has_whole_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": progress.stop_string}

    def _usage(self) -> Json:
        progress = self.progress[0]
        return {
            "input_tokens": progress.prompt_tokens - progress.cached_tokens,
            "cache_read_input_tokens": progress.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": progress.written_tokens,
            "output_tokens_details": {"thinking_tokens": progress.thinking_tokens},
        }


def error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
