"""The routes with which Cohere's and Ollama's clients ask about a model and its tokens."""

import asyncio
import datetime
import hashlib
import math
from typing import Any

from fastapi import Request
from fastapi.responses import Response
from sglang.srt.entrypoints import http_server

from sglang_cohere.chat.apis.bodies import Json, Strict, fields_of
from sglang_cohere.chat.apis.cohere.shared import v1_meta
from sglang_cohere.chat.apis.openai import chat_request
from sglang_cohere.host.chat.endpoints import json_response, manager_of, parsed
from sglang_cohere.host.chat.submission import prompt_for
from sglang_cohere.host.launch.devices import on_our_cpu
from sglang_cohere.host.launch.memory_check import loaded_bytes
from sglang_cohere.host.launch.plan import LaunchPlan, plan_of
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import checkpoint_shapes

# Clients look at the version to learn whether tools and thinking are there.
_OLLAMA_VERSION = "0.12.11"
_STARTED = datetime.datetime.now(datetime.UTC)
# Ollama's own program shows a date this far off as "Forever".
_NEVER = _STARTED + datetime.timedelta(days=36500)


class TokenizeRequest(Strict):
    text: str
    model: str | None = None


async def tokenize(raw_request: Request) -> Response:
    text = TokenizeRequest.model_validate(fields_of(await raw_request.body())).text
    tokenizer = manager_of(raw_request).tokenizer

    def reply() -> Json:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        strings = tokenizer.batch_decode([[token] for token in tokens]) if tokens else []
        return {"tokens": tokens, "token_strings": strings, "meta": v1_meta()}

    return json_response(await asyncio.to_thread(reply))


async def tokenize_conversation(raw_request: Request) -> Response:
    manager = manager_of(raw_request)
    asked = await parsed(chat_request.TokenizeRequest, raw_request)
    tokens = (await prompt_for(manager, asked)).token_ids
    return json_response({"tokens": tokens, "count": len(tokens), **_context(manager)})


async def list_models(raw_request: Request) -> Response:
    """OpenAI's clients read `data`, and Cohere's read `models`."""
    listing = (await http_server.available_models()).model_dump()
    listing["data"] = [card | _context(manager_of(raw_request)) for card in listing["data"]]
    cards = [_coheres_card(raw_request, card["id"]) for card in listing["data"]]
    wanted = raw_request.query_params.get("endpoint")
    models = [card for card in cards if wanted in (None, *card["endpoints"])]
    return json_response(listing | {"models": models})


async def get_model(model: str, raw_request: Request) -> Response:
    card = await http_server.retrieve_model(model)
    if not isinstance(card, Response):
        return json_response(
            card.model_dump()
            | _context(manager_of(raw_request))
            | _coheres_card(raw_request, model)
        )
    # Cohere's client asks about the name that it chats with, which may be any.
    is_coheres = raw_request.headers.get("x-fern-sdk-name", "").startswith("cohere")
    return json_response(_coheres_card(raw_request, model)) if is_coheres else card


async def check_api_key() -> Json:
    """SGLang's middleware has refused a wrong key by now."""
    return {"valid": True}


async def ollama_version() -> Json:
    return {"version": _OLLAMA_VERSION}


async def ollama_models(raw_request: Request) -> Json:
    return {"models": [_ollamas_card(manager_of(raw_request))]}


async def ollama_running(raw_request: Request) -> Json:
    manager = manager_of(raw_request)
    card = _ollamas_card(manager)
    state = {"expires_at": _NEVER.isoformat(), "context_length": manager.max_req_len}
    return {"models": [card | state | {"size_vram": 0 if on_our_cpu() else card["size"]}]}


async def ollama_show(raw_request: Request) -> Response:
    """There is one model, under any name, so the request says nothing that matters."""
    manager = manager_of(raw_request)
    spec, card = _plan(manager).spec, _ollamas_card(manager)
    sizes = {
        "context_length": manager.max_req_len,
        "block_count": len(spec.layers),
        "embedding_length": spec.hidden_size,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
    }
    info = {"general.architecture": spec.model_type, "general.parameter_count": _parameters(spec)}
    return json_response(
        {
            "modified_at": card["modified_at"],
            "details": card["details"],
            "parameters": f"num_ctx {manager.max_req_len}",
            "model_info": info | {f"{spec.model_type}.{key}": n for key, n in sizes.items()},
            "capabilities": ["completion", *manager.turn_maker.abilities()],
        }
    )


def _ollamas_card(manager: Any) -> Json:
    config, name, plan = manager.model_config, manager.served_model_name, _plan(manager)
    stored = (plan.stored_quantization or {}).get("quant_method")
    count = _parameters(plan.spec)
    details = {
        "format": "gguf" if stored == "gguf" else "safetensors",
        "family": plan.spec.model_type,
        "families": [plan.spec.model_type],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        "quantization_level": (
            plan.rounding or stored or config.quantization or str(config.dtype).rpartition(".")[2]
        ),
    }
    return {
        "name": name,
        "model": name,
        "modified_at": _STARTED.isoformat(),
        "size": loaded_bytes(config, plan, on_our_cpu()),
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": details,
    }


def _plan(manager: Any) -> LaunchPlan:
    plan = plan_of(manager.model_config)
    assert plan
    return plan


def _parameters(spec: ModelSpec) -> int:
    return sum(map(math.prod, checkpoint_shapes(spec).values()))


def _context(manager: Any) -> Json:
    """What one request can use, which a small KV cache makes less than the model's context."""
    return {"max_model_len": manager.max_req_len}


def _coheres_card(raw_request: Request, name: str) -> Json:
    manager = manager_of(raw_request)
    abilities = manager.turn_maker.abilities()
    return {
        "name": name,
        "endpoints": ["chat", "generate"],
        "default_endpoints": ["chat"],
        "finetuned": False,
        "is_deprecated": False,
        "context_length": manager.max_req_len,
        "features": ["reasoning" if one == "thinking" else one for one in abilities],
    }
