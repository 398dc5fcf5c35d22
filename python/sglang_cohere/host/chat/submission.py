"""The one way from a turn to SGLang's tokenizer manager, which keeps the metrics and aborts."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from sglang.srt.entrypoints.request_headers import apply_header_overrides
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.observability.req_time_stats import monotonic_time
from sglang.srt.runtime_context import get_disagg, get_schedule

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.common import ApiRequest, Logprob, Progress
from sglang_cohere.chat.limits import PromptTooLongError, check_stops
from sglang_cohere.chat.markers import END_OF_TURN
from sglang_cohere.chat.reply.events import CallStart, Event, Text
from sglang_cohere.chat.turn import Turn
from sglang_cohere.host.chat.reading import ChunkReader
from sglang_cohere.host.http.checks.batch import listed
from sglang_cohere.host.http.checks.grammar import refuse_bad_grammars
from sglang_cohere.host.http.checks.request import adapter_named_in

NO_SECOND_PASS = (
    "Command R answers without a tool in a second pass, for which a disaggregated server has no "
    'partner. Send tool_choice "required" or "none".'
)
_REQUEST_FIELDS = {field.name for field in dataclasses.fields(GenerateReqInput)}


class Step(NamedTuple):
    events: list[Event]
    logprobs: list[Logprob]
    reply: int


class Prompt(NamedTuple):
    turn: Turn
    images: list[Any]
    token_ids: list[int]
    """With the tokens of the images."""


def is_disaggregated() -> bool:
    return get_disagg().disaggregation_mode != "null"


async def prompt_for(manager: Any, asked: ApiRequest) -> Prompt:
    try:
        turn = await asyncio.to_thread(asked.prepare, manager.turn_maker)
        if not (sources := [image._asdict() for image in turn.conversation.images]):
            return Prompt(turn, [], turn.prompt_ids)
        processor = manager.mm_processor
        images = await processor.tile_all(sources, asked.settings().get("max_dynamic_patch"))
    except PromptTooLongError as error:
        error.limit = manager.max_req_input_len
        raise
    return Prompt(turn, images, processor.with_image_tokens(turn.prompt_ids, images))


class Submission:
    """One request, which may ask for several replies."""

    def __init__(self, manager: Any, asked: ApiRequest, prompt: Prompt, raw_request: Any) -> None:
        """Raises ValueError for what this server cannot do."""
        self._manager = manager
        self._prompt = prompt
        self._raw_request = raw_request
        turn = prompt.turn
        if turn.answer_prompt_ids and is_disaggregated():
            raise ValueError(NO_SECOND_PASS)
        self._settings = settings = _settings_of(asked, manager, raw_request)
        stops = [stop for stop in listed(settings.pop("stop", [])) if stop]
        check_stops(stops)
        # A marker never reaches the answer, so only SGLang can stop at one.
        controls = manager.turn_maker.tokenizer.controls
        settings["stop"] = [stop for stop in stops if any(one in stop for one in controls)]
        self._format = dataclasses.replace(
            turn.reply_format,
            stops=tuple(stop for stop in stops if stop not in settings["stop"]),
            keeps_stop=settings.get("no_stop_trim", False),
        )
        settings["stream"] = asked.stream or bool(self._format.stops)
        self.progress = [Progress(len(prompt.token_ids)) for _ in range(settings["n"])]
        self.request = self._request(turn.prompt_ids, turn.grammar)
        self._second = turn.answer_prompt_ids and self._request(
            turn.answer_prompt_ids, turn.answer_grammar
        )

    async def check_grammars(self) -> None:
        """The scheduler would find a bad one only when the request's turn comes."""
        await refuse_bad_grammars(self._manager, self.request)

    def check_settings(self) -> None:
        """Raises what SGLang would raise on the way to the model. Its checks change a request."""
        request = self._request(self._prompt.turn.prompt_ids, self._prompt.turn.grammar)
        request.normalize_batch_and_arguments()
        self._manager._validate_one_request(request, list(self._prompt.token_ids))

    async def steps(self) -> AsyncGenerator[Step, None]:
        """Command R's tool prompt can only produce calls. Its answer takes a prompt of its own."""
        readers = dict(enumerate(map(self._reader, self.progress)))
        held: dict[int, list[Step]] = {reply: [] for reply in readers if self._second}
        async with contextlib.aclosing(self._run(self.request, readers)) as steps:
            async for step in steps:
                if step.reply not in held:
                    yield step
                    continue
                held[step.reply].append(step)
                reader = readers[step.reply]
                is_over = reader.progress.ending and not reader.parser.declined_tools
                if is_over or any(map(_is_shown, step.events)):
                    for earlier in held.pop(step.reply):
                        yield earlier
        if held and self._second:
            self._second.rid = None
            self._second.sampling_params["n"] = len(held)
            for reply in held:
                self.progress[reply] = Progress(self.progress[reply].prompt_tokens)
            readers = {reply: self._reader(self.progress[reply]) for reply in held}
            async with contextlib.aclosing(self._run(self._second, readers)) as steps:
                async for step in steps:
                    yield step

    def _reader(self, progress: Progress) -> ChunkReader:
        return ChunkReader(self._manager, self._format, progress)

    async def _run(
        self, request: Any, readers: dict[int, ChunkReader]
    ) -> AsyncGenerator[Step, None]:
        replies = list(readers)
        source = None if request.background else self._raw_request
        async with contextlib.aclosing(self._manager.generate_request(request, source)) as results:
            async for result in results:
                for place, chunk in enumerate(listed(result)):
                    reply = replies[chunk.get("index", place)]
                    if not readers[reply].progress.ending:
                        yield Step(*readers[reply].read(chunk), reply)
                # The end of an aborted reply may wait behind another request's long prompt.
                was_stopped = any(reader.parser.stop_string for reader in readers.values())
                if was_stopped and all(reader.progress.ending for reader in readers.values()):
                    return

    def _request(self, token_ids: list[int], grammar: Json | None) -> Any:
        manager, prompt = self._manager, self._prompt
        length = len(token_ids) + len(prompt.token_ids) - len(prompt.turn.prompt_ids)
        if length > manager.max_req_input_len:
            raise PromptTooLongError(length, manager.max_req_input_len)
        fields = {k: v for k, v in self._settings.items() if k in _REQUEST_FIELDS}
        sampling = {k: v for k, v in self._settings.items() if k not in _REQUEST_FIELDS}
        room = manager.max_req_len - length - manager.num_reserved_tokens
        wanted = sampling.get("max_new_tokens")
        sampling["max_new_tokens"] = None if wanted is None or wanted > room else wanted
        if grammar:
            sampling["structural_tag"] = json.dumps(grammar)
        request = GenerateReqInput(
            input_ids=list(token_ids),
            image_data=list(prompt.images) or None,
            sampling_params=sampling,
            logprob_start_len=-1,
            return_text_in_logprobs=True,
            received_time=monotonic_time(),
            **fields,
        )
        if self._raw_request and envs.SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES.get():
            apply_header_overrides(request, self._raw_request.headers)
        return request


