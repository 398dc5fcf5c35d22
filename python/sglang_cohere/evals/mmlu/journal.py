"""Keeps each answer as it arrives, so that an interrupted run can resume."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from typing import Any

from sglang_cohere.evals.mmlu.backends import Backend
from sglang_cohere.evals.mmlu.fingerprint import is_same_model, take_fingerprint
from sglang_cohere.evals.mmlu.prompts import Item
from sglang_cohere.weights.cache import make_private_folder, path_of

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
    """One file for each set of questions and server settings.

    Its first line is the fingerprint of the model that answered. Each further line is an answer.
    """

    def __init__(self, backend: Backend, items: Sequence[Item], restart: bool) -> None:
        settings = [backend.settings.get(key) for key in _SETTINGS]
        self._file = path_of("mmlu-runs", settings, [item.prompt for item in items])
        make_private_folder(self._file.parent)
        fingerprint = take_fingerprint(backend.client, items)
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._earlier_seconds = 0.0
        self.replies: dict[int, Any] = {}
        self._file.touch(mode=0o600)
        first, *answers = self._file.read_bytes().split(b"\n")
        with contextlib.suppress(ValueError):  # A new file has no fingerprint yet.
            if not restart and is_same_model(json.loads(first), fingerprint):
                self._load(answers)
        if not self.replies:
            self._file.write_text(json.dumps(fingerprint))
        self.has_dropped_answers = bool(answers) and not self.replies and not restart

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

    def _load(self, lines: Sequence[bytes]) -> None:
        for line in lines:
            with contextlib.suppress(ValueError):  # A killed run may leave half a line.
                index, self.replies[index], self._earlier_seconds = json.loads(line)
