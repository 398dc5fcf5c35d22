"""Answers our own APIs through SGLang's tokenizer manager, which keeps metrics and aborts."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.runtime_context import get_schedule

from sglang_cohere.chat.apis.common import ApiRequest, Json
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.reading import ChunkReader
from sglang_cohere.host.chat.requests import remember_turn
from sglang_cohere.host.http.checks.batch import listed


class Answer:
    """One request. `begin` raises what is wrong with it, before `whole` or `events` is used."""

    def __init__(self, chat: Any, asked: ApiRequest, raw_request: Any = None) -> None:
        self._chat = chat
        self._asked = asked
        self._raw_request = raw_request

    async def begin(self) -> None:
        turn, self.request = await asyncio.to_thread(self._prepare)
        self._view = self._asked.view(turn)
        self._readers = [ChunkReader(turn) for _ in range(self.request.sampling_params["n"])]
        self._infos: list[Any] = [None] * len(self._readers)
        self._results = self._chat.tokenizer_manager.generate_request(
            self.request, self._raw_request
        )
        self._first_events = self._read(await anext(self._results))

    def whole(self) -> Json:
        return self._view.whole(self._infos)

    async def events(self) -> AsyncIterator[Json]:
        for event in self._view.start() + self._first_events:
            yield event
        try:
            async for result in self._results:
                for event in self._read(result):
                    yield event
            last = self._view.end(self._infos)
        except (HTTPException, ValueError) as error:
            last = self._view.fail(str(error))
        for event in last:
            yield event

    def _prepare(self) -> tuple[Turn, Any]:
        asked = self._asked
        turn = asked.prepare(self._chat.tokenizer_manager.turn_maker)
        request = ChatCompletionRequest(
            messages=[],
            model=asked.model or "",
            stream=bool(asked.stream),
            custom_logit_processor=asked.custom_logit_processor,
            custom_params=asked.custom_params,
            **_for_this_server(asked.settings()),
        )
        remember_turn(request, turn)
        return turn, self._chat._convert_to_internal_request(request, self._raw_request)[0]

    def _read(self, result: Any) -> list[Json]:
        events = []
        for place, chunk in enumerate(listed(result)):
            ending = chunk["meta_info"].get("finish_reason")
            if ending and ending["type"] == "abort":
                message = ending.get("message") or "aborted"
                raise HTTPException(ending.get("status_code") or 503, message)
            index = chunk.get("index", place)
            reader = self._readers[index]
            self._infos[index] = chunk["meta_info"]
            events += self._view.add(reader.events(chunk), reader.logprobs(chunk), index)
        return events


def _for_this_server(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses what the server would ignore."""
    if priority := settings.get("priority"):
        if not get_schedule().enable_priority_scheduling:
            raise ValueError("priority needs a server with --enable-priority-scheduling.")
        # In Cohere's API the lower value goes first.
        if not get_schedule().schedule_low_priority_values_first:
            return settings | {"priority": -priority}
    return settings
