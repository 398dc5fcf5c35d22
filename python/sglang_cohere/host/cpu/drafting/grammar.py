"""Walks ahead in a request's grammar, and back to where the scheduler left it."""

import itertools
from typing import Any

from torch import Tensor


class GrammarWalk:
    """Without a grammar every token is allowed."""

    def __init__(self, grammar: Any) -> None:
        self._grammar = grammar
        self._steps = 0

    def advance(self, token: int) -> bool:
        """Whether the token is allowed, and another may follow it."""
        if self._grammar is None:
            return True
        if self._grammar.is_terminated():
            return False
        try:
            self._grammar.accept_token(token)
        except ValueError:
            return False
        self._steps += 1
        return not self._grammar.is_terminated()

    def rewind(self) -> None:
        if self._steps:
            self._grammar.rollback(self._steps)
            self._steps = 0

    def allowed_start(self, tokens: list[int]) -> list[int]:
        allowed = list(itertools.takewhile(self.advance, tokens))
        self.rewind()
        return allowed

    def mask(self, logits: Tensor) -> None:
        """Rules out the tokens that cannot come next, in one row of logits."""
        if self._grammar is not None and not self._grammar.is_terminated():
            mask = self._grammar.allocate_vocab_mask(len(logits), 1, "cpu")
            self._grammar.fill_vocab_mask(mask, 0)
            self._grammar.apply_vocab_mask(logits[None], mask)

    def forced_tokens(self, tokenizer: Any) -> list[int]:
        """The usual spelling of the text that must come next. Only XGrammar tells of that."""
        matcher = getattr(self._grammar, "matcher", None)
        if matcher is None or matcher.is_terminated():
            return []
        try:
            text = matcher.find_jump_forward_string()
        except UnicodeDecodeError:  # The text starts or ends inside a character.
            return []
        # The last token would often run on into what follows.
        return tokenizer.encode(text, add_special_tokens=False)[:-1] if text else []
