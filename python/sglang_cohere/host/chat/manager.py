"""What our chat classes put between themselves and SGLang's tokenizer manager."""

import copy
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.runtime_context import get_disagg

from sglang_cohere.chat.reply.events import CallStart, Event, Text
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.reading import ChunkReader

NO_SECOND_PASS = (
    "Command R answers without a tool in a second pass, for which a disaggregated server has no "
    'partner. Send tool_choice "required" or "none".'
)


def is_disaggregated() -> bool:
    return get_disagg().disaggregation_mode != "null"


class AnsweringManager:
    """SGLang's tokenizer manager, except that it asks again when Command R needs no tool.

    That model's tool prompt can only produce calls. Its answer takes a prompt of its own.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def generate_request(self, request: Any, raw_request: Any = None) -> AsyncIterator[Any]:
        _take_logit_processor(request, raw_request)
        turn = vars(request).pop("turn", None)
        if not turn or not turn.answer_prompt_ids or request.sampling_params["n"] > 1:
            return self._manager.generate_request(request, raw_request)
        return self._answering(request, turn, raw_request)

    async def _answering(self, request: Any, turn: Turn, raw_request: Any) -> AsyncIterator[Any]:
        second = copy.deepcopy(request)
        reader = ChunkReader(turn)
        held: list[Any] | None = []
        async for chunk in self._manager.generate_request(request, raw_request):
            if held is None:
                yield chunk
                continue
            held.append(chunk)
            if any(map(_is_shown, reader.events(chunk))):
                for earlier in held:
                    yield earlier
                held = None
        if held and reader.parser.declined_tools:
            second.input_ids = turn.answer_prompt_ids
            second.rid = None
            second.sampling_params.pop("structural_tag", None)
            # SGLang aborts the first object when the client leaves.
            vars(request).clear()
            vars(request).update(vars(second))
            async for chunk in self._manager.generate_request(request, raw_request):
                yield chunk
            return
        for earlier in held or ():
            yield earlier


def _is_shown(event: Event) -> bool:
    return isinstance(event, CallStart) or (isinstance(event, Text) and event.channel == "answer")


def _take_logit_processor(request: Any, raw_request: Any) -> None:
    """Copies a logit processor from the raw body, since some of SGLang's requests drop it."""
    body = getattr(raw_request, "_json", None)
    if getattr(request, "custom_logit_processor", True) or not isinstance(body, dict):
        return
    if isinstance(processor := body.get("custom_logit_processor"), str):
        request.custom_logit_processor = processor
        params = body.get("custom_params")
        request.sampling_params["custom_params"] = params if isinstance(params, dict) else None
