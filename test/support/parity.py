"""Compares a server's logprobs with transformers'."""

import random

import torch

FLOAT32_LARGEST_ERROR = 1e-3
BFLOAT16_MEAN_ERROR = 0.04
# Rounding moves each matrix's results by 0.9% in int8 and 9% in int4, and the likeliest tokens'
# logits are about 5.
INT8_MEAN_ERROR, INT4_MEAN_ERROR = 0.045, 0.45
INT5_MEAN_ERROR = INT4_MEAN_ERROR / 2
_TOP_TOKENS = 5


def prompt(length, seed=0):
    generator = random.Random(f"{seed} {length}")
    return [generator.randrange(3, 300) for _ in range(length)]


def ask(server, prompts, new_tokens=20, prompt_logprobs=False, **fields):
    """One batch. Asking for the prompt's logprobs also keeps it from the prefix cache."""
    replies = server.generate(
        prompts,
        new_tokens,
        return_logprob=True,
        top_logprobs_num=_TOP_TOKENS,
        logprob_start_len=0 if prompt_logprobs else -1,
        **fields,
    )
    return [
        {**reply["meta_info"], "prompt": ids} for ids, reply in zip(prompts, replies, strict=True)
    ]


def errors(reference, replies):
    """The error of every logprob that the server reported."""
    found = []
    for reply in replies:
        tokens = reply["prompt"] + [token for _, token, _ in reply["output_token_logprobs"]]
        expected = reference.logprobs(tokens[:-1])
        rows = [row for row in reply.get("input_top_logprobs") or [] if row]
        rows += reply["output_top_logprobs"]
        for row, truth in zip(rows, expected[-len(rows) :], strict=True):
            found += [abs(logprob - truth[token].item()) for logprob, token, _ in row]
    return torch.tensor(found)


def assert_parity(served, replies, reference=None):
    found = errors(reference or served.reference, replies)
    print(f"{len(found)} logprobs: largest error {found.max():.2g}, mean {found.mean():.2g}")
    if served.dtype == "float32":
        assert found.max() <= FLOAT32_LARGEST_ERROR
    else:
        assert found.mean() < BFLOAT16_MEAN_ERROR


def assert_matches(served):
    prompts = [prompt(n) for n in (2, 40, 130)]
    assert_parity(served, ask(served.server, prompts, prompt_logprobs=True))
    assert_parity(served, ask(served.server, [[*prompts[-1], 5, 6]]))
