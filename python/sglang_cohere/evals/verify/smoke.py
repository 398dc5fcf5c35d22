"""Six quick checks that the routes answer."""

import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.verify.report import Check
from sglang_cohere.evals.verify.target import Target

_TOKENS = 8
_AT_ONCE = 8
# A batch rounds otherwise than a lone request. Another request's answer differs by far more.
_MAX_DRIFT = 0.25
_GREEDY = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}
_MESSAGES = [{"role": "user", "content": "Hello"}]


class _WrongReplyError(ValueError):
    pass


def smoke_checks(target: Target) -> list[Check]:
    probes: dict[str, Callable[[Target], str]] = {
        "health": _health,
        "model list": _models,
        "completion": _completion,
        "chat": _chat,
        "stream": _stream,
        "concurrent requests": _concurrent,
    }
    checks = []
    for name, probe in probes.items():
        try:
            checks.append(Check(name, "passed", probe(target)))
        except (RequestError, LookupError, TypeError, ValueError) as error:
            cause = "the checkpoint has no chat template" if "template" in str(error) else None
            checks.append(Check(name, "failed", f"{error}", cause))
    return checks


def _health(target: Target) -> str:
    target.client.text("/health")
    return ""


def _models(target: Target) -> str:
    names = [model["id"] for model in target.client.get("/v1/models")["data"]]
    _require(target.name in names, f"{target.name} is not among {names}")
    return ""


def _completion(target: Target) -> str:
    body = {"model": target.name, "prompt": "The sky is", **_GREEDY}
    reply = target.client.post("/v1/completions", body)
    return _whole(reply["choices"][0]["text"], reply["usage"])


def _chat(target: Target) -> str:
    body = {"model": target.name, "messages": _MESSAGES, **_GREEDY}
    reply = target.client.post("/v1/chat/completions", body)
    return _whole(_text_of(reply["choices"][0]["message"]), reply["usage"])


def _stream(target: Target) -> str:
    body = {"model": target.name, "messages": _MESSAGES, "stream": True, **_GREEDY}
    body["stream_options"] = {"include_usage": True}
    lines = target.client.text("/v1/chat/completions", body).split("\n")
    *events, last = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    _require(last == "[DONE]", "the stream has no end")
    chunks = [json.loads(event) for event in events]
    text = "".join(_text_of(choice["delta"]) for chunk in chunks for choice in chunk["choices"])
    return _whole(text, chunks[-1]["usage"])


def _concurrent(target: Target) -> str:
    generator = random.Random()
    prompts = [target.filler(12 + 3 * index, generator) for index in range(_AT_ONCE)]

    def best_logprob(prompt: list[int]) -> float:
        reply = target.client.generate(prompt, 2, return_logprob=True)
        return reply["meta_info"]["output_token_logprobs"][0][0]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        together = list(pool.map(best_logprob, prompts))
    pairs = zip(together, map(best_logprob, prompts), strict=True)
    drift = sum(abs(first - second) for first, second in pairs) / _AT_ONCE
    detail = f"{_AT_ONCE} at once differ by {drift:.2g} from each alone"
    _require(drift <= _MAX_DRIFT, detail)
    return detail


def _text_of(message: dict[str, Any]) -> str:
    return (message.get("reasoning_content") or "") + (message.get("content") or "")


def _whole(text: str, usage: dict[str, int]) -> str:
    tokens = usage["completion_tokens"]
    _require(tokens == _TOKENS and bool(text), f"{tokens} of {_TOKENS} tokens came back: {text!r}")
    return repr(text[:40])


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise _WrongReplyError(problem)
