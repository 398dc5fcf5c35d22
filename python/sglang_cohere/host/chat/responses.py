"""/v1/responses as a view of our events."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.entrypoints.openai import serving_responses
from sglang.srt.function_call.core_types import ToolCallItem

from sglang_cohere.chat.reply.events import CallArguments, CallStart, Reply, Text
from sglang_cohere.chat.reply.logprobs import AnswerTokens
from sglang_cohere.host.chat.prompting import CoherePrompting, off_the_loop
from sglang_cohere.host.chat.reading import ChunkReader, answer_entries
from sglang_cohere.host.chat.requests import remember_turn, turn_of


class CohereResponses(CoherePrompting, serving_responses.OpenAIServingResponses):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.default_sampling_params: dict[str, Any] = {
            **self.default_sampling_params,
            **self._reading_settings(),
        }

    async def _make_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        made = await off_the_loop(super()._make_request(request, *args, **kwargs))
        remember_turn(request, made[-1].turn)
        return made

    def _validate_model(self, model: str | None) -> None:
        """Any name is served, as on the other chat routes."""

    def _uses_required_tool_json(self, *_: Any, **__: Any) -> bool:
        return False

    def _make_response_output_items(
        self,
        request: Any,
        final_output: str,
        tokenizer: Any,
        output_logprobs: Any = None,
        **others: Any,
    ) -> Any:
        turn = turn_of(request)
        assert turn
        reply = turn.parse(final_output)
        calls = [
            ToolCallItem(tool_index=n, name=c.name, parameters=c.arguments)
            for n, c in enumerate(reply.calls)
        ]
        if output_logprobs:
            ending = others.get("finish_reason") or {"type": "stop"}
            output_logprobs = answer_entries(
                AnswerTokens(turn.reply_format), output_logprobs, ending
            )
        cut = {index for index, call in enumerate(reply.calls) if not call.is_whole}
        return self._output_items(
            request, reply.text("thinking"), reply.text("answer"), calls, cut, output_logprobs
        )

    def _encoding_output(self) -> Any:
        """The class that SGLang uses to read a streamed reply."""
        return _Stream


class _Stream:
    def __init__(self, reader: ChunkReader) -> None:
        self._reader = reader
        self._reply = Reply()

    @classmethod
    def new_responses_stream(cls, request: Any, **_: Any) -> "_Stream":
        turn = turn_of(request)
        assert turn
        return cls(ChunkReader(turn))

    def step(self, chunk: Mapping[str, Any], finish_reason: Any) -> tuple[str, str, list[Any]]:
        texts = {"thinking": "", "answer": ""}
        calls = []
        for event in self._reader.events(chunk):
            self._reply.add(event)
            index = len(self._reply.calls) - 1
            match event:
                case Text(channel, text):
                    texts[channel] += text
                case CallStart(name):
                    calls.append(ToolCallItem(tool_index=index, name=name, parameters=""))
                case CallArguments(text):
                    calls.append(ToolCallItem(tool_index=index, parameters=text))
        return texts["thinking"], texts["answer"], calls