def _is_shown(event: Event) -> bool:
    return isinstance(event, CallStart) or (isinstance(event, Text) and event.channel == "answer")


def _settings_of(asked: ApiRequest, manager: Any, raw_request: Any) -> Json:
    own = {name: value for name, value in asked.settings().items() if value is not None}
    settings = {"n": 1, **manager.model_config.get_default_sampling_params(), **own}
    # The parser needs the markers as written, and some configs omit the end of a turn.
    settings |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    end = manager.turn_maker.tokenizer.controls.get(END_OF_TURN)
    if end is not None and not settings.get("ignore_eos"):
        settings["stop_token_ids"] = [*settings.get("stop_token_ids", ()), end]
    if place := settings.pop("place_in_line", None):
        if not get_schedule().enable_priority_scheduling:
            raise ValueError("priority needs a server with --enable-priority-scheduling.")
        is_low_first = get_schedule().schedule_low_priority_values_first
        settings["priority"] = place if is_low_first else -place
    if adapter := adapter_named_in(asked.model or "", manager):
        settings["lora_path"] = adapter
    if raw_request:
        stock = raw_request.app.state.openai_serving_chat
        settings["custom_labels"] = stock.extract_custom_labels(raw_request)
        settings["routing_key"] = stock.extract_routing_key(raw_request)
        settings["routed_dp_rank"] = stock.extract_routed_dp_rank_from_header(
            raw_request, settings.get("routed_dp_rank")
        )
    return settings
