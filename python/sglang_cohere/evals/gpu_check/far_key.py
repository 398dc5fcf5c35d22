"""A model built to repeat what one early token says, asked 32k tokens later."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.evals.checkpoint import write_checkpoint
from sglang_cohere.evals.gpu_check import device
from sglang_cohere.evals.gpu_check.parity import DENSE
from sglang_cohere.evals.gpu_check.steps import Outcome
from sglang_cohere.evals.random_model import random_tensors, write_byte_tokenizer
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.verify.report import Check
from sglang_cohere.weights.names import EMBEDDING

_DISTANCE = 2**15
_REHEARSED_DISTANCE = 40
_FILLER = list(range(20, 27))
# Each of these tokens makes the model write the other one, for as long as it sees the first.
_ANSWERS = {10: 30, 11: 31}
_REPLY_TOKENS = 3
_FLAGS = ["--skip-server-warmup", "--max-running-requests", 2, "--cuda-graph-bs-prefill", 16]


def far_key(folder: Path, flags: list[str]) -> Outcome:
    distance = _REHEARSED_DISTANCE if device.is_rehearsal() else _DISTANCE
    config = {**DENSE, "max_position_embeddings": 2 * distance + 64}
    (model := folder / "model").mkdir()
    write_checkpoint(model, config, _tensors(config))
    write_byte_tokenizer(model, config["vocab_size"])
    prompts = [[*_FILLER, key, *(_FILLER * distance)[:distance]] for key in _ANSWERS]
    pool = ["--max-total-tokens", 4 * distance + 1024]
    with serve(model, *_FLAGS, *pool, *flags, start_seconds=None) as server:
        replies = [reply["output_ids"] for reply in server.generate(prompts, _REPLY_TOKENS)]
    expected = [[answer] * _REPLY_TOKENS for answer in _ANSWERS.values()]
    detail = f"{distance:,} tokens back: the replies are {replies}, and should be {expected}"
    return Outcome([Check.that("found", replies == expected, detail)])


def _tensors(config: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """All is zero but the global layer's first head, in which every token looks for the keys."""
    tensors = {name: torch.zeros_like(tensor) for name, tensor in random_tensors(config)}
    table = tensors[EMBEDDING]
    for token in (*_FILLER, *_ANSWERS, *_ANSWERS.values()):
        # These are orthogonal, and the norm only scales them.
        table[token, 2 * token : 2 * token + 2] = torch.tensor([1, -1])
    q, k, v, o = (tensors[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkvo")
    q[0] = table.sum(0)
    for row, (key, answer) in enumerate(_ANSWERS.items()):
        k[0] += table[key]
        v[row] = table[key]
        o[:, row] = table[answer]
    for name, tensor in tensors.items():
        yield name, tensor.fill_(1) if name.endswith("norm.weight") else tensor
