"""The chat of /v2/chat on an `sgl.Engine`, with no server."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sglang_cohere.chat.apis.common import Json
from sglang_cohere.chat.apis.v2_request import ChatRequest
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.chat.answering import Answer
from sglang_cohere.host.chat.completions import CohereChat
from sglang_cohere.host.manifest import Need


class OfflineChat:
    """Takes the fields of a /v2/chat request, and gives its reply as a dictionary.

    A request that cannot be served raises ValueError.
    """

    def __init__(self, engine: Any) -> None:
        manager = engine.tokenizer_manager
        if reason := getattr(manager, "lacks_chat_because", "this is not one of Cohere's models"):
            raise ValueError(f"This engine has no chat, because {reason}.")
        attach_now(Need.CHAT)
        self._chat = CohereChat(manager, engine.template_manager)
        self._run = engine.loop.run_until_complete

    def chat(self, **request: Any) -> Json:
        return self._run(self.async_chat(**request))

    def chat_many(self, requests: Iterable[Mapping[str, Any]]) -> list[Json]:
        """Runs the requests as one batch, and keeps their order."""

        async def together() -> list[Json]:
            return await asyncio.gather(*(self.async_chat(**request) for request in requests))

        return self._run(together())

    def chat_stream(self, **request: Any) -> Iterator[Json]:
        """Yields the events of a streamed reply. Leaving early ends the generation."""
        answer = self._run(self._begun(request, stream=True))
        events = answer.events()
        try:
            while event := self._run(anext(events, None)):
                yield event
        except GeneratorExit:
            self._chat.tokenizer_manager.abort_request(answer.request.rid)
            raise

    async def async_chat(self, **request: Any) -> Json:
        return (await self._begun(request, stream=False)).whole()

    async def _begun(self, request: Mapping[str, Any], stream: bool) -> Answer:
        if request.get("stream") not in (None, stream):
            raise ValueError("`chat_stream` streams, and the other methods do not.")
        answer = Answer(self._chat, ChatRequest.model_validate({**request, "stream": stream}))
        await answer.begin()
        return answer
