"""How KV memory is divided between the global layers' pool and the sliding layers' pool."""

import bisect
import math
from dataclasses import dataclass

# Of what one plain pool of equal bytes holds, the share that requests shorter than
# the window must still fit when the number of requests is unknown.
SHORT_REQUEST_SHARE = 0.9
# The tokens of a step with drafts on a CPU: SGLang's default for NGRAM, the last token included.
CHAIN_TOKENS = 12


@dataclass(frozen=True)
class SlidingNeeds:
    """What requests hold of the sliding pool, under SGLang's scheduler."""

    window: int
    chunk_tokens: int
    chunks_in_flight: int = 1
    page_size: int = 1
    eviction_interval: int = 128
    """The tokens between two trims of a request's window."""
    step_tokens: int = 1
    """The tokens that one decode step may add, which is more than one with drafts."""
    reserved_tokens: int = 0
    """What a decode server sets aside for each request's reply."""

    @property
    def lone_request_tokens(self) -> int:
        # The prefix cache pins whole nodes, which can reach two windows back. Beyond those
        # come prefill chunks, or the window of decoded tokens until it is next trimmed.
        return 2 * self.window + max(self._in_flight, self._decoding) + 4 * self.page_size

    def running_tokens(self, requests: int) -> int:
        # A step reserves its own slots and the next one's. Either end may fill only part of a page.
        each = self._decoding + 2 * self.step_tokens + 2 * (self.page_size - 1)
        each += self.reserved_tokens
        return requests * each + self._in_flight + self.page_size

    @property
    def _decoding(self) -> int:
        return self.window + self.eviction_interval + self.step_tokens - 1

    @property
    def _in_flight(self) -> int:
        return self.chunk_tokens * self.chunks_in_flight


def short_request_ratio(global_layers: int, sliding_layers: int) -> float:
    """Sliding slots per global slot that give short requests their share."""
    spare = global_layers + (1 - SHORT_REQUEST_SHARE) * sliding_layers
    return SHORT_REQUEST_SHARE * global_layers / spare


@dataclass(frozen=True)
class PoolPlan:
    global_token_bytes: int
    """What one token costs in all global layers together."""
    sliding_token_bytes: int
    needs: SlidingNeeds
    ratio: float
    """Sliding slots per global slot. Every stage of a pipeline must have the same."""
    requests: int | None = None
    """The limit on running requests, which takes the place of the ratio."""

    def sliding_tokens(self, global_tokens: int) -> int:
        needs = self.needs
        wanted = (
            needs.running_tokens(self.requests) if self.requests else global_tokens * self.ratio
        )
        pages = math.ceil(max(wanted, needs.lone_request_tokens) / needs.page_size)
        return min(global_tokens, pages * needs.page_size)

    def total_bytes(self, global_tokens: int) -> int:
        sliding_bytes = self.sliding_tokens(global_tokens) * self.sliding_token_bytes
        return global_tokens * self.global_token_bytes + sliding_bytes

    def global_tokens(self, budget_bytes: int) -> int:
        """The largest global pool that fits the budget beside its sliding pool."""
        sizes = range(0, max(budget_bytes, 0) // self.global_token_bytes + 1, self.needs.page_size)
        return sizes[max(bisect.bisect_right(sizes, budget_bytes, key=self.total_bytes) - 1, 0)]
