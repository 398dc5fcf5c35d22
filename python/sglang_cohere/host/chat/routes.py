"""Our routes. They lie under SGLang's middleware, so its API key and metrics apply."""

import os
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from fastapi.routing import APIRoute
from starlette.routing import Match

from sglang_cohere.chat.apis import ollama_requests, v1_generate, v1_request, v2_request
from sglang_cohere.host.chat import catalogue
from sglang_cohere.host.chat.endpoints import (
    Api,
    cohere_error,
    documented,
    endpoint_for,
    ollama_error,
    with_errors,
)
from sglang_cohere.host.http.bodies import current_body

_COHERES_APIS = {
    "/v2/chat": Api(v2_request.ChatRequest, cohere_error, sends_events=True),
    "/v1/chat": Api(v1_request.ChatRequest, cohere_error),
    "/v1/generate": Api(v1_generate.GenerateRequest, cohere_error),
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
    """Adds Cohere's APIs, and takes over Ollama's and the lists of models.

    Why: SGLang has no /v2/chat, and its Ollama routes know neither tools nor thinking.
    Remove when: a plugin can register routes.
    """
    apis = {
        **_COHERES_APIS,
        _ollama_path("chat"): Api(ollama_requests.ChatRequest, ollama_error),
        _ollama_path("generate"): Api(ollama_requests.GenerateRequest, ollama_error),
    }
    for path, api in apis.items():
        _put(app, "POST", path, endpoint_for(api), openapi_extra=documented(api.request))
    show = with_errors(catalogue.ollama_show, ollama_error)
    _put(app, "POST", _ollama_path("show"), show, openapi_extra=documented(catalogue.ShowRequest))
    _put(app, "GET", "/api/version", catalogue.ollama_version)
    _put(app, "GET", "/api/ps", catalogue.ollama_running)
    _put(app, "GET", "/v1/models", catalogue.list_models)
    _put(app, "GET", "/v1/models/{model:path}", catalogue.get_model)
    _put(app, "POST", "/v1/check-api-key", catalogue.check_api_key)
    tokenize = with_errors(catalogue.tokenize, cohere_error)
    app.router.routes.insert(
        0, _CoheresTokenize("/v1/tokenize", tokenize, methods=["POST"], include_in_schema=False)
    )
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


class _CoheresTokenize(APIRoute):
    """Leaves to SGLang's route of the same path the bodies that are not Cohere's."""

    def matches(self, scope: Any) -> tuple[Match, Any]:
        match, child = super().matches(scope)
        is_ours = match is Match.FULL and catalogue.is_coheres_tokenize(current_body.get())
        return (match, child) if is_ours else (Match.NONE, {})


def _put(app: FastAPI, method: str, path: str, endpoint: Any, **options: Any) -> None:
    """Adds a route in the place of any that SGLang has there."""
    routes: list[Any] = app.router.routes
    routes[:] = [r for r in routes if getattr(r, "path", "") != path or method not in r.methods]
    app.router.add_api_route(path, endpoint, methods=[method], response_model=None, **options)


def _refuse(app: FastAPI, path: str, message: str) -> None:
    async def refuse(raw_request: Request) -> Response:
        return (ollama_error if path.startswith("/api/") else cohere_error)(400, message)

    _put(app, "POST", path, refuse)


def _ollama_path(name: str) -> str:
    return os.environ.get(f"SGLANG_OLLAMA_{name.upper()}_ROUTE", f"/api/{name}")
