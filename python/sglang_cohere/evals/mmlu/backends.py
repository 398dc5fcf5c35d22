"""The server under test, reached through SGLang's own API or through OpenAI's."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from sglang_cohere.evals.client import Client, RequestError

BACKENDS = ("srt", "openai")


class CompletionsClient(Client):
    """Asks `/v1/completions`, and answers in the shape of SGLang's `/generate`."""

    def __init__(self, url: str, api_key: str | None, model: str) -> None:
        super().__init__(url, api_key)
        self._model = model

    def generate(self, prompt: Any, new_tokens: int, **fields: Any) -> Any:
        body = {"model": self._model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
        reply = self.post("/completions", body | fields)
        choice = (reply.get("choices") or [{}])[0]
        if not isinstance(choice.get("text"), str) or choice.get("finish_reason") == "abort":
            raise RequestError(f"{self.url}/completions gave no completion: {reply!r:.500}")
        usage = reply.get("usage") or {}
        counts = {
            "prompt_tokens": usage.get("prompt_tokens"),
            "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        }
        return {"text": choice["text"], "meta_info": counts, "logprobs": choice.get("logprobs")}

    def best_logprob(self, prompt: str) -> float | None:
        try:
            logprobs = self.generate(prompt, 1, logprobs=1)["logprobs"]
        except RequestError as error:
            if error.status is None:
                raise
            return None  # If more than logprobs is wrong, the first question fails too.
        match logprobs:
            # The second shape is llama.cpp's.
            case {"token_logprobs": [logprob, *_]} | {"content": [{"logprob": logprob}, *_]}:
                return logprob
        return None


@dataclass(frozen=True)
class Backend:
    name: str
    client: Client
    settings: Mapping[str, Any]
    """What the server tells of itself, under the keys of SGLang's `/server_info`."""
    gpus: int | None


def connect(url: str, api_key: str | None, name: str | None, model: str | None) -> Backend:
    """With no `name`, a URL that ends in /v1 or lacks SGLang's routes is taken for OpenAI's."""
    url = url.rstrip("/")
    root = url.removesuffix("/v1")
    try:
        if name == "srt" or (name is None and url == root):
            client = Client(root, api_key)
            settings = _get_if_there(client, "/server_info")
            if settings and "model_path" in settings:
                ranks = settings["tp_size"] * settings["pp_size"] * settings["dp_size"]
                return Backend("srt", client, settings, 0 if settings["device"] == "cpu" else ranks)
            if name:
                raise RequestError(f"{root} is not an SGLang server. Use --backend openai.")
        url = f"{root}/v1"
        served = _served_model(Client(url, api_key), model)
    except RequestError as error:
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = "Check --api-key." if api_key else "Pass its key with --api-key."
            raise RequestError(f"{error} {advice}", error.status) from None
        raise
    settings = {"model_path": served, "url": url}
    return Backend("openai", CompletionsClient(url, api_key, served), settings, None)


def _served_model(client: Client, wanted: str | None) -> str:
    """The id that requests must name. Beside a single model, `wanted` may be only a label."""
    listing = _get_if_there(client, "/models") or {}
    ids = [model["id"] for model in listing.get("data") or ()]
    if wanted and (wanted in ids or not ids):
        return wanted
    if len(ids) != 1:
        raise ValueError(
            f"{client.url} lists {', '.join(ids) or 'no model'}. Choose one with --model."
        )
    return ids[0]


def _get_if_there(client: Client, route: str) -> Any:
    try:
        return client.get(route)
    except RequestError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None
