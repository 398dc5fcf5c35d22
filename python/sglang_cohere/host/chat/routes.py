"""Our routes. They lie under SGLang's middleware, so its API key and metrics apply."""

from typing import Any

from fastapi import Depends, FastAPI, Request
from sglang.srt.entrypoints.http_server import model_json_response, validate_json_request

from sglang_cohere.host.chat import answering as v2
from sglang_cohere.host.chat.requests import CohereChatRequest


def add_routes(app: FastAPI) -> None:
    app.add_api_route("/v2/chat", v2.answer, methods=["POST"])
    checks = [Depends(validate_json_request)]
    app.add_api_route(
        "/v1/chat/completions",
        _complete,
        methods=["POST"],
        dependencies=checks,
        response_model=None,
    )
    app.router.routes.insert(0, app.router.routes.pop())  # The earlier of two routes wins.


def refuse_v2(app: FastAPI, reason: str) -> None:
    message = f"This server has no /v2/chat, because {reason}."
    app.add_api_route("/v2/chat", lambda: v2.error_response(400, message), methods=["POST"])


async def _complete(request: CohereChatRequest, raw_request: Request) -> Any:
    chat = raw_request.app.state.openai_serving_chat
    return model_json_response(await chat.handle_request(request, raw_request))
