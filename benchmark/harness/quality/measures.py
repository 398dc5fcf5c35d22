"""Each engine's predictions, and how far they are from the reference's."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from harness.letters import letter_ids, reference_letter_logprobs, served_letter_logprobs
from harness.peers.llama import LlamaEngine
from harness.quality.material import Material
from sglang_cohere.evals.client import Client
from sglang_cohere.evals.reference import Reference

# A server returns only its likeliest tokens, so the others are taken together, for all engines.
TOP_TOKENS = 64
_LLAMA_KV_TOKENS = 4096


@dataclass(frozen=True)
class Predictions:
    top: list[tuple[Tensor, Tensor]]
    """For each passage, the logprobs and ids of the likeliest tokens at each position."""
    letters: Tensor
    """[question, letter] logprobs."""


def served_predictions(client: Client, material: Material) -> Predictions:
    top = served_top(client, material)
    return Predictions(top, served_letter_logprobs(client, material.tokenizer, material.items))


def served_top(client: Client, material: Material) -> list[tuple[Tensor, Tensor]]:
    top = []
    for passage in material.passages:
        fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_TOKENS}
        rows = client.generate(passage, 1, **fields)["meta_info"]["input_top_logprobs"][1:]
        table = torch.tensor([[entry[:2] for entry in row] for row in rows], dtype=torch.float64)
        top.append((table[..., 0], table[..., 1].long()))
    return top


def llama_predictions(file: Path, material: Material) -> Predictions:
    engine = LlamaEngine(str(file), torch.get_num_threads(), _LLAMA_KV_TOKENS)
    rows = (torch.from_numpy(engine.logits(passage[:-1])) for passage in material.passages)
    top = [
        (best.values, best.indices) for best in (r.log_softmax(1).topk(TOP_TOKENS) for r in rows)
    ]
    logits = [torch.from_numpy(engine.logits_after(*subject)) for subject in material.subjects()]
    return Predictions(top, torch.cat(logits).log_softmax(1)[:, letter_ids(material.tokenizer)])


def reference_predictions(reference: Reference, material: Material) -> Predictions:
    rows = (reference.logprobs(passage[:-1]).topk(TOP_TOKENS) for passage in material.passages)
    top = [(best.values, best.indices) for best in rows]
    return Predictions(
        top, reference_letter_logprobs(reference, material.tokenizer, material.items)
    )


def divergences(truth: Tensor, logprobs: Tensor, ids: Tensor) -> Tensor:
    """KL(truth, prediction) at each position, over the given tokens and all others as one."""

    def with_rest(chosen: Tensor) -> Tensor:
        rest = (1 - chosen.double().exp().sum(1, keepdim=True)).clamp(min=1e-6)
        return torch.cat([chosen.double(), rest.log()], dim=1)

    p = with_rest(truth.gather(1, ids))
    q = with_rest(logprobs)
    return (p.exp() * (p - q)).sum(1)
