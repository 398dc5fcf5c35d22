"""Keeps each answer as it arrives, so that an interrupted run can resume."""

import contextlib
import hashlib
import importlib.metadata
import json
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sglang_cohere.evals.mmlu.prompts import Item
from sglang_cohere.weights.cache import cache_folder, make_private_folder

# A server that differs in one of these may answer otherwise.
_SETTINGS = (
    "attention_backend",
    "device",
    "dtype",
    "json_model_override_args",
    "kv_cache_dtype",
    "load_format",
    "model_impl",
    "model_path",
    "quantization",
    "revision",
    "tokenizer_path",
    "url",
    "version",
    "weight_version",
)


class Journal:
    """One file for each set of questions and server settings."""

    def __init__(self, server: Mapping[str, Any], items: Sequence[Item], restart: bool) -> None:
        run = [[server.get(key) for key in _SETTINGS], [item.prompt for item in items]]
        key = json.dumps([importlib.metadata.version("sglang-cohere"), *run])
        self._file = cache_folder() / "mmlu-runs" / hashlib.sha256(key.encode()).hexdigest()[:16]
        make_private_folder(self._file.parent)
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._earlier_seconds = 0.0
        self.replies: dict[int, Any] = {}
        if restart:
            self.discard()
        self._file.touch(mode=0o600)
        for line in self._file.read_bytes().split(b"\n"):
            with contextlib.suppress(ValueError):  # A killed run may leave half a line.
                index, self.replies[index], self._earlier_seconds = json.loads(line)

    @property
    def seconds(self) -> float:
        """The time of the whole run, its interrupted parts included."""
        return self._earlier_seconds + time.monotonic() - self._started

    def add(self, index: int, reply: Any) -> None:
        with self._lock, self._file.open("a") as file:
            file.write("\n" + json.dumps([index, reply, self.seconds]))
            self.replies[index] = reply

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)
