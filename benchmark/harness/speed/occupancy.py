"""Counts the requests that a server holds at once."""

import json
import random

import requests

from sglang_cohere.evals.server import Server

_NEW_TOKENS = 16


def held_at_once(server: Server, length: int, count: int, seed: int) -> int:
    """The requests that had begun their reply when the first one ended, and were not retracted."""
    generator = random.Random(seed)
    prompts = [generator.choices(range(3, 300), k=length) for _ in range(count)]
    sampling = {"temperature": 0, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "stream": True}
    begun, retracted, has_ended = set(), set(), False
    with requests.post(f"{server.url}/generate", json=body, stream=True, timeout=3600) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith(b"data: {"):
                meta = json.loads(line.removeprefix(b"data: "))["meta_info"]
                if not has_ended:
                    begun.add(meta["id"])
                if meta["num_retractions"]:
                    retracted.add(meta["id"])
                has_ended |= bool(meta["finish_reason"])
    return len(begun - retracted)
