"""The chat of /v2/chat on an `sgl.Engine`, with no server."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

from fastapi import HTTPException

from sglang_cohere.chat.apis.common import Json
from sglang_cohere.chat.apis.v2_request import ChatRequest
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host import manifest
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.chat.answering import Answer
from sglang_cohere.host.chat.completions import CohereChat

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
        attach_now(*manifest.CHAT)
        self._chat = CohereChat(manager, engine.template_manager)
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
        answer = self._run(self._begun(request, stream=True))
        events = answer.events()
        try:
            while event := self._run(anext(events, None)):
                yield event
        except GeneratorExit:
            self._chat.tokenizer_manager.abort_request(answer.request.rid)
            raise

    async def async_chat(self, **request: Any) -> Json:
        return (await self._begun(request, stream=False)).whole()

    async def _many(self, requests: list[Mapping[str, Any]], return_errors: bool) -> list[Any]:
        checked: dict[int, _CheckedAnswer] = {}

        async def check(index: int) -> None:
            checked[index] = _CheckedAnswer(self._chat, _parsed(requests[index], stream=False))
            await checked[index].check()

        async def reply(index: int) -> Json:
            answer = checked.pop(index, None) or Answer(self._chat, _parsed(requests[index], False))
            await answer.begin()
            return answer.whole()

        indices = range(len(requests))
        for index in () if return_errors else indices:
            await _naming(index, check(index))
        tasks = [asyncio.create_task(_naming(index, reply(index))) for index in indices]
        try:
            return await asyncio.gather(*tasks, return_exceptions=return_errors)
        finally:
            # After a failure the others would run on, and slow the engine's next call.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _begun(self, request: Mapping[str, Any], stream: bool) -> Answer:
        answer = Answer(self._chat, _parsed(request, stream))
        await answer.begin()
        return answer


class _CheckedAnswer(Answer):
    """An answer whose request can be checked before it begins."""

    async def check(self) -> None:
        """Raises what SGLang would raise on the way to the model."""
        manager = self._chat.tokenizer_manager
        turn, prepared = await asyncio.to_thread(self._prepare)
        # SGLang's checks change the request.
        request = copy.copy(prepared)
        request.input_ids = token_ids = list(turn.prompt_ids)
        request.sampling_params = dict(prepared.sampling_params)
        request.normalize_batch_and_arguments()
        if request.image_data:
            process = manager.mm_processor.process_mm_data_async
            token_ids = (await process(request.image_data, token_ids, request)).input_ids
        manager._validate_one_request(request, token_ids)
        if turn.grammar:
            _check_grammar(turn.grammar)

    def _prepare(self) -> tuple[Turn, Any]:
        return self._prepared

    @functools.cached_property
    def _prepared(self) -> tuple[Turn, Any]:
        return super()._prepare()


def _check_grammar(grammar: Json) -> None:
    """Only the scheduler compiles it, so a bad schema would show after the work has begun."""
    import xgrammar

    try:
        xgrammar.Grammar.from_structural_tag(grammar)
    except RuntimeError as error:
        raise ValueError(f"Its JSON schema cannot be compiled: {error}") from error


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
