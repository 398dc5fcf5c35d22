"""The requests of a soak, and what became of them."""

import collections
import random
import string
import threading
import time
from typing import Any

import requests

from harness.soak.model import ADAPTERS, CONTEXT, WINDOW, SoakModel
from sglang_cohere.evals.pictures import data_url, picture

POOL_TOKENS = 1200
MAX_ERROR = 1e-3
# Far longer than a full queue takes to drain.
_HANG_SECONDS = 180
_PHASE_SECONDS = 15
_KINDS = {"text": 50, "shared prefix": 20, "image": 12, "dropped": 8, "bad": 10}
_BAD: tuple[dict[str, Any], ...] = (
    {"input_ids": []},
    {"input_ids": [5, -1]},
    {"input_ids": [5, 10**6]},
    {"input_ids": [5] * CONTEXT},
    # This prompt fits the context, but never the pool.
    {"input_ids": [5] * (CONTEXT - 200)},
    {"input_embeds": [[0.5]]},
    {"text": "a", "lora_path": "absent"},
    {"text": "<|IMG_PATCH|>", "image_data": data_url(b"not an image")},
    {"text": "a", "sampling_params": {"logit_bias": {"-1": 1}}},
)


class Traffic:
    """Short and long requests take turns, so that each kind of layer gets to fill the memory."""

    def __init__(self, url: str, model: SoakModel, checked_share: float) -> None:
        self._url = f"{url}/generate"
        self._model = model
        self._checked_share = checked_share
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._seen: set[tuple[str | None, str]] = set()
        self.counts: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []
        self.largest_error = 0.0

    def send_until(self, stop: threading.Event, seed: int) -> None:
        """One client. The first fault stops all of them."""
        generator = random.Random(seed)
        while not stop.is_set():
            (kind,) = generator.choices(list(_KINDS), list(_KINDS.values()))
            try:
                self._send(kind, generator)
            except Exception as error:  # Whatever it is, the report must show it.
                self.faults.append(f"{kind}: {type(error).__name__}: {error}")
                stop.set()
            self._count("requests", kind)

    def _send(self, kind: str, generator: random.Random) -> None:
        if kind == "bad":
            if (reply := self._post(generator.choice(_BAD))).status_code != 400:
                raise RuntimeError(f"answered {reply.status_code}: {reply.text[:200]}")
            return
        text, images = self._prompt(kind, generator)
        adapter = generator.choice([None, None, None, *ADAPTERS])
        with self._lock:
            # What the first such prompt finds in the cache, an earlier server has left on disk.
            is_long_and_shared = kind == "shared prefix" and len(text) > WINDOW
            is_first = is_long_and_shared and (adapter, text[:8]) not in self._seen
            self._seen |= {(adapter, text[:8])} if is_first else set()
        # SGLang reserves all of a reply that ignores the end token, and then never retracts.
        sampling = {"temperature": 0, "max_new_tokens": generator.choice([1, 8, 30, 60])}
        body: dict[str, Any] = {"text": text, "sampling_params": sampling, "lora_path": adapter}
        body |= {"image_data": list(map(data_url, images)) or None, "return_logprob": True}
        with self._post({**body, "stream": kind == "dropped"}) as reply:
            if not reply.ok:
                raise RuntimeError(f"answered {reply.status_code}: {reply.text[:200]}")
            if kind == "dropped":
                next(reply.iter_lines())
                return
            meta = reply.json()["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise RuntimeError(f"aborted: {meta['finish_reason']}")
        traits = {"adapter": adapter, "prefix hit": meta["cached_tokens"] > 1}
        traits["retracted"] = meta["num_retractions"]
        traits["restored"] = is_first and meta["cached_tokens"] > WINDOW and not traits["retracted"]
        self._count(*filter(traits.get, traits))
        has_blocks = meta["cached_tokens"] > WINDOW
        if traits["retracted"] or has_blocks or generator.random() < self._checked_share:
            self._check(self._model.largest_error(text, images, adapter, meta))

    def _check(self, error: float) -> None:
        self._count("checked")
        with self._lock:
            self.largest_error = max(self.largest_error, error)
        if not error <= MAX_ERROR:
            raise RuntimeError(f"a logprob is off by {error:.2g}")

    def _prompt(self, kind: str, generator: random.Random) -> tuple[str, list[Any]]:
        is_long = (time.monotonic() - self._started) // _PHASE_SECONDS % 2
        length = generator.randint(4 * WINDOW, 10 * WINDOW) if is_long else generator.randint(1, 30)
        if kind == "shared prefix":
            start = _letters(random.Random(generator.randrange(4)), length)
            return start + _letters(generator, 5), []
        count = generator.randint(1, 2) if kind == "image" else 0
        # Some images come again, and most are new.
        seeds = [generator.randrange(generator.choice([4, 10**9])) for _ in range(count)]
        images = [picture(30 + 30 * (seed % 2), 30, seed) for seed in seeds]
        return self._model.processor.image_token * count + _letters(generator, length), images

    def _post(self, body: dict[str, Any]) -> requests.Response:
        stream = bool(body.get("stream"))
        return requests.post(self._url, json=body, stream=stream, timeout=_HANG_SECONDS)

    def _count(self, *names: str) -> None:
        with self._lock:
            self.counts.update(names)


def _letters(generator: random.Random, count: int) -> str:
    return "".join(generator.choices(string.ascii_letters, k=count))
