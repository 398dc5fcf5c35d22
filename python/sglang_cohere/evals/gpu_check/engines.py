"""The whole servers that are compared, all timed through OpenAI's completions route."""

import time

from sglang_cohere.evals.client import Client
from sglang_cohere.evals.loads import Prompts
from sglang_cohere.evals.server import Server

OURS = "sglang-cohere"
STOCK = "SGLang's own class"
# The goal, as a multiple of the speed of SGLang's own class.
MIN_SPEED = 1.15


class OpenAiEngine:
    """Times a server. Its prefix cache is never flushed, so each round needs new prompts."""

    def __init__(self, server: Server) -> None:
        self.pid = server.pid
        self._client = Client(server.url)
        self._model = self._client.get("/v1/models")["data"][0]["id"]

    def settings(self) -> str:
        return self._model

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        prefill = self._seconds(prompts, 1)
        first_token = min(self._seconds(prompts, 1) for _ in range(2))
        return prefill, self._seconds(prompts, 1 + steps) - first_token

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        first, *others = (prefix + question for question in questions)
        return self._seconds([first], 1) + self._seconds(others, 1)

    def _seconds(self, prompts: Prompts, new_tokens: int) -> float:
        body = {"model": self._model, "prompt": prompts, "max_tokens": new_tokens}
        started = time.perf_counter()
        reply = self._client.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        if (tokens := reply["usage"]["completion_tokens"]) != new_tokens * len(prompts):
            raise RuntimeError(f"The server returned {tokens} tokens for {len(prompts)} prompts.")
        return time.perf_counter() - started
