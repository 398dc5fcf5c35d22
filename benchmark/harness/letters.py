"""The logprobs of the four letters, from a server and from transformers."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor
from tqdm import tqdm

from sglang_cohere.evals.client import Client
from sglang_cohere.evals.mmlu.asking import ask_all, prediction_of
from sglang_cohere.evals.mmlu.files import LETTERS
from sglang_cohere.evals.mmlu.prompts import Item
from sglang_cohere.evals.reference import Reference


def saved_tokenizer(folder: Path) -> Tokenizer:
    """tokenizer.json as it stands. transformers' classes replace its pre-tokenizer."""
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def served_letter_logprobs(client: Client, tokenizer: Tokenizer, items: Sequence[Item]) -> Tensor:
    """[question, letter]. The server gets text, so its tokenising is compared too."""
    ids = letter_ids(tokenizer)
    replies = ask_all(client, items, parallel=16, return_logprob=True, token_ids_logprob=ids)
    rows = [reply["meta_info"]["output_token_ids_logprobs"][0] for reply in replies]
    return torch.tensor([[logprob for logprob, *_ in row] for row in rows])


def reference_letter_logprobs(
    reference: Reference, tokenizer: Tokenizer, items: Sequence[Item]
) -> Tensor:
    ids = letter_ids(tokenizer)
    return torch.stack([row[ids] for row in _next_logprobs(reference, tokenizer, items)])


def reference_predictions(
    reference: Reference, tokenizer: Tokenizer, items: Sequence[Item]
) -> list[str]:
    """transformers' answers by the MMLU script's rule: one greedy token of the vocabulary."""
    tokens = (int(row.argmax()) for row in _next_logprobs(reference, tokenizer, items))
    return [prediction_of({"text": tokenizer.decode([token])}) for token in tokens]


def _next_logprobs(
    reference: Reference, tokenizer: Tokenizer, items: Sequence[Item]
) -> Iterable[Tensor]:
    subjects = itertools.groupby(items, key=lambda item: item.subject)
    logprobs = itertools.chain.from_iterable(
        reference.next_logprobs([tokenizer.encode(item.prompt).ids for item in group])
        for _, group in subjects
    )
    return tqdm(logprobs, total=len(items), mininterval=1)


def letter_ids(tokenizer: Tokenizer) -> list[int]:
    """The token that follows `Answer:` in an example, for each letter."""
    return [tokenizer.encode(f"Answer: {letter}").ids[-1] for letter in LETTERS]
