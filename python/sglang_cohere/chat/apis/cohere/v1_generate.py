"""Cohere's /v1/generate: one question, and up to five answers."""

import statistics
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.bodies import (
    NEVER_CUT,
    Json,
)
from sglang_cohere.chat.apis.cohere.shared import (
    CohereRequest,
    StopSequences,
    finish_reason,
    v1_meta,
)
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.conversation import Conversation, Message
from sglang_cohere.chat.reply.events import Event, Text
from sglang_cohere.chat.turn import Turn, TurnMaker


class GenerateRequest(CohereRequest):
    idle = {"truncate": NEVER_CUT}
    refused = {"preset": "it needs Cohere's hosted service"}

    prompt: str = Field(min_length=1)
    num_generations: int | None = Field(None, ge=1, le=5)
    end_sequences: StopSequences | None = None
    """These are cut from the text, and `stop_sequences` are kept."""
    return_likelihoods: Literal["GENERATION", "ALL", "NONE"] | None = None
    raw_prompting: bool | None = None

    def conversation(self) -> Conversation:
        return Conversation([Message("user", self.prompt)], reasoning=False)

    def prepare(self, maker: TurnMaker) -> Turn:
        if self.return_likelihoods == "ALL":
            raise ValueError(
                "return_likelihoods cannot be ALL. /generate scores a prompt's tokens."
            )
        return maker.prepare_raw(self.prompt) if self.raw_prompting else super().prepare(maker)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "n": self.num_generations or 1,
            "stop": [*(self.stop_sequences or ()), *(self.end_sequences or ())] or None,
            "temperature": 0.75 if self.temperature is None else self.temperature,
            "return_logprob": self.return_likelihoods == "GENERATION",
        }

    def view(self, turn: Turn, progress: Sequence[Progress]) -> "GenerateView":
        return GenerateView(turn, progress, self)


class GenerateView(View):
    def __init__(self, turn: Turn, progress: Sequence[Progress], request: GenerateRequest) -> None:
        super().__init__(turn, progress)
        self._request = request
        self._texts: list[list[str]] = [[] for _ in range(request.num_generations or 1)]
        self._logprobs: list[list[Logprob]] = [[] for _ in self._texts]

    def keep_alive(self) -> Json:
        return _text_event("", 0)

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        texts = [e.text for e in events if isinstance(e, Text) and e.channel == "answer"]
        self._texts[index] += texts
        self._logprobs[index] += logprobs
        return [_text_event(text, index) for text in texts]

    def end(self) -> list[Json]:
        stops = [_text_event(stop, n) for n, stop in enumerate(self._kept_stops()) if stop]
        last = {"event_type": "stream-end", "is_finished": True, "response": self.whole()}
        return [*stops, last | {"finish_reason": finish_reason(self.progress[0])}]

    def fail(self, status: int, message: str) -> list[Json]:
        failure = {"event_type": "stream-error", "finish_reason": "ERROR", "err": message}
        return [failure | {"is_finished": True}]

    def whole(self) -> Json:
        generations = []
        for index, stop in enumerate(self._kept_stops()):
            one = {
                "id": str(uuid.uuid4()),
                "index": index,
                "text": "".join(self._texts[index]) + stop,
            }
            one["finish_reason"] = finish_reason(self.progress[index])
            if tokens := self._logprobs[index]:
                one["likelihood"] = statistics.fmean(token.value for token in tokens)
                one["token_likelihoods"] = [
                    {"token": t.text, "likelihood": t.value} for t in tokens
                ]
            generations.append(one)
        reply = {"id": self.id, "prompt": self._request.prompt, "generations": generations}
        return reply | {"meta": v1_meta(self.progress)}

    def _kept_stops(self) -> list[str]:
        stops = (one.stop_string or "" for one in self.progress)
        return [stop if stop in (self._request.stop_sequences or ()) else "" for stop in stops]


def _text_event(text: str, index: int) -> Json:
    return {"event_type": "text-generation", "text": text, "index": index, "is_finished": False}
