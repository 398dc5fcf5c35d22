"""One request's drafts in one step."""

import copy
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.runtime_context import get_exec

from sglang_cohere.host.cpu.drafting.grammar import GrammarWalk
from sglang_cohere.host.cpu.drafting.ngram import guess_next


@dataclass
class Chain:
    req: Any
    tokens: list[int]
    """The request so far. The last token has no key yet."""
    limit: int
    grammar: GrammarWalk
    drafts: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """The probability that a draft model gave each draft, if it made them."""
    accepted: int = 0
    """How many of the drafts the model has confirmed."""

    @property
    def inputs(self) -> list[int]:
        return [self.tokens[-1], *self.drafts]

    @property
    def tokens_left(self) -> int:
        return self.req.sampling_params.max_new_tokens - len(self.req.output_ids)

    def drop_drafts_from_the_end_on(self) -> None:
        """Keeps the drafts before the first that would end the reply.

        Of several stops among a step's tokens, SGLang does not always take the first.
        """
        if not self.drafts:
            return
        trial = copy.copy(self.req)
        trial.output_ids = self.req.output_ids[:]
        for index, token in enumerate(self.drafts):
            trial.output_ids.append(token)
            trial.update_finish_state()
            if trial.finished():
                del self.drafts[index:], self.confidences[index:]
                return


def start_chain(req: Any, max_drafts: int, context: int, batch_size: int) -> Chain:
    """Drafts what costs nothing: a repeat of earlier text, or text that the grammar dictates."""
    tokens = [*req.origin_input_ids_unpadded, *req.output_ids]
    chain = Chain(req, tokens, 0, GrammarWalk(req.grammar))
    if _takes_drafts(req):
        room = context - len(req.origin_input_ids) - len(req.output_ids)
        chain.limit = max(min(max_drafts, chain.tokens_left - 1, room), 0)
    if chain.limit:
        forced = chain.grammar.forced_tokens(req.tokenizer)[: chain.limit]
        known = tokens + forced if forced else tokens
        repeated = guess_next(known, chain.limit - len(forced), batch_size)
        chain.drafts = chain.grammar.allowed_start(forced + repeated)
    return chain


def _takes_drafts(req: Any) -> bool:
    """Whether the state that the request's sampling keeps can move by several tokens in a step."""
    return not (
        req.custom_logit_processor
        or req.return_sampling_mask
        or (req.grammar is not None and get_exec().kernel.grammar_backend == "outlines")
    )
