"""Keeps the scheduler from waiting for a grammar that nobody wants any more."""

from collections.abc import Callable
from typing import Any

from xgrammar import GrammarCompiler


def flush_without_waiting(stock: Callable[[Any], None], backend: Any) -> None:
    """Gives the backend a new compiler, so that the one which is cleared has nothing under way.

    Why: a compile goes on after its client hangs up, and /flush_cache then blocks the scheduler
    until it ends.
    Remove when: XGrammar's `clear_cache` does not wait for compiles.
    """
    limit = backend.grammar_compiler.cache_limit_bytes
    backend.grammar_compiler = GrammarCompiler(backend._tokenizer_info, cache_limit_bytes=limit)
    stock(backend)
