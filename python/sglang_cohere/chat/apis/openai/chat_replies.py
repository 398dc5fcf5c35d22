"""A reply's events in the shapes of a chat completion, whole or streamed."""

import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sglang_cohere.chat.apis.bodies import Body, Json
from sglang_cohere.chat.apis.common import Logprob, Progress, View
from sglang_cohere.chat.apis.openai.shared import custom_input, error_body
from sglang_cohere.chat.reply.events import (
    Call,
    CallArguments,
    CallEnd,
    CallStart,
    Citation,
    Event,
    Reply,
    Text,
)
from sglang_cohere.chat.turn import Turn

_FIELDS = {"thinking": "reasoning_content", "answer": "content"}


class Extras(Body):
    """The fields with which a request asks for SGLang's additions to a reply."""

    return_meta_info: bool = False
    return_prompt_token_ids: bool = False
    return_token_ids: bool = False
    return_cached_tokens_details: bool = False
    return_spec_tokens_details: bool = False
    return_input_ids_in_sglext: bool = False
    return_output_ids_in_sglext: bool = False
    frames_ids: bool = False
    """Whether those ids get an event of their own, as SGLang's router asks by a header."""


class Shape(NamedTuple):
    model: str
    request_id: str | None
    custom_tools: Collection[str]
    has_functions: bool
    """Whether the request has the older form of tools, and so wants the older form of a call."""
    has_logprobs: bool
    ends_with_usage: bool
    repeats_usage: bool
    hidden_states: bool | str
    extras: Extras


