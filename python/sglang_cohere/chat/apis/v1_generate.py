"""Cohere's /v1/generate: one question, and up to five answers."""

import statistics
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import Field

from sglang_cohere.chat.apis.cohere import CohereRequest, StopSequences, finish_reason, v1_meta
from sglang_cohere.chat.apis.common import Infos, Json, Logprob, View
from sglang_cohere.chat.conversation import Conversation, Message
from sglang_cohere.chat.reply.events import Event, Text
from sglang_cohere.chat.turn import Turn, TurnMaker


class GenerateRequest(CohereRequest):
    prompt: str = Field(min_length=1)
    num_generations: int | None = Field(None, ge=1, le=5)
    end_sequences: StopSequences | None = None
    """These are cut from the text, and `stop_sequences` are kept."""
    return_likelihoods: Literal["GENERATION", "NONE"] | None = None
    raw_prompting: bool | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    """A prompt that would have to be cut is refused, whatever this says."""

    def prepare(self, maker: TurnMaker) -> Turn:
        if self.raw_prompting:
            return maker.prepare_raw(self.prompt)
        return maker.prepare(Conversation([Message("user", self.prompt)], reasoning=False))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "n": self.num_generations or 1,
            "stop": [*(self.stop_sequences or ()), *(self.end_sequences or ())] or None,
            "temperature": 0.75 if self.temperature is None else self.temperature,
            "logprobs": self.return_likelihoods == "GENERATION",
        }

    def view(self, turn: Turn) -> "GenerateView":
        return GenerateView(turn, self)


class GenerateView(View):
    def __init__(self, turn: Turn, request: GenerateRequest) -> None:
        super().__init__(turn)
        self._request = request
        self._texts: list[list[str]] = [[] for _ in range(request.num_generations or 1)]
        self._logprobs: list[list[Logprob]] = [[] for _ in self._texts]

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        texts = [e.text for e in events if isinstance(e, Text) and e.channel == "answer"]
        self._texts[index] += texts
        self._logprobs[index] += logprobs
        return [_text_event(text, index) for text in texts]

    def end(self, infos: Infos) -> list[Json]:
        stops = [_text_event(stop, n) for n, stop in enumerate(self._kept_stops(infos)) if stop]
        last = {"event_type": "stream-end", "is_finished": True, "response": self.whole(infos)}
        return [*stops, last | {"finish_reason": finish_reason(infos[0])}]

    def fail(self, error: str) -> list[Json]:
        failure = {"event_type": "stream-error", "finish_reason": "ERROR", "err": error}
        return [failure | {"is_finished": True}]

    def whole(self, infos: Infos) -> Json:
        generations = []
        for index, stop in enumerate(self._kept_stops(infos)):
            one = {
                "id": str(uuid.uuid4()),
                "index": index,
                "text": "".join(self._texts[index]) + stop,
            }
            one["finish_reason"] = finish_reason(infos[index])
            if tokens := self._logprobs[index]:
                one["likelihood"] = statistics.fmean(token.value for token in tokens)
                one["token_likelihoods"] = [
                    {"token": t.text, "likelihood": t.value} for t in tokens
                ]
            generations.append(one)
        reply = {"id": self.id, "prompt": self._request.prompt, "generations": generations}
        return reply | {"meta": v1_meta(infos)}

    def _kept_stops(self, infos: Infos) -> list[str]:
        stops = (info["finish_reason"].get("matched") for info in infos)
        return [stop if stop in (self._request.stop_sequences or ()) else "" for stop in stops]


def _text_event(text: str, index: int) -> Json:
    return {"event_type": "text-generation", "text": text, "index": index, "is_finished": False}
