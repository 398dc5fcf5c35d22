"""A reply's events in the shapes of Ollama's API, whole or streamed."""

import datetime
import json
import time
from collections.abc import Iterable, Sequence

from sglang_cohere.chat.apis.bodies import (
    Json,
)
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.reply.events import CallEnd, Event, Reply, Text
from sglang_cohere.chat.turn import Turn


class OllamaView(View):
    def __init__(
        self, turn: Turn, progress: Sequence[Progress], model: str | None, is_chat: bool
    ) -> None:
        super().__init__(turn, progress)
        self._model = model
        self._is_chat = is_chat
        self._reply = Reply()
        self._logprobs: list[Logprob] = []
        self._started = time.monotonic_ns()
        self._first_token = 0

    def keep_alive(self) -> Json:
        return self._frame(Reply(), ())

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        self._first_token = self._first_token or time.monotonic_ns()
        self._logprobs += logprobs
        new = Reply()
        for event in events:
            self._reply.add(event)
            if isinstance(event, Text):
                new.add(event)
            elif isinstance(event, CallEnd):
                # Ollama's arguments are an object, so a call goes out whole.
                new.calls.append(self._reply.calls[-1])
        has_news = new.calls or new.text("answer") or new.text("thinking") or logprobs
        return [self._frame(new, logprobs)] if has_news else []

    def end(self) -> list[Json]:
        return [self._frame(Reply(), ()) | self._outcome(self._first_token)]

    def fail(self, status: int, message: str) -> list[Json]:
        return [{"error": message}]

    def whole(self) -> Json:
        # With no stream, the time of the first token is not known.
        return self._frame(self._reply, self._logprobs) | self._outcome(self._started)

    def _frame(self, reply: Reply, logprobs: Sequence[Logprob]) -> Json:
        frame = _frame(self._model, self._is_chat, reply)
        if logprobs:
            frame["logprobs"] = [one.entry() for one in logprobs]
        return frame

    def _outcome(self, first_token: int) -> Json:
        (progress,) = self.progress
        now = time.monotonic_ns()
        return {
            "done": True,
            "done_reason": progress.ending,
            "total_duration": now - self._started,
            "load_duration": 0,
            "prompt_eval_count": progress.prompt_tokens,
            "prompt_eval_cached_count": progress.cached_tokens,
            "prompt_eval_duration": first_token - self._started,
            "eval_count": progress.written_tokens,
            "eval_duration": now - first_token,
        }


def loaded_reply(model: str | None, is_chat: bool) -> Json:
    """Ollama's clients send an empty request to have the model loaded."""
    return _frame(model, is_chat, Reply()) | {"done": True, "done_reason": "load"}


def _frame(model: str | None, is_chat: bool, reply: Reply) -> Json:
    fields: Json = {"content" if is_chat else "response": reply.text("answer")}
    if thinking := reply.text("thinking"):
        fields["thinking"] = thinking
    if reply.calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "function": {"name": call.name, "arguments": json.loads(call.arguments)},
            }
            for call in reply.calls
        ]
    frame = {"model": model, "created_at": datetime.datetime.now(datetime.UTC).isoformat()}
    body = {"message": {"role": "assistant", **fields}} if is_chat else fields
    return {**frame, **body, "done": False}
