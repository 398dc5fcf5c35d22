"""Extends requests' chains with a draft model: a smaller Cohere model, or an EAGLE head."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.runtime_context import get_parallel, get_spec
from torch import Tensor

from sglang_cohere.host.cpu.drafting.chain import Chain
from sglang_cohere.host.cpu.drafting.lanes import Feed, Lanes
from sglang_cohere.host.cpu.drafting.policy import AdaptiveLength, FixedLength
from sglang_cohere.host.cpu.drafting.runner import DraftRunner
from sglang_cohere.host.cpu.drafting.target_states import TargetStates

# A larger batch keeps a CPU's multipliers busy without drafts.
_LANES = 8
_LANE_TOKENS = 2048
# A chain with this many free drafts needs none from the model.
_ENOUGH_DRAFTS = 3


@dataclass
class _Attempt:
    chain: Chain
    feed: Feed
    states: Tensor | None
    chance: float = 1
    drafts: list[int] = field(default_factory=list)


class Drafter:
    def __init__(self, server_args: Any, target: Any) -> None:
        flags = get_spec()
        capacity = flags.speculative_draft_window_size or _LANE_TOKENS
        self._runner = DraftRunner(server_args, target, _LANES, capacity)
        self._max_drafts = flags.speculative_num_steps
        if self._runner.capacity < (least := self._max_drafts + 4):
            raise ValueError(f"--speculative-draft-window-size must be at least {least}.")
        # A number of steps from the user fixes the draft's length, as it does on a GPU.
        self._adapts = server_args.speculative_adaptive or not server_args.speculative_num_steps
        self._policy = AdaptiveLength() if self._adapts else FixedLength()
        self._states = None
        if self._runner.spec.is_eagle_head:
            self._states = TargetStates(target.model, self._runner.capacity)
        self._rounds: list[tuple[int, float]] = []
        self.forget()

    def forget(self) -> None:
        self._lanes = Lanes(_LANES, self._runner.capacity, self._max_drafts, not self._states)
        self._runner.release_cache()

    def draft(self, chains: Sequence[Chain]) -> None:
        self._rounds = []
        wanting = [
            chain for chain in chains if len(chain.drafts) < min(chain.limit, _ENOUGH_DRAFTS)
        ]
        if not wanting or len(chains) > _LANES:
            return
        running = {chain.req.rid for chain in chains}
        feeds = [self._feed_for(chain, running) for chain in wanting]
        rows = sum(len(chain.inputs) for chain in chains) - sum(len(c.drafts) for c in wanting)
        sizes = [len(feed.tokens) for feed in feeds]
        if not self._policy.starts(len(chains), rows, sizes, max(c.tokens_left for c in wanting)):
            return
        attempts = [
            _Attempt(
                chain,
                feed,
                self._states.last(chain.req, len(feed.tokens)) if self._states else None,
            )
            for chain, feed in zip(wanting, feeds, strict=True)
        ]
        going = attempts
        while going:
            going = self._draft_once(going, rows + sum(len(one.drafts) for one in attempts))
        for attempt in attempts:
            attempt.chain.grammar.rewind()
            attempt.chain.drafts = attempt.drafts or attempt.chain.drafts

    def note_prompts(self, reqs: Sequence[Any], ends: list[int], counts: Sequence[int]) -> None:
        if self._states:
            starts = [end - count for end, count in zip(ends, counts, strict=True)]
            self._states.note(zip(reqs, starts, counts, counts, strict=True))

    def note_step(self, chains: Sequence[Chain], starts: list[int], seconds: float) -> None:
        if self._states:
            self._states.note(
                (chain.req, start, len(chain.inputs), 1 + chain.accepted)
                for chain, start in zip(chains, starts, strict=True)
            )
        rounds = self._rounds
        if self._adapts and get_parallel().tp_size > 1:  # All ranks must decide alike.
            seconds, rounds = get_parallel().tp_group.broadcast_object((seconds, rounds))
        rows = sum(len(chain.inputs) for chain in chains)
        outcomes = [(c.confidences, min(c.accepted, len(c.confidences))) for c in chains]
        self._policy.note(rows, seconds, rounds, outcomes)

    def _feed_for(self, chain: Chain, running: set[str]) -> Feed:
        oldest = (
            max(len(chain.tokens) - 1 - self._states.count(chain.req), 0) if self._states else 0
        )
        return self._lanes.feed_for(chain.req.rid, chain.tokens, running, oldest)

    def _draft_once(self, going: list[_Attempt], rows: int) -> list[_Attempt]:
        """Adds a draft to each attempt that deserves it. Returns those that go on."""
        started = time.perf_counter()
        states = [one.states for one in going if one.states is not None]
        logits, finals = self._runner.run([one.feed for one in going], states)
        for one, row in zip(going, logits, strict=True):
            one.chain.grammar.mask(row)
        confidences, tokens = logits.softmax(1).nan_to_num().max(1)
        fed = sum(len(one.feed.tokens) for one in going)
        self._rounds.append((fed, time.perf_counter() - started))

        further = []
        results = zip(going, tokens.tolist(), confidences.tolist(), finals.split(1), strict=True)
        for one, token, confidence, final in results:
            lane, start, read = one.feed
            # An EAGLE head's keys count only where it has read the model's own state.
            if not (self._states and one.drafts):
                lane.tokens += read
            one.chance *= self._policy.chance(confidence)
            if self._policy.keeps(one.chance, rows) and one.chain.grammar.advance(token):
                rows += 1
                one.drafts.append(token)
                one.chain.confidences.append(confidence)
                one.feed = Feed(lane, start + len(read), [token])
                one.states = final if self._states else None
                if len(one.drafts) < min(one.chain.limit, self._max_drafts):
                    further.append(one)
        chances = [one.chance for one in further]
        return further if further and self._policy.continues(chances, rows) else []
