"""Starts each server as its user would, and times one streamed request at the client."""

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

import requests
import torch

from sglang_cohere.evals.server import Server, serve_command

_LLAMA_IS_READY = "model loaded"
# llama.cpp's default filter, so that no server has to sort the whole vocabulary.
_SAMPLING = {"temperature": 1, "top_k": 40, "ignore_eos": True}


class Speeds(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


def llama_server(
    program: Path, file: Path, context: int, *flags: str
) -> contextlib.AbstractContextManager[Server]:
    command = [program, "-m", file, "-t", torch.get_num_threads(), "-c", context, "-np", 1, *flags]
    return serve_command(list(map(str, command)), _LLAMA_IS_READY)


def time_request(server: Server, prompt: list[int], steps: int) -> Speeds:
    """The first piece of text ends the prefill, and the rest are that many decode steps."""
    body = {"model": "any", "prompt": prompt, "max_tokens": 1 + steps, "stream": True, **_SAMPLING}
    started = time.perf_counter()
    arrivals = []
    with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                choices = json.loads(line.removeprefix(b"data: ")).get("choices")
                if choices and choices[0].get("text"):
                    arrivals.append(time.perf_counter())
    # A byte that is half a character waits for the next token, which is rare.
    if not 0.9 * steps < len(arrivals) <= 1 + steps:
        raise RuntimeError(f"The server streamed {len(arrivals)} pieces for {1 + steps} tokens.")
    return Speeds(len(prompt) / (arrivals[0] - started), steps / (arrivals[-1] - arrivals[0]))
