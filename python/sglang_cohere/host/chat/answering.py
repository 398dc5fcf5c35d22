"""Answers /v2/chat through SGLang's tokenizer manager, which keeps the metrics and aborts."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.runtime_context import get_schedule

from sglang_cohere.chat.apis.v2_replies import ReplyView
from sglang_cohere.chat.apis.v2_request import ChatRequest
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.reading import ChunkReader
from sglang_cohere.host.chat.requests import remember_turn
from sglang_cohere.host.cpu.seeds import honours_seeds

_PROBLEMS_SHOWN = 3


async def answer(raw_request: Request) -> Response:
    chat = raw_request.app.state.openai_serving_chat
    manager = chat.tokenizer_manager
    try:
        body = await raw_request.body()
        turn, request = await asyncio.to_thread(_prepare, chat, body, raw_request)
        view = ReplyView(turn)
        reader = ChunkReader(turn)
        chunks = manager.generate_request(request, raw_request)
        first = _checked(await anext(chunks))
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors()[:_PROBLEMS_SHOWN]
        )
        return error_response(400, f"invalid request: {'; '.join(problems)}")
    except ValueError as error:
        return error_response(400, str(error))
    except HTTPException as error:
        return error_response(error.status_code, error.detail)
    if request.stream:
        lines = _stream(view, reader, first, chunks)
        abort = manager.create_abort_task(request)
        return StreamingResponse(lines, media_type="text/event-stream", background=abort)
    view.add(reader.events(first), reader.logprobs(first))
    return JSONResponse(view.whole(first["meta_info"]))


def error_response(status: int, message: str) -> Response:
    body = json.dumps({"id": str(uuid.uuid4()), "message": message})
    return Response(body, status, media_type="application/json")


def _prepare(chat: Any, body: bytes, raw_request: Request) -> tuple[Turn, Any]:
    asked = ChatRequest.model_validate_json(body)
    turn = chat.tokenizer_manager.turn_maker.prepare(asked.conversation())
    _refuse_what_would_be_ignored(asked, turn)
    priority = asked.priority
    if priority is not None and not get_schedule().schedule_low_priority_values_first:
        priority = -priority
    named = {"model": asked.model} if asked.model else {}
    request = ChatCompletionRequest(
        messages=[], priority=priority or None, **named, **asked.sampling(), **asked.routing()
    )
    remember_turn(request, turn)
    return turn, chat._convert_to_internal_request(request, raw_request)[0]


def _refuse_what_would_be_ignored(asked: ChatRequest, turn: Turn) -> None:
    if turn.conversation.reasoning and not turn.reasons:
        raise ValueError("thinking cannot be enabled: this model's chat template has no reasoning.")
    if asked.safety_mode in ("STRICT", "OFF"):
        mode = "STRICT" if asked.safety_mode == "STRICT" else "NONE"
        if not turn.template.reacts_to("safety_mode", "CONTEXTUAL", mode):
            raise ValueError(f"This model's chat template has no safety_mode {asked.safety_mode}.")
    is_random = asked.temperature != 0 and asked.k != 1
    if asked.seed is not None and is_random and not honours_seeds():
        raise ValueError(
            "On this GPU server, seed needs temperature 0 or --enable-deterministic-inference."
        )
    if asked.priority and not get_schedule().enable_priority_scheduling:
        raise ValueError("priority needs a server with --enable-priority-scheduling.")


async def _stream(
    view: ReplyView, reader: ChunkReader, chunk: Any, chunks: AsyncIterator[Any]
) -> AsyncIterator[str]:
    yield _line(view.start())
    error = None
    try:
        while True:
            for event in view.add(reader.events(chunk), reader.logprobs(chunk)):
                yield _line(event)
            if (following := await anext(chunks, None)) is None:
                break
            chunk = _checked(following)
    except (HTTPException, ValueError) as problem:
        error = str(problem)
    for event in view.end(chunk["meta_info"], error):
        yield _line(event)
    yield "data: [DONE]\n\n"


def _checked(chunk: Any) -> Any:
    ending = chunk["meta_info"].get("finish_reason")
    if ending and ending["type"] == "abort":
        raise HTTPException(ending.get("status_code") or 503, ending.get("message") or "aborted")
    return chunk


def _line(event: dict[str, Any]) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
