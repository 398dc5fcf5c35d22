"""The chat of /v2/chat on an `sgl.Engine`, with no server."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

from fastapi import HTTPException

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.cohere.v2_request import ChatRequest
from sglang_cohere.host.chat.answering import Answer

Result = TypeVar("Result")
Requests = Iterable[Mapping[str, Any]]


class BatchItemError(ValueError):
    """A request of a batch cannot be served."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index

    def __str__(self) -> str:
        return f"The request at index {self.index} cannot be served: {self.args[1]}"


class OfflineChat:
    """Takes the fields of a /v2/chat request, and gives its reply as a dictionary.

    A request that cannot be served raises ValueError.
    """

    def __init__(self, engine: Any) -> None:
        manager = engine.tokenizer_manager
        if reason := getattr(manager, "lacks_chat_because", "this is not one of Cohere's models"):
            raise ValueError(f"This engine has no chat, because {reason}.")
        self._manager = manager
        self._run = engine.loop.run_until_complete

    def chat(self, **request: Any) -> Json:
        return self._run(self.async_chat(**request))

    @overload
    def chat_many(
        self, requests: Requests, *, return_errors: Literal[False] = ...
    ) -> list[Json]: ...

    @overload
    def chat_many(
        self, requests: Requests, *, return_errors: bool
    ) -> list[Json | BatchItemError]: ...

    def chat_many(self, requests: Requests, *, return_errors: bool = False) -> list[Any]:
        """Runs the requests as one batch, and keeps their order.

        A bad request raises a ValueError with its `index`, before the model runs any of them. With
        `return_errors`, that error takes the place of its reply, and the others are served.
        """
        return self._run(self._many(list(requests), return_errors))

    def chat_stream(self, **request: Any) -> Iterator[Json]:
        """Yields the events of a streamed reply. Leaving early ends the generation."""
        answer = self._run(self._answer(request, stream=True))
        events = self._run(answer.events())
        try:
            while event := self._run(anext(events, None)):
                yield event
        finally:
            answer.abandon()
            self._run(events.aclose())

    async def async_chat(self, **request: Any) -> Json:
        return await (await self._answer(request, stream=False)).whole()

    async def _many(self, requests: list[Mapping[str, Any]], return_errors: bool) -> list[Any]:
        checked: dict[int, Answer] = {}

        async def check(index: int) -> None:
            checked[index] = answer = await self._answer(requests[index], stream=False)
            answer.submission.check_settings()

        async def reply(index: int) -> Json:
            answer = checked.pop(index, None) or await self._answer(requests[index], stream=False)
            return await answer.whole()

        indices = range(len(requests))
        for index in () if return_errors else indices:
            await _naming(index, check(index))
            # The tiles of a whole batch would not fit in memory.
            if checked[index].submission.request.image_data:
                del checked[index]
        tasks = [asyncio.create_task(_naming(index, reply(index))) for index in indices]
        try:
            return await asyncio.gather(*tasks, return_exceptions=return_errors)
        finally:
            # After a failure the others would run on, and slow the engine's next call.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, request: Mapping[str, Any], stream: bool) -> Answer:
        return await Answer.to(_parsed(request, stream), self._manager)


def _parsed(request: Any, stream: bool) -> ChatRequest:
    if not isinstance(request, Mapping):
        raise ValueError(f"A request is a dictionary of fields, not a {type(request).__name__}.")
    if request.get("stream") not in (None, stream):
        raise ValueError("`chat_stream` streams, and the other methods do not.")
    return ChatRequest.model_validate({**request, "stream": stream})


async def _naming(index: int, step: Awaitable[Result]) -> Result:
    try:
        return await step
    except (HTTPException, ValueError) as error:
        raise BatchItemError(index, str(error)) from error
