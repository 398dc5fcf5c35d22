"""The server under test, and prompts of a given length for it."""

import json
import random
from typing import Any

from sglang_cohere.evals.client import Client

_WORDS = (
    ("The baker", "A sailor", "My neighbour", "The old teacher", "A quiet child", "The farmer"),
    ("walked past", "painted", "talked about", "looked for", "dreamed of", "wrote about"),
    ("the harbour", "a green hill", "the market", "an empty road", "the river", "a stone bridge"),
    ("at dawn.", "in the rain.", "last spring.", "after lunch.", "with a friend.", "once again."),
)
_SHOWN = ("model_path", "version", "device", "attention_backend", "tp_size", "pp_size", "dp_size")
_SHOWN_TOO = ("dtype", "quantization", "kv_cache_dtype", "speculative_algorithm")


class Target:
    def __init__(self, client: Client, **fields: Any) -> None:
        """`fields` go with each request for logprobs, as an adapter's name does."""
        self.fields = fields
        self.client = client
        self.settings = client.get("/server_info")
        self.name: str = self.settings["served_model_name"]
        self.longest_prompt: int = self.settings["max_req_input_len"] - 1

    @property
    def overrides(self) -> dict[str, Any]:
        return json.loads(self.settings.get("json_model_override_args") or "{}")

    def describe(self) -> dict[str, Any]:
        return {key: self.settings.get(key) for key in (*_SHOWN, *_SHOWN_TOO)}

    def tokenize(self, text: str, first: bool = False) -> list[int]:
        """The `first` text of a prompt gets the BOS."""
        body = {"model": self.name, "prompt": text, "add_special_tokens": first}
        return self.client.post("/tokenize", body)["tokens"]

    def filler(self, length: int, generator: random.Random, first: bool = True) -> list[int]:
        """Plain sentences, because a trained model's logprobs of random tokens are unsteady."""
        tokens: list[int] = []
        while len(tokens) < length:
            # Each sentence is eight tokens or more, and a request stays within the context.
            count = min((length - len(tokens)) // 8 + 1, max(self.longest_prompt // 64, 1))
            text = " ".join(generator.choice(words) for _ in range(count) for words in _WORDS)
            tokens += self.tokenize(f" {text}" if tokens else text, first and not tokens)
        return tokens[:length]
