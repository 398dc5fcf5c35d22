"""A reply's events as the items of a response, whole or streamed."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.apis.openai.responses_tools import SEARCH, Toolbox
from sglang_cohere.chat.apis.openai.shared import custom_input
from sglang_cohere.chat.apis.sealing import sealed
from sglang_cohere.chat.reply.events import CallArguments, CallEnd, CallStart, Event, Reply, Text
from sglang_cohere.chat.turn import Turn


class ResponseView(View):
    """Thinking streams as a summary, the one form that OpenAI and Open Responses name alike."""

    def __init__(
        self,
        turn: Turn,
        progress: Sequence[Progress],
        settings: Json,
        toolbox: Toolbox,
        seals_thinking: bool,
    ) -> None:
        super().__init__(turn, progress)
        self.id = settings["id"] or _new_id("resp")
        self._settings = settings
        self._toolbox = toolbox
        self._seals_thinking = seals_thinking
        self._numbers = itertools.count()
        self._state: Json = {"status": "in_progress", "created_at": int(time.time())}
        self._reply = Reply()
        self._items: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def start(self) -> list[Json]:
        return [self._event("created", response=self.whole()), self.keep_alive()]

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self.whole())

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        self._logprobs += [one.entry() for one in logprobs]
        return [view for event in events for view in self._view(event)]

    def end(self) -> list[Json]:
        status = "incomplete" if self.progress[0].ending == "length" else "completed"
        views = self._close(status)
        self._state["status"] = status
        if status == "completed":
            self._state["completed_at"] = int(time.time())
        else:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*views, self._event(status, response=self.whole())]

    def fail(self, status: int, message: str) -> list[Json]:
        error = {"code": "invalid_prompt" if status < 500 else "server_error", "message": message}
        self._state |= {"status": "failed", "error": error}
        return [self._event("failed", response=self.whole())]

    def cancel(self) -> None:
        self._state["status"] = "cancelled"

    def whole(self) -> Json:
        is_over = self._state["status"] != "in_progress"
        return {
            **self._settings,
            **dict.fromkeys(("completed_at", "incomplete_details", "error")),
            **self._state,
            "id": self.id,
            "object": "response",
            "output": list(self._items),
            "usage": _usage(self.progress[0]) if is_over else None,
        }

    def _view(self, event: Event) -> list[Json]:
        self._reply.add(event)
        match event:
            case Text("thinking", text):
                return self._think(text)
            case Text("answer", text):
                return self._write(text)
            case CallStart(name):
                return self._begin(self._call(name))
            case CallArguments(text) if self._is_open("function_call"):
                return [self._item_event("function_call_arguments.delta", delta=text)]
            case CallEnd(is_whole):
                return self._close("completed" if is_whole else "incomplete")
        return []

    def _think(self, text: str) -> list[Json]:
        views = []
        if not self._is_open("reasoning"):
            views = self._begin({"type": "reasoning", "id": _new_id("rs"), "summary": []})
            views.append(self._summary_event("part.added", part=_summary("")))
        self._pieces.append(text)
        return [*views, self._summary_event("text.delta", delta=text)]

    def _write(self, text: str) -> list[Json]:
        views = []
        if not self._is_open("message"):
            message = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []}
            views = self._begin(message)
            views.append(self._text_event("content_part.added", part=_output_text("", [])))
        self._pieces.append(text)
        new = self._logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self._logprobs)
        return [*views, self._text_event("output_text.delta", delta=text, logprobs=new)]

    def _call(self, name: str) -> Json:
        callee = self._toolbox.callee(name)
        item: Json = {"id": _new_id("fc"), "call_id": self._reply.calls[-1].id}
        if callee.type == SEARCH:
            return item | {"type": "tool_search_call", "execution": "client", "arguments": {}}
        item |= {
            "name": callee.name,
            **({"namespace": callee.namespace} if callee.namespace else {}),
        }
        if callee.type == "custom":
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _begin(self, item: Json) -> list[Json]:
        views = self._close("completed")
        self._open = item | {"status": "in_progress"}
        place = len(self._items)
        return [*views, self._event("output_item.added", output_index=place, item=self._open)]

    def _close(self, status: str) -> list[Json]:
        if not self._open:
            return []
        fields, views = self._ending(self._open["type"], "".join(self._pieces))
        item = self._open | fields | {"status": status}
        views.append(self._event("output_item.done", output_index=len(self._items), item=item))
        self._items.append(item)
        self._open = None
        self._pieces = []
        return views

    def _ending(self, kind: str, text: str) -> tuple[Json, list[Json]]:
        """The fields that complete the open item, and the events that end its parts."""
        if kind == "reasoning":
            fields: Json = {"summary": [_summary(text)]}
            fields["content"] = [{"type": "reasoning_text", "text": text}]
            if self._seals_thinking:
                fields["encrypted_content"] = sealed(text)
            done = self._summary_event("text.done", text=text)
            return fields, [done, self._summary_event("part.done", part=_summary(text))]
        if kind == "message":
            part = _output_text(text, self._logprobs)
            self._logprobs, self._logprobs_sent = [], 0
            done = self._text_event("output_text.done", text=text, logprobs=part["logprobs"])
            return {"content": [part]}, [done, self._text_event("content_part.done", part=part)]
        arguments = self._reply.calls[-1].arguments
        if kind == "custom_tool_call":
            fields = {"input": custom_input(arguments)}
            delta = self._item_event("custom_tool_call_input.delta", delta=fields["input"])
            return fields, [delta, self._item_event("custom_tool_call_input.done", **fields)]
        if kind == "function_call":
            fields = {"arguments": arguments}
            name = self._open and self._open["name"]
            return fields, [self._item_event("function_call_arguments.done", name=name, **fields)]
        return {"arguments": json.loads(arguments)}, []

    def _summary_event(self, kind: str, **fields: Any) -> Json:
        return self._item_event(f"reasoning_summary_{kind}", summary_index=0, **fields)

    def _text_event(self, kind: str, **fields: Any) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        assert self._open
        return self._event(kind, item_id=self._open["id"], output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


class SummaryView(ResponseView):
    """The answer is a summary of the conversation, and becomes one compaction item."""

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        for event in events:
            self._reply.add(event)
        return []

    def end(self) -> list[Json]:
        summary = self._reply.text("answer")
        # A summary that the context has cut short would lose the rest of the conversation.
        if self.progress[0].ending == "length" or not summary.strip():
            raise ValueError("The model wrote no whole summary in the room that it had.")
        item = {"type": "compaction", "id": _new_id("cmp"), "encrypted_content": sealed(summary)}
        self._items.append(item)
        kinds = ("output_item.added", "output_item.done")
        return [self._event(kind, output_index=0, item=item) for kind in kinds] + super().end()


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _output_text(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _usage(progress: Progress) -> Json:
    return {
        "input_tokens": progress.prompt_tokens,
        "output_tokens": progress.written_tokens,
        "total_tokens": progress.prompt_tokens + progress.written_tokens,
        "input_tokens_details": {"cached_tokens": progress.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": progress.thinking_tokens},
    }
