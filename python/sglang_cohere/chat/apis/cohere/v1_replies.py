"""A reply's events in the shapes of Cohere's /v1/chat, whole or streamed."""

import json
from collections.abc import Iterable, Sequence

from sglang_cohere.chat.apis.bodies import (
    Json,
)
from sglang_cohere.chat.apis.cohere.shared import finish_reason, v1_meta
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.reply.events import CallArguments, CallStart, Citation, Event, Reply, Text
from sglang_cohere.chat.turn import Turn


class ChatView(View):
    """This API has no place for reasoning. A plan is the text of a reply that calls tools."""

    def __init__(self, turn: Turn, progress: Sequence[Progress], history: list[Json]) -> None:
        super().__init__(turn, progress)
        self._history = history
        self._reply = Reply()
        self._has_plan = turn.reply_format.has_tools and not turn.reasons
        self._citations: list[Json] = []
        self._cited: dict[str, Json] = {}

    def start(self) -> list[Json]:
        return [_event("stream-start", generation_id=self.id)]

    def keep_alive(self) -> Json:
        return _event("debug")

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        return [view for event in events if (view := self._view(event))]

    def end(self) -> list[Json]:
        reply = self.whole()
        views = []
        if "tool_calls" in reply:
            views = [
                _event("tool-calls-generation", text=reply["text"], tool_calls=reply["tool_calls"])
            ]
        return [*views, _event("stream-end", finish_reason=reply["finish_reason"], response=reply)]

    def fail(self, status: int, message: str) -> list[Json]:
        reply = {"text": self._reply.text("answer"), "finish_reason": "ERROR", "error": message}
        return [_event("stream-end", finish_reason="ERROR", response=reply)]

    def whole(self) -> Json:
        calls = [{"name": c.name, "parameters": json.loads(c.arguments)} for c in self._reply.calls]
        plan = self._reply.text("thinking") if calls and self._has_plan else ""
        text = self._reply.text("answer") or plan
        reason = finish_reason(self.progress[0])
        if reason == "COMPLETE" and calls and not self._reply.has_whole_calls:
            reason = "ERROR"
        called = {"tool_calls": calls} if calls else {}
        cited = {"citations": self._citations, "documents": list(self._cited.values())}
        return {
            "response_id": self.id,
            "generation_id": self.id,
            "text": text,
            "finish_reason": reason,
            "chat_history": [*self._history, {"role": "CHATBOT", "message": text, **called}],
            "meta": v1_meta(self.progress),
            **called,
            **(cited if self._citations else {}),
        }

    def _view(self, event: Event) -> Json | None:
        self._reply.add(event)
        last_call = len(self._reply.calls) - 1
        match event:
            case Text("answer", text):
                return _event("text-generation", text=text)
            case Text("thinking", text) if self._has_plan:
                return _event("tool-calls-chunk", text=text, tool_call_delta={"text": text})
            case Citation(channel="answer"):
                return self._cite(event)
            case CallStart(name):
                return _event(
                    "tool-calls-chunk", tool_call_delta={"index": last_call, "name": name}
                )
            case CallArguments(text):
                delta = {"index": last_call, "parameters": text}
                return _event("tool-calls-chunk", tool_call_delta=delta)
        return None

    def _cite(self, citation: Citation) -> Json | None:
        if not (described := self.turn.describe(citation)):
            return None
        sources = described.pop("sources")
        for source in sources:
            fields = source.get("document") or source.get("tool_output") or {}
            # This API's documents hold only strings.
            texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}
            self._cited[source["id"]] = {**texts, "id": source["id"]}
        ids = [source["id"] for source in sources]
        self._citations.append({**described, "document_ids": ids, "type": "TEXT_CONTENT"})
        return _event("citation-generation", citations=self._citations[-1:])


def _event(kind: str, **fields: object) -> Json:
    return {"event_type": kind, "is_finished": kind == "stream-end", **fields}
