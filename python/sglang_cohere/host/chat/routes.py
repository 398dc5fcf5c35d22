"""Our routes. They lie under SGLang's middleware, so its API key and metrics apply."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from fastapi.routing import APIRoute

from sglang_cohere.chat.apis.anthropic.request import MessagesRequest
from sglang_cohere.chat.apis.bodies import fields_of
from sglang_cohere.chat.apis.cohere import v1_generate, v1_request, v2_request
from sglang_cohere.chat.apis.cohere.shared import CohereRequest
from sglang_cohere.chat.apis.common import ApiRequest
from sglang_cohere.chat.apis.ollama import requests as ollama
from sglang_cohere.chat.apis.openai.chat_request import ChatRequest
from sglang_cohere.chat.apis.openai.responses_request import CompactRequest, ResponsesRequest
from sglang_cohere.host.chat import catalogue
from sglang_cohere.host.chat.endpoints import (
    Endpoint,
    answering,
    count_message_tokens,
    documented,
    json_response,
    with_errors,
)
from sglang_cohere.host.chat.responses import Responses

_COHERES_APIS: dict[str, type[ApiRequest]] = {
    "/v2/chat": v2_request.ChatRequest,
    "/v1/chat": v1_request.ChatRequest,
    "/v1/generate": v1_generate.GenerateRequest,
}
# Cohere's hosted service has OpenAI's API under this prefix.
_COMPATIBILITY = "/compatibility"
_COMPATIBLE_PATHS = (
    "/v1/chat/completions",
    "/v1/embeddings",
    "/v1/models",
    "/v1/models/{model:path}",
)
_EMBEDDING_PATHS = ("/v1/embed", "/v2/embed", "/v1/embeddings", "/api/embed", "/api/embeddings")
_RERANK_PATHS = ("/v1/rerank", "/v2/rerank")


def add_routes(app: FastAPI, is_generation: bool) -> None:
    """Takes over every route that holds a conversation, and the lists of models.

    Why: SGLang has no /v2/chat. It converts its other APIs into chat completions, and drops what
    those have no field for.
    Remove when: a plugin can register routes.
    """
    apis: dict[str, type[ApiRequest]] = {
        **_COHERES_APIS,
        "/v1/chat/completions": ChatRequest,
        "/v1/messages": MessagesRequest,
        _ollama_path("chat"): ollama.ChatRequest,
        _ollama_path("generate"): ollama.GenerateRequest,
    }
    for path, api in apis.items():
        _put(app, "POST", path, answering(api), api)
    count = with_errors(count_message_tokens, MessagesRequest)
    _put(app, "POST", "/v1/messages/count_tokens", count, MessagesRequest)
    for method, path, endpoint in Responses().routes():
        body = CompactRequest if path.endswith("compact") else ResponsesRequest
        _put(app, method, path, endpoint, None if "{" in path else body)
    _add_shared_routes(app)
    _add_catalogue(app)
    if is_generation:
        for path in _EMBEDDING_PATHS:
            _refuse(app, path, "This model does not embed text. It is served to write text.")
    for path in _RERANK_PATHS:
        _refuse(app, path, "This model does not rerank documents.")
    routes: list[Any] = app.router.routes
    for route in [r for r in routes if getattr(r, "path", "") in _COMPATIBLE_PATHS]:
        own = {"methods": route.methods, "dependencies": route.dependencies}
        app.router.add_api_route(
            _COMPATIBILITY + route.path, route.endpoint, response_model=None, **own
        )


def refuse_coheres_routes(app: FastAPI, reason: str) -> None:
    for path in _COHERES_APIS:
        _refuse(app, path, f"This server has no {path}, because {reason}.")


def _add_shared_routes(app: FastAPI) -> None:
    """On these a key of the body tells whose request it is."""
    completions = _stock_endpoint(app, "/v1/completions")
    _share(app, "/invocations", {"messages": answering(ChatRequest), "prompt": completions})
    for path in ("/v1/tokenize", "/tokenize"):
        endpoints = {
            "prompt": _in_thread(_stock_endpoint(app, path)),
            "messages": catalogue.tokenize_conversation,
            "text": with_errors(catalogue.tokenize, v2_request.ChatRequest),
        }
        _share(app, path, endpoints)


def _add_catalogue(app: FastAPI) -> None:
    show = with_errors(catalogue.ollama_show, ollama.ChatRequest)
    _put(app, "POST", _ollama_path("show"), show)
    _put(app, "GET", _ollama_path("tags"), catalogue.ollama_models)
    _put(app, "GET", "/api/ps", catalogue.ollama_running)
    _put(app, "GET", "/api/version", catalogue.ollama_version)
    _put(app, "GET", "/v1/models", catalogue.list_models)
    _put(app, "GET", "/v1/models/{model:path}", catalogue.get_model)
    _put(app, "POST", "/v1/check-api-key", catalogue.check_api_key)


def _share(app: FastAPI, path: str, by_key: Mapping[str, Endpoint]) -> None:
    stock = _stock_endpoint(app, path)

    def choose(body: bytes) -> Endpoint:
        fields = fields_of(body)
        return next((one for key, one in by_key.items() if fields.get(key) is not None), stock)

    async def dispatch(raw_request: Request) -> Response:
        endpoint = await asyncio.to_thread(choose, await raw_request.body())
        return await endpoint(raw_request)

    _put(app, "POST", path, with_errors(dispatch, ChatRequest), ChatRequest)


def _stock_endpoint(app: FastAPI, path: str) -> Endpoint:
    routes: list[Any] = app.router.routes
    route = next(r for r in routes if getattr(r, "path", "") == path)
    # SGLang's own class of route would wait for the body a second time.
    return APIRoute.get_route_handler(route)


def _in_thread(endpoint: Any) -> Endpoint:
    """SGLang tokenises a long text on the event loop, which would hold up every stream."""

    async def answer(raw_request: Request) -> Response:
        return await asyncio.to_thread(asyncio.run, endpoint(raw_request))

    return answer


def _put(
    app: FastAPI, method: str, path: str, endpoint: Any, body: type[ApiRequest] | None = None
) -> None:
    """Adds a route in the place of any that SGLang has there."""
    routes: list[Any] = app.router.routes
    routes[:] = [r for r in routes if getattr(r, "path", "") != path or method not in r.methods]
    described = documented(body) if body else {}
    if "{response_id}" in path:
        place = {"name": "response_id", "in": "path", "required": True}
        described["parameters"] = [place | {"schema": {"type": "string"}}]
    app.router.add_api_route(
        path, endpoint, methods=[method], response_model=None, openapi_extra=described
    )


def _refuse(app: FastAPI, path: str, message: str) -> None:
    api = ollama.OllamaRequest if path.startswith("/api/") else CohereRequest

    async def refuse(raw_request: Request) -> Response:
        return json_response(api.error(400, ValueError(message)), 400)

    _put(app, "POST", path, refuse)


def _ollama_path(name: str) -> str:
    return os.environ.get(f"SGLANG_OLLAMA_{name.upper()}_ROUTE", f"/api/{name}")
