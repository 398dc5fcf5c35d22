"""A small client for SGLang's HTTP API."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import requests

_CONNECT_SECONDS = 10
# A long prompt behind a full queue takes this long on a small CPU.
_REPLY_SECONDS = 3600


class RequestError(RuntimeError):
    """The server gave no answer, which is not the same as a wrong one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def get(self, route: str) -> Any:
        return self._send("GET", route, None).json()

    def post(self, route: str, body: dict[str, Any]) -> Any:
        return self._send("POST", route, body).json()

    def text(self, route: str, body: dict[str, Any] | None = None) -> str:
        """Asks a route that does not answer in JSON."""
        return self._send("GET" if body is None else "POST", route, body).content.decode()

    @contextlib.contextmanager
    def lines(self, route: str, body: dict[str, Any]) -> Iterator[Iterator[Any]]:
        """The events of a stream of JSON lines. Leaving early ends the request."""
        with self._send("POST", route, body, stream=True) as response:
            try:
                yield map(json.loads, filter(None, response.iter_lines(chunk_size=None)))
            except requests.RequestException as error:
                raise RequestError(f"The reply from {response.url} broke off.") from error

    def generate(self, prompt: Any, new_tokens: int, **fields: Any) -> Any:
        """Greedy tokens for a text, a list of token ids, or a list of such lists."""
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            **fields,
        }
        replies = self.post("/generate", body)
        for reply in replies if isinstance(replies, list) else [replies]:
            reason = reply["meta_info"]["finish_reason"]
            if reason["type"] == "abort":
                raise RequestError(f"The server aborted a request: {reason.get('message')}")
        return replies

    def best_logprob(self, prompt: str) -> float | None:
        """The logprob of the likeliest next token. None is for a server that gives no logprobs."""
        reply = self.generate(prompt, 1, return_logprob=True)
        return reply["meta_info"]["output_token_logprobs"][0][0]

    def memory_usage(self) -> dict[str, Any]:
        return memory_usage_in(self.get("/server_info"))

    def flush_cache(self) -> None:
        self._send("POST", "/flush_cache?timeout=60", None)

    def _send(
        self, method: str, route: str, body: dict[str, Any] | None, stream: bool = False
    ) -> requests.Response:
        headers = self._headers | ({"Accept": "application/json"} if stream else {})
        url = self.url + route
        timeout = (_CONNECT_SECONDS, _REPLY_SECONDS)
        try:
            response = requests.request(
                method, url, json=body, headers=headers, timeout=timeout, stream=stream
            )
        except requests.RequestException as error:
            raise RequestError(
                f"No answer from {url} ({type(error).__name__}). Is the server running?"
            ) from error
        if not response.ok:
            status = response.status_code
            raise RequestError(f"{url} answered {status}: {response.text[:500]}", status)
        return response


def memory_usage_in(server_info: dict[str, Any]) -> dict[str, Any]:
    """What the first scheduler holds: `kvcache` in GiB, and each pool's capacity in tokens."""
    return server_info["internal_states"][0]["memory_usage"]
