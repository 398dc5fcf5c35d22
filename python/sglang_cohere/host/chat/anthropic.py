"""/v1/messages, with its prompt prepared off the event loop. SGLang makes it a view of our chat."""

import asyncio
import contextlib
from typing import Any

from sglang.srt.entrypoints.anthropic import serving

from sglang_cohere.host.chat.prompting import off_the_loop


class CohereMessages(serving.AnthropicServing):
    async def handle_count_tokens(self, request: Any, raw_request: Any) -> Any:
        return await off_the_loop(super().handle_count_tokens(request, raw_request))

    def _convert_to_chat_completion_request(self, anthropic_request: Any) -> Any:
        # Our chat reads the budget from the raw body. SGLang would log that it is not enforced.
        if thinking := anthropic_request.thinking:
            unlimited = thinking.model_copy(update={"budget_tokens": None})
            anthropic_request = anthropic_request.model_copy(update={"thinking": unlimited})
        return super()._convert_to_chat_completion_request(anthropic_request)

    async def _handle_non_streaming(self, chat_request: Any, *others: Any) -> Any:
        await asyncio.to_thread(self._prepare, chat_request)
        return await super()._handle_non_streaming(chat_request, *others)

    async def _handle_streaming(self, chat_request: Any, *others: Any) -> Any:
        await asyncio.to_thread(self._prepare, chat_request)
        return await super()._handle_streaming(chat_request, *others)

    def _prepare(self, chat_request: Any) -> None:
        """The request keeps its turn. SGLang meets any error again, and words it for Anthropic."""
        chat = self.openai_serving_chat
        with contextlib.suppress(ValueError):
            if not chat._validate_request(chat_request):
                chat._process_messages(chat_request, False)
