"""/v1/chat/completions as a view of our events. SGLang's Anthropic route is a view of this."""

import json
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.entrypoints.openai import protocol, serving_chat
from sglang.srt.entrypoints.openai.usage_processor import UsageProcessor

from sglang_cohere.chat.reply.events import (
    Call,
    CallArguments,
    CallStart,
    Citation,
    Event,
    Reply,
    Text,
)
from sglang_cohere.chat.reply.logprobs import AnswerTokens
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.prompting import CoherePrompting
from sglang_cohere.host.chat.reading import ChunkReader, answer_entries
from sglang_cohere.host.chat.requests import turn_of
from sglang_cohere.host.http.bodies import body_of

_FIELDS = {"thinking": "reasoning_content", "answer": "content"}


class _CitedMessage(protocol.ChatMessage):
    citations: list[dict[str, Any]] | None = None


class _CitedChoice(protocol.ChatCompletionResponseChoice):
    message: _CitedMessage


class _CitedResponse(protocol.ChatCompletionResponse):
    choices: list[_CitedChoice]


class CohereChat(CoherePrompting, serving_chat.OpenAIServingChat):
    def _convert_to_internal_request(self, request: Any, raw_request: Any = None) -> Any:
        with body_of(raw_request):
            adapted, request = super()._convert_to_internal_request(request, raw_request)
        if turn_of(request):
            settings = self._reading_settings()
            ends = [] if request.ignore_eos else settings["stop_token_ids"]
            settings["stop_token_ids"] = [*(request.stop_token_ids or ()), *ends] or None
            adapted.sampling_params.update(settings)
        return adapted, request

    def _build_chat_response(self, request: Any, ret: list[Any], *args: Any, **kwargs: Any) -> Any:
        response = super()._build_chat_response(request, ret, *args, **kwargs)
        turn = turn_of(request)
        if not turn or not isinstance(response, protocol.ChatCompletionResponse):
            return response
        choices = [_choice(c, item, turn) for c, item in zip(response.choices, ret, strict=True)]
        return _CitedResponse(**{**dict(response), "choices": choices})

    async def _generate_stream_content(self, **step: Any) -> AsyncIterator[str]:
        request = step["request"]
        chunk = step["content"]
        index = step["index"]
        if not (turn := turn_of(request)):
            async for line in super()._generate_stream_content(**step):
                yield line
            return
        if index not in step["parser_dict"]:
            step["parser_dict"][index] = ChunkReader(turn), Reply()
        reader, reply = step["parser_dict"][index]
        deltas = [d for event in reader.events(chunk) if (d := _delta(event, reply, turn))]
        step["has_tool_calls"][index] = reply.has_whole_calls
        info = chunk["meta_info"]
        logprobs = None
        if request.logprobs:
            entries = (step["choice_logprobs"] or {}).get("content") or []
            if kept := answer_entries(reader.answer_tokens, entries, info.get("finish_reason")):
                logprobs = {"content": kept}
        frame = {"id": info["id"], "object": "chat.completion.chunk", "created": step["created"]}
        frame["model"] = request.model
        if step["continuous_usage_stats"]:
            counts = {name: info.get(name, 0) for name in ("prompt_tokens", "completion_tokens")}
            frame["usage"] = UsageProcessor.calculate_token_usage(**counts).model_dump()
        for delta in deltas or [{}] * bool(logprobs):
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
            yield f"data: {json.dumps({**frame, 'choices': [choice]})}\n\n"
            logprobs = None


def _choice(stock: Any, result: Any, turn: Turn) -> Any:
    reply = turn.parse(result["text"])
    if stock.logprobs:
        ending = result["meta_info"]["finish_reason"]
        tokens = AnswerTokens[Any](turn.reply_format)
        stock.logprobs.content = answer_entries(tokens, stock.logprobs.content, ending)
    message = _CitedMessage(
        role="assistant",
        content=reply.text("answer"),
        reasoning_content=reply.text("thinking") or None,
        tool_calls=[_call(call, index, call.arguments) for index, call in enumerate(reply.calls)]
        or None,
        citations=[c for citation in reply.citations if (c := _citation(citation, turn))] or None,
    )
    is_call = stock.finish_reason == "stop" and reply.has_whole_calls
    reason = "tool_calls" if is_call else stock.finish_reason
    return _CitedChoice(**{**dict(stock), "message": message, "finish_reason": reason})


def _delta(event: Event, reply: Reply, turn: Turn) -> dict[str, Any] | None:
    reply.add(event)
    last_call = len(reply.calls) - 1
    match event:
        case Text(channel, text):
            return {_FIELDS[channel]: text}
        case Citation() if described := _citation(event, turn):
            return {"citations": [described]}
        case CallStart():
            return {"tool_calls": [_call(reply.calls[-1], last_call, "")]}
        case CallArguments(text):
            return {"tool_calls": [{"index": last_call, "function": {"arguments": text}}]}
    return None


def _call(call: Call, index: int, arguments: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments}
    return {"index": index, "id": call.id, "type": "function", "function": function}


def _citation(citation: Citation, turn: Turn) -> dict[str, Any] | None:
    """Only the answer is cited on this route, because offsets point into `content`."""
    return turn.describe(citation) if citation.channel == "answer" else None
