"""The routes of the Responses API, which share a store of earlier responses."""

import asyncio
from collections.abc import Iterator

from fastapi import HTTPException, Request
from fastapi.responses import Response
from sglang.srt.runtime_context import get_serving

from sglang_cohere.chat.apis.openai.responses_request import CompactRequest, ResponsesRequest
from sglang_cohere.chat.apis.openai.responses_store import ResponseStore
from sglang_cohere.chat.apis.openai.shared import NotStoredError
from sglang_cohere.host.chat.answering import REFUSALS, Answer, status_and_message
from sglang_cohere.host.chat.endpoints import (
    Endpoint,
    json_response,
    manager_of,
    parsed,
    reply_to,
    with_errors,
)
from sglang_cohere.host.chat.submission import prompt_for

_ROOT = "/v1/responses"


class Responses:
    def __init__(self) -> None:
        self._store = ResponseStore()
        self._running: dict[str, asyncio.Task[None]] = {}

    def routes(self) -> Iterator[tuple[str, str, Endpoint]]:
        """Each one's method, path and endpoint."""
        for method, path, endpoint in (
            ("POST", "", self._create),
            ("POST", "/compact", self._compact),
            ("POST", "/input_tokens", self._count),
            ("GET", "/{response_id}", self._retrieve),
            ("DELETE", "/{response_id}", self._delete),
            ("POST", "/{response_id}/cancel", self._cancel),
        ):
            yield method, _ROOT + path, with_errors(endpoint, ResponsesRequest)

    async def _create(self, raw_request: Request) -> Response:
        asked = await parsed(ResponsesRequest, raw_request)
        asked.store &= get_serving().enable_response_store
        self._store.recall(asked)
        answer = await Answer.to(asked, manager_of(raw_request), raw_request)
        self._store.keep(asked, answer.view)
        if not asked.background:
            return await reply_to(asked, answer, raw_request)
        self._running[answer.view.id] = asyncio.create_task(self._in_background(answer))
        return json_response(answer.view.whole())

    async def _in_background(self, answer: Answer) -> None:
        try:
            await answer.whole()
        except REFUSALS as error:
            answer.view.fail(*status_and_message(error))
        finally:
            self._running.pop(answer.view.id, None)

    async def _compact(self, raw_request: Request) -> Response:
        asked = await parsed(CompactRequest, raw_request)
        self._store.recall(asked)
        answer = await Answer.to(asked, manager_of(raw_request), raw_request)
        return json_response(asked.compacted(await answer.whole()))

    async def _count(self, raw_request: Request) -> Response:
        asked = await parsed(ResponsesRequest, raw_request)
        self._store.recall(asked)
        count = len((await prompt_for(manager_of(raw_request), asked)).token_ids)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _retrieve(self, raw_request: Request) -> Response:
        return json_response(self._store.view_of(self._known_id(raw_request)).whole())

    async def _delete(self, raw_request: Request) -> Response:
        await self._cancel(raw_request)
        self._store.delete(response_id := self._known_id(raw_request))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _cancel(self, raw_request: Request) -> Response:
        view = self._store.view_of(self._known_id(raw_request))
        if task := self._running.pop(view.id, None):
            task.cancel()
            view.cancel()
        return json_response(view.whole())

    def _known_id(self, raw_request: Request) -> str:
        response_id = raw_request.path_params["response_id"]
        try:
            self._store.view_of(response_id)
        except NotStoredError as error:
            raise HTTPException(404, str(error)) from None
        return response_id