class CompletionView(View):
    shows_aborts = True

    def __init__(self, turn: Turn, progress: Sequence[Progress], shape: Shape) -> None:
        super().__init__(turn, progress)
        self.id = shape.request_id or f"chatcmpl-{uuid.uuid4().hex}"
        self._shape = shape
        self._created = int(time.time())
        self._replies = [Reply() for _ in progress]
        self._logprobs: list[list[Logprob]] = [[] for _ in progress]

    def start(self) -> list[Json]:
        opening = {"role": "assistant", "content": ""}
        return [self._delta_chunk(index, opening) for index in range(len(self.progress))]

    def keep_alive(self) -> Json:
        return self._delta_chunk(0, {})

    def add(self, events: Iterable[Event], logprobs: Sequence[Logprob], index: int) -> list[Json]:
        self._logprobs[index] += logprobs
        deltas = [delta for event in events if (delta := self._delta(event, self._replies[index]))]
        chunks = [self._delta_chunk(index, delta) for delta in deltas or [{}] * bool(logprobs)]
        if logprobs:
            chunks[0]["choices"][0]["logprobs"] = {"content": [one.entry() for one in logprobs]}
        return chunks

    def end(self) -> list[Json]:
        chunks = []
        for index in range(len(self.progress)):
            chunks.append(self._delta_chunk(index, {}, **self._outcome(index)))
            if states := self._hidden_states(index):
                chunks.append(self._delta_chunk(index, states))
        details, ids = self._sglang_details(), self._sglang_ids()
        is_framed = self._shape.extras.frames_ids
        if unframed := details if is_framed else details | ids:
            chunks.append(self._chunk(sglext=unframed))
        if is_framed and ids:
            chunks.append(self._chunk(sglext=ids, event="sglext_ids"))
        if self._shape.ends_with_usage:
            chunks.append(self._chunk(usage=_usage(self.progress)))
        return chunks

    def fail(self, status: int, message: str) -> list[Json]:
        return [error_body(status, message)]

    def whole(self) -> Json:
        details = self.progress[0].details
        reply = self._chunk(
            object="chat.completion",
            choices=list(map(self._choice, range(len(self.progress)))),
            usage=_usage(self.progress),
            # OpenAI's type takes only strings here. `return_meta_info` gives SGLang's lists.
            metadata={"weight_version": details.get("weight_version", "default")},
        )
        extension = self._sglang_details() | self._sglang_ids()
        return reply | {"sglext": extension} if extension else reply

    def _delta(self, event: Event, reply: Reply) -> Json | None:
        reply.add(event)
        if isinstance(event, Text):
            return {_FIELDS[event.channel]: event.text}
        if isinstance(event, Citation):
            return {"citations": cited} if (cited := self._citations([event])) else None
        index, call = len(reply.calls) - 1, reply.calls[-1]
        # A custom tool's text is known only once its JSON is whole.
        is_custom = call.name in self._shape.custom_tools
        if isinstance(event, CallEnd if is_custom else CallStart):
            return self._calls([self._call(call, index)])
        if isinstance(event, CallArguments) and not is_custom:
            more = {"index": index, "function": {"arguments": event.text}}
            return self._calls([more])
        return None

    def _choice(self, index: int) -> Json:
        reply, progress, extras = self._replies[index], self.progress[index], self._shape.extras
        calls = [self._call(call, place) for place, call in enumerate(reply.calls)]
        message = {
            "role": "assistant",
            "content": reply.text("answer"),
            "reasoning_content": reply.text("thinking") or None,
            "citations": self._citations(reply.citations) or None,
            **self._calls(calls),
        }
        choice = {"index": index, "message": message, "logprobs": None, **self._outcome(index)}
        if self._shape.has_logprobs:
            choice["logprobs"] = {"content": [one.entry() for one in self._logprobs[index]]}
        if extras.return_prompt_token_ids or extras.return_token_ids:
            choice["prompt_token_ids"] = progress.prompt_ids
        if extras.return_token_ids:
            choice["response_token_ids"] = progress.output_ids
        if extras.return_meta_info:
            choice["meta_info"] = {**progress.details, "reasoning_tokens": progress.thinking_tokens}
        return choice | self._hidden_states(index)

    def _call(self, call: Call, index: int) -> Json:
        if call.name in self._shape.custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"index": index, "id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": index, "id": call.id, "type": "function", "function": function}

    def _calls(self, calls: list[Json]) -> Json:
        if self._shape.has_functions and calls:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls or None}

    def _citations(self, citations: Iterable[Citation]) -> list[Json]:
        """Only the answer is cited on this route, because offsets point into `content`."""
        described = (self.turn.describe(one) for one in citations if one.channel == "answer")
        return list(filter(None, described))

    def _outcome(self, index: int) -> Json:
        progress = self.progress[index]
        reason = progress.ending
        if reason == "stop" and self._replies[index].has_whole_calls:
            reason = "function_call" if self._shape.has_functions else "tool_calls"
        return {"finish_reason": reason, "matched_stop": progress.matched}

    def _hidden_states(self, index: int) -> Json:
        states = self.progress[index].details.get("hidden_states")
        if not self._shape.hidden_states or states is None:
            return {}
        if self._shape.hidden_states != "last":
            # The first entry holds the prompt's states.
            states = states[-1] if len(states) > 1 else []
        return {"hidden_states": states}

    def _sglang_details(self) -> Json:
        extras, first = self._shape.extras, self.progress[0].details
        drafts = [
            {name: value for name, value in one.details.items() if name.startswith("spec_")}
            for one in self.progress
        ]
        found = {
            "routed_experts": not extras.return_meta_info and first.get("routed_experts"),
            "cached_tokens_details": (
                extras.return_cached_tokens_details and first.get("cached_tokens_details")
            ),
            "spec_tokens_details": (
                extras.return_spec_tokens_details
                and (list(filter(None, drafts)) if len(drafts) > 1 else drafts[0])
            ),
        }
        return {name: value for name, value in found.items() if value}

    def _sglang_ids(self) -> Json:
        ids: Json = {}
        if self._shape.extras.return_input_ids_in_sglext:
            ids["input_ids"] = self.progress[0].prompt_ids
        if self._shape.extras.return_output_ids_in_sglext:
            ids["output_ids"] = [one.output_ids for one in self.progress]
        return ids

    def _delta_chunk(self, index: int, delta: Json, **outcome: Any) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        usage = {"usage": _usage([self.progress[index]])} if self._shape.repeats_usage else {}
        return self._chunk(choices=[choice | outcome], **usage)

    def _chunk(self, **fields: Any) -> Json:
        frame = {"id": self.id, "object": "chat.completion.chunk", "created": self._created}
        return {**frame, "model": self._shape.model, "choices": [], **fields}


def _usage(progress: Sequence[Progress]) -> Json:
    first = progress[0]
    written = sum(one.written_tokens for one in progress)
    thinking = sum(one.thinking_tokens for one in progress)
    of_prompt = {"cached_tokens": first.cached_tokens}
    if image_tokens := first.details.get("image_tokens"):
        of_prompt["image_tokens"] = image_tokens
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
        "prompt_tokens_details": of_prompt,
        "completion_tokens_details": {"reasoning_tokens": thinking},
        "reasoning_tokens": thinking,
    }
