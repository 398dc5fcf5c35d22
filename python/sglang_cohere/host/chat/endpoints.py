"""Turns one of our APIs into an HTTP endpoint, with its own framing and its own shape of error."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, ValidationError

from sglang_cohere.chat.apis.common import ApiRequest, Json
from sglang_cohere.host.chat.answering import Answer

Endpoint = Callable[[Request], Awaitable[Response]]

_PROBLEMS_SHOWN = 3


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def cohere_error(status: int, message: str) -> Response:
    return json_response({"id": str(uuid.uuid4()), "message": message}, status)


def ollama_error(status: int, message: str) -> Response:
    return json_response({"error": message}, status)


class Api(NamedTuple):
    request: type[ApiRequest]
    error: Callable[[int, str], Response]
    sends_events: bool = False
    """Whether it streams server-sent events, unless the client accepts only JSON."""


def endpoint_for(api: Api) -> Endpoint:
    async def answer_request(raw_request: Request) -> Response:
        chat = raw_request.app.state.openai_serving_chat
        asked = await asyncio.to_thread(api.request.model_validate_json, await raw_request.body())
        if reply := asked.immediate_reply():
            return json_response(reply)
        answer = Answer(chat, asked, raw_request)
        await answer.begin()
        if not asked.stream:
            return json_response(answer.whole())
        abort = chat.tokenizer_manager.create_abort_task(answer.request)
        accepted = raw_request.headers.get("accept", "")
        if api.sends_events and ("json" not in accepted or "event-stream" in accepted):
            return StreamingResponse(_as_events(answer), 200, None, "text/event-stream", abort)
        return StreamingResponse(_as_lines(answer), 200, None, "application/x-ndjson", abort)

    return with_errors(answer_request, api.error)


def with_errors(endpoint: Endpoint, error_response: Callable[[int, str], Response]) -> Endpoint:
    async def answer(raw_request: Request) -> Response:
        try:
            return await endpoint(raw_request)
        except ValidationError as error:
            problems = error.errors(include_input=False)[:_PROBLEMS_SHOWN]
            named = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
            return error_response(400, f"invalid request: {'; '.join(named)}")
        except ValueError as error:
            return error_response(400, str(error))
        except HTTPException as error:
            return error_response(error.status_code, error.detail)

    return answer


def documented(request: type[BaseModel]) -> Json:
    """OpenAPI's description of a body that the endpoint parses itself."""
    schema = request.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inlined, value))
        if not isinstance(value, dict):
            return value
        if "$ref" in value:
            return inlined(definitions[value["$ref"].rpartition("/")[2]])
        return {key: inlined(item) for key, item in value.items() if key != "discriminator"}

    content = {"application/json": {"schema": inlined(schema)}}
    return {"requestBody": {"required": True, "content": content}}


async def _as_events(answer: Answer) -> AsyncIterator[str]:
    async for event in answer.events():
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
    yield "data: [DONE]\n\n"


async def _as_lines(answer: Answer) -> AsyncIterator[str]:
    async for event in answer.events():
        yield json.dumps(event) + "\n"
