"""Refuses a body that is too large or too intricate before it is parsed."""

import re
from typing import Any

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from sglang_cohere.chat.limits import MAX_CHARACTERS_A_TOKEN
from sglang_cohere.host.http.limits import MAX_BODY_BYTES, MAX_CONTAINERS, SPARE_BODY_BYTES

# These take many prompts or tensors at once, so the context does not bound them.
_BATCH_PATHS = re.compile(
    r"/(generate|vertex_generate|encode|classify|detokenize|\w*(weight|lora|corpus)\w*"
    r"|v1/(completions|embeddings|embed|classify|score|detokenize)|v2/embed)$"
)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# No token holds more of JSON's punctuation than this.
_MARKS_A_TOKEN = 16


class BodyGuard:
    """ASGI middleware."""

    def __init__(self, app: Any, context_length: int, takes_images: bool) -> None:
        self._app = app
        self._max_marks = _MARKS_A_TOKEN * (context_length + MAX_CONTAINERS)
        for_text = SPARE_BODY_BYTES + MAX_CHARACTERS_A_TOKEN * context_length
        limit = MAX_BODY_BYTES if takes_images else min(for_text, MAX_BODY_BYTES)
        self._for_batches = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._for_conversations = RequestBodyLimitMiddleware(self._inspect, limit)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        takes_batches = scope["type"] != "http" or _BATCH_PATHS.match(scope["path"])
        await (self._for_batches if takes_batches else self._for_conversations)(
            scope, receive, send
        )

    async def _inspect(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        if self._is_too_intricate(body):
            message = (
                f"The body has too many values: the limit is {MAX_CONTAINERS} objects and lists."
            )
            await JSONResponse({"object": "error", "message": message}, 413)(scope, receive, send)
            return
        unread = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)

    def _is_too_intricate(self, body: bytes) -> bool:
        """Parsed, each value takes tens of bytes, and each that is invalid takes a thousand."""
        if sum(map(body.count, (b'"', b",", b"{", b"["))) > self._max_marks:
            return True
        if _containers(body) <= MAX_CONTAINERS:
            return False
        return _containers(_STRING.sub(b"", body)) > MAX_CONTAINERS


def _containers(body: bytes) -> int:
    return body.count(b"{") + body.count(b"[")
