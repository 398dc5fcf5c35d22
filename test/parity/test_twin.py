"""Real language: the twin on our server against its source model in transformers."""

import re

import pytest
import torch

from harness.letters import (
    reference_letter_logprobs,
    saved_tokenizer,
    served_letter_logprobs,
)
from sglang_cohere.evals.mmlu.prompts import load_items, sample
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import serve
from sglang_cohere.evals.twin import DEFAULT_SOURCE
from support.parity import FLOAT32_LARGEST_ERROR


@pytest.fixture(scope="module")
def questions(twin, mmlu_folder):
    items = load_items(mmlu_folder)
    # transformers' own tokenizer class splits a digit after a blank line differently.
    digit_first = next(item for item in items if re.search(r"\n\n\d", item.prompt))
    return saved_tokenizer(twin), [*sample(items[:300], 11), digit_first]


@pytest.fixture(scope="module")
def truth(questions):
    return reference_letter_logprobs(Reference(DEFAULT_SOURCE), *questions)


def served(twin, questions, dtype):
    with serve(twin, "--dtype", dtype, "--max-total-tokens", 10000) as server:
        return served_letter_logprobs(server, *questions)


def test_letters_match_in_float32(twin, questions, truth):
    assert (served(twin, questions, "float32") - truth).abs().max() <= FLOAT32_LARGEST_ERROR


def test_letters_in_bfloat16_err_at_most_twice_as_much_as_transformers(twin, questions, truth):
    theirs = reference_letter_logprobs(Reference(DEFAULT_SOURCE, torch.bfloat16), *questions)
    ours = served(twin, questions, "bfloat16")
    assert (ours - truth).abs().mean() <= 2 * (theirs - truth).abs().mean()
