"""What our chat classes put between themselves and SGLang's tokenizer manager."""

import collections
import contextlib
import copy
import json
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_serving

from sglang_cohere.chat.reply.events import CallStart, Event, Text
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.reading import ChunkReader
from sglang_cohere.host.http.checks.batch import listed

NO_SECOND_PASS = (
    "Command R answers without a tool in a second pass, for which a disaggregated server has no "
    'partner. Send tool_choice "required" or "none".'
)


def is_disaggregated() -> bool:
    return get_disagg().disaggregation_mode != "null"


class PromptIds(list[int]):
    """A prompt that takes its turn along, through whichever of SGLang's routes it passes."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn.prompt_ids)
        self.turn = turn


class AnsweringManager:
    """SGLang's tokenizer manager, except that it counts thinking, and may ask a second time.

    Command R's tool prompt can only produce calls. Its answer takes a prompt of its own.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def generate_request(self, request: Any, raw_request: Any = None) -> AsyncIterator[Any]:
        _take_logit_processor(request, raw_request)
        if not isinstance(request.input_ids, PromptIds):
            return self._manager.generate_request(request, raw_request)
        turn = request.input_ids.turn
        request.input_ids = list(request.input_ids)
        if turn.answer_prompt_ids:
            return self._counting(self._in_two_passes(request, turn, raw_request), turn)
        return self._counting(self._manager.generate_request(request, raw_request), turn)

    async def _counting(self, results: Any, turn: Turn) -> AsyncIterator[Any]:
        """Sets `reasoning_tokens`, which each of SGLang's APIs reports."""
        texts = collections.defaultdict[int, list[str]](list)
        is_incremental = get_serving().incremental_streaming_output
        async with contextlib.aclosing(results):
            async for result in results:
                for place, chunk in enumerate(listed(result)):
                    info, pieces = chunk["meta_info"], texts[chunk.get("index", place)]
                    if is_incremental or info.get("finish_reason"):
                        pieces.append(chunk.get("text") or "")
                    if info.get("finish_reason"):
                        thinking = turn.parse("".join(pieces)).text("thinking")
                        count = self.turn_maker.tokenizer.count(thinking)
                        info["reasoning_tokens"] = min(count, info.get("completion_tokens", 0))
                yield result

    async def _in_two_passes(
        self, request: Any, turn: Turn, raw_request: Any
    ) -> AsyncIterator[Any]:
        second = copy.deepcopy(request)
        is_streamed = request.stream
        choices = [_FirstPass(turn) for _ in range(request.sampling_params.get("n", 1))]
        wholes = []
        async for result in self._manager.generate_request(request, raw_request):
            for place, chunk in enumerate(listed(result)):
                released = choices[chunk.get("index", place)].release(chunk)
                wholes += [] if is_streamed else [chunk]
                for earlier in released if is_streamed else ():
                    yield earlier
        if declined := [index for index, choice in enumerate(choices) if choice.has_declined]:
            second.input_ids = turn.answer_prompt_ids
            second.rid = None
            second.sampling_params |= {"n": len(declined), "structural_tag": None}
            if grammar := turn.answer_grammar:
                second.sampling_params["structural_tag"] = json.dumps(grammar)
            # SGLang aborts the first object when the client leaves.
            vars(request).clear()
            vars(request).update(vars(second))
            async for result in self._manager.generate_request(request, raw_request):
                for place, chunk in enumerate(listed(result)):
                    index = declined[chunk.get("index", place)]
                    if is_streamed:
                        yield chunk | {"index": index}
                    else:
                        wholes[index] = chunk
        if wholes:
            yield wholes if len(choices) > 1 else wholes[0]


class _FirstPass:
    """Holds one choice's chunks back until it is clear that they are its reply."""

    def __init__(self, turn: Turn) -> None:
        self._reader = ChunkReader(turn)
        self._held: list[Any] | None = []

    @property
    def has_declined(self) -> bool:
        return self._held is not None and self._reader.parser.declined_tools

    def release(self, chunk: Any) -> list[Any]:
        if (held := self._held) is None:
            return [chunk]
        held.append(chunk)
        is_shown = any(map(_is_shown, self._reader.events(chunk)))
        if is_shown or (chunk["meta_info"].get("finish_reason") and not self.has_declined):
            self._held = None
        return held if self._held is None else []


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
