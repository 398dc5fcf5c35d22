"""Times top-p sampling over 256,000 tokens, beside SGLang's. See docs/performance.md."""

import statistics
import time
from collections.abc import Callable

import torch
from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.sampling import draw_tokens

VOCABULARY = 256_000
TOP_P = 0.9
ROUNDS = 9


def compare(rows: int) -> str:
    probabilities = (3 * torch.randn(rows, VOCABULARY)).softmax(-1)
    limits = torch.full((rows,), VOCABULARY), torch.full((rows,), TOP_P), torch.zeros(rows)
    ways: list[Callable[[], object]] = [
        lambda: draw_tokens(active_library(), probabilities, *limits),
        lambda: top_k_top_p_min_p_sampling_from_probs_torch(
            probabilities, *limits, False, None, torch.zeros(rows)
        ),
    ]
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for way, taken in zip(ways, times, strict=True):
            started = time.perf_counter()
            way()
            taken.append(1000 * (time.perf_counter() - started))
    ours, theirs = map(statistics.median, times)
    return f"{rows} rows: {ours:.2f} ms against SGLang's {theirs:.1f} ms, {theirs / ours:.0f} times"


if __name__ == "__main__":
    print(compare(1), compare(16), sep="\n")
