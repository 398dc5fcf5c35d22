"""The routes with which Cohere's and Ollama's clients ask about a model and its tokens."""

import asyncio
import json
from typing import Any

from fastapi import Request
from fastapi.responses import Response
from sglang.srt.entrypoints import http_server

from sglang_cohere.chat.apis.cohere import v1_meta
from sglang_cohere.chat.apis.common import Json, Strict
from sglang_cohere.host.chat.endpoints import json_response

# Clients look at the version to learn whether tools and thinking are there.
_OLLAMA_VERSION = "0.12.11"


class TokenizeRequest(Strict):
    text: str
    model: str | None = None


class ShowRequest(Strict):
    model: str | None = None
    name: str | None = None
    """The field's older name."""
    verbose: bool | None = None


def is_coheres_tokenize(body: bytes) -> bool:
    """SGLang's request to the same path has `prompt` or `messages`."""
    try:
        fields = json.loads(body) if b'"text"' in body else None
    except (RecursionError, ValueError):
        return False
    return isinstance(fields, dict) and "text" in fields and not {"prompt", "messages"} & {*fields}


async def tokenize(raw_request: Request) -> Response:
    text = TokenizeRequest.model_validate_json(await raw_request.body()).text
    tokenizer = _manager(raw_request).tokenizer

    def reply() -> Json:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        strings = tokenizer.batch_decode([[token] for token in tokens]) if tokens else []
        return {"tokens": tokens, "token_strings": strings, "meta": v1_meta()}

    return json_response(await asyncio.to_thread(reply))


async def list_models(raw_request: Request) -> Response:
    """OpenAI's clients read `data`, and Cohere's read `models`."""
    listing = (await http_server.available_models()).model_dump()
    cards = [_coheres_card(raw_request, card["id"]) for card in listing["data"]]
    wanted = raw_request.query_params.get("endpoint")
    models = [card for card in cards if wanted in (None, *card["endpoints"])]
    return json_response(listing | {"models": models})


async def get_model(model: str, raw_request: Request) -> Response:
    card = await http_server.retrieve_model(model)
    if not isinstance(card, Response):
        return json_response(card.model_dump() | _coheres_card(raw_request, model))
    # Cohere's client asks about the name that it chats with, which may be any.
    is_coheres = raw_request.headers.get("x-fern-sdk-name", "").startswith("cohere")
    return json_response(_coheres_card(raw_request, model)) if is_coheres else card


async def check_api_key() -> Json:
    """SGLang's middleware has refused a wrong key by now."""
    return {"valid": True}


async def ollama_version() -> Json:
    return {"version": _OLLAMA_VERSION}


async def ollama_running(raw_request: Request) -> Any:
    return raw_request.app.state.ollama_serving.get_tags()


async def ollama_show(raw_request: Request) -> Response:
    asked = ShowRequest.model_validate_json(await raw_request.body())
    manager = _manager(raw_request)
    name = asked.model or asked.name or manager.served_model_name
    shown = raw_request.app.state.ollama_serving.get_show(name).model_dump()
    shown["capabilities"] += manager.turn_maker.abilities()
    return json_response(shown)


def _coheres_card(raw_request: Request, name: str) -> Json:
    manager = _manager(raw_request)
    abilities = manager.turn_maker.abilities()
    return {
        "name": name,
        "endpoints": ["chat", "generate"],
        "default_endpoints": ["chat"],
        "finetuned": False,
        "is_deprecated": False,
        "context_length": manager.model_config.context_len,
        "features": ["reasoning" if one == "thinking" else one for one in abilities],
    }


def _manager(raw_request: Request) -> Any:
    return raw_request.app.state.openai_serving_chat.tokenizer_manager
