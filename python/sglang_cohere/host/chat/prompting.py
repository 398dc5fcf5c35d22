"""The half of SGLang's chat classes that builds the prompt, as all its APIs share it."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from pydantic import RootModel
from sglang.srt.entrypoints.openai.protocol import MessageProcessingResult

from sglang_cohere.chat.markers import END_OF_TURN
from sglang_cohere.host.chat.manager import (
    NO_SECOND_PASS,
    AnsweringManager,
    PromptIds,
    is_disaggregated,
)
from sglang_cohere.host.chat.requests import conversation_of, remember_turn, turn_of


class CoherePrompting:
    tokenizer_manager: Any
    default_chat_template_kwargs: dict[str, Any]
    _effective_tools: Any

    def __init__(self, tokenizer_manager: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(AnsweringManager(tokenizer_manager), *args, **kwargs)  # type: ignore[call-arg]
        # Our chat keeps a system message in its place, whatever the template does.
        self.supports_inline_system = True

    def _process_messages(
        self, request: Any, is_multimodal: bool, *, output_constrained: bool = False
    ) -> Any:
        """The one door through which every conversation becomes a prompt."""
        if request.input_ids is not None:
            return super()._process_messages(request, is_multimodal)  # type: ignore[misc]
        turn = turn_of(request)
        defaults = self.default_chat_template_kwargs
        if turn is None:
            conversation = conversation_of(
                request, self._effective_tools(request), defaults, output_constrained
            )
            remember_turn(request, turn := self.tokenizer_manager.turn_maker.prepare(conversation))
        if turn.answer_prompt_ids and is_disaggregated():
            raise ValueError(NO_SECOND_PASS)
        if turn.grammar:
            request.response_format = None  # The grammar holds it, after the thinking.
        result = MessageProcessingResult(
            prompt="",
            prompt_ids=PromptIds(turn),
            image_data=[image._asdict() for image in turn.conversation.images] or None,
            audio_data=None,
            video_data=None,
            modalities=[],
            stop=request.stop,
            tool_call_constraint=turn.grammar and ("structural_tag", RootModel[Any](turn.grammar)),
            skip_special_tokens=False,
        )
        result.turn = turn
        return result

    def _engine_prompt(self, processed: Any, is_multimodal: bool) -> tuple[str, Any]:
        return "input_ids", processed.prompt_ids

    def _reading_settings(self) -> dict[str, Any]:
        """The parser needs the markers as written, and some configs omit the end of a turn."""
        end = self.tokenizer_manager.turn_maker.tokenizer.controls.get(END_OF_TURN)
        settings = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        return {**settings, "stop_token_ids": [] if end is None else [end]}

    def supports_native_reasoning_history(self) -> bool:
        return True

    def apply_reasoning_enabled(self, request: Any, enabled: bool) -> None:
        request.chat_template_kwargs = {
            **(request.chat_template_kwargs or {}),
            "reasoning": enabled,
        }


async def off_the_loop(preparation: Coroutine[Any, Any, Any]) -> Any:
    """Runs one of SGLang's coroutines that renders a prompt in a thread, so streams carry on."""
    return await asyncio.to_thread(asyncio.run, preparation)
