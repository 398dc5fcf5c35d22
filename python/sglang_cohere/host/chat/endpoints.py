"""Turns an API into HTTP endpoints, with its own framing and its own shape of error."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel
from sglang.srt.runtime_context import get_serving
from starlette.background import BackgroundTask

from sglang_cohere.chat.apis.anthropic.request import MessagesRequest
from sglang_cohere.chat.apis.bodies import Json, fields_of
from sglang_cohere.chat.apis.common import ApiRequest, Framing
from sglang_cohere.chat.apis.openai.shared import OpenaiRequest
from sglang_cohere.host.chat.answering import Answer
from sglang_cohere.host.chat.submission import prompt_for

Endpoint = Callable[[Request], Awaitable[Response]]
Asked = TypeVar("Asked", bound=ApiRequest)

_HEADER_FIELDS = {
    "x-sglext-return-input-ids": "return_input_ids_in_sglext",
    "x-sglext-return-output-ids": "return_output_ids_in_sglext",
    "x-sglext-ids-framed": "frames_ids",
}


def manager_of(raw_request: Request) -> Any:
    return raw_request.app.state.openai_serving_chat.tokenizer_manager


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def answering(api: type[ApiRequest]) -> Endpoint:
    async def answer(raw_request: Request) -> Response:
        asked = await parsed(api, raw_request)
        if reply := asked.immediate_reply():
            return json_response(reply)
        begun = await Answer.to(asked, manager_of(raw_request), raw_request)
        return await reply_to(asked, begun, raw_request)

    return with_errors(answer, api)


async def count_message_tokens(raw_request: Request) -> Response:
    prompt = await prompt_for(manager_of(raw_request), await parsed(MessagesRequest, raw_request))
    return json_response({"input_tokens": len(prompt.token_ids)})


async def parsed(api: type[Asked], raw_request: Request) -> Asked:
    def parse(body: bytes) -> Asked:
        fields = fields_of(body)
        if issubclass(api, OpenaiRequest):
            fields = _with_servers_defaults(fields, raw_request)
        return api.model_validate(fields)

    return await asyncio.to_thread(parse, await raw_request.body())


async def reply_to(asked: ApiRequest, answer: Answer, raw_request: Request) -> Response:
    if not asked.stream:
        return json_response(await answer.whole())
    framing = asked.framing(raw_request.headers.get("accept", ""))
    events = await answer.events()

    # A client that has left may never have been sent a line.
    async def abandon() -> None:
        answer.abandon()

    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    lines = _lines(events, framing)
    return StreamingResponse(lines, 200, headers, framing.media_type, BackgroundTask(abandon))


def with_errors(endpoint: Endpoint, api: type[ApiRequest]) -> Endpoint:
    async def answer(raw_request: Request) -> Response:
        try:
            return await endpoint(raw_request)
        except HTTPException as error:
            body = api.error(error.status_code, ValueError(error.detail))
            return json_response(body, error.status_code)
        except ValueError as error:
            return json_response(api.error(400, error), 400)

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


def _with_servers_defaults(fields: Json, raw_request: Request) -> Json:
    """A reply of OpenAI's depends on these, or repeats them."""
    flags = get_serving()
    sampling = manager_of(raw_request).model_config.get_default_sampling_params()
    defaults = {name: sampling.get(name) for name in ("temperature", "top_p")}
    switches = {
        "includes_usage": flags.stream_response_default_include_usage,
        "return_input_ids_in_sglext": flags.return_input_ids,
        "return_output_ids_in_sglext": flags.return_output_ids,
    }
    switches |= {f: True for h, f in _HEADER_FIELDS.items() if raw_request.headers.get(h) == "1"}
    stated = {name: value for name, value in fields.items() if value is not None}
    return defaults | stated | {name: True for name, is_on in switches.items() if is_on}


async def _lines(events: AsyncGenerator[Json, None], framing: Framing) -> AsyncIterator[str]:
    async with contextlib.aclosing(events):
        async for event in events:
            yield framing.line(event)
    yield framing.closing
