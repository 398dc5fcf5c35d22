"""The most that one conversation may hold. Each limit lies well above what people send."""

from collections.abc import Callable, Sequence
from typing import Any

MAX_DOCUMENTS = 2000
MAX_TOOLS = 512
MAX_MESSAGES = 16384
MAX_NESTING = 64
# No text is this dense, so a longer one is refused without being tokenised.
MAX_CHARACTERS_A_TOKEN = 64
# Prose has about this many, so a prompt that fits is seldom counted twice.
_USUAL_CHARACTERS_A_TOKEN = 4
# A tokenizer takes about 200 bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE = 2**15


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [child for children in inner for child in children]):
            return
    raise ValueError(f"The request nests JSON more than {MAX_NESTING} levels deep.")


def check_text_length(
    texts: Sequence[str], context_length: int, count_tokens: Callable[[str], int] | None
) -> None:
    """Refuses a prompt of over twice the context, at a cost that the context bounds."""
    too_long = ValueError(f"The prompt is far longer than the context of {context_length} tokens.")
    characters = sum(map(len, texts))
    if characters > MAX_CHARACTERS_A_TOKEN * context_length:
        raise too_long
    if not count_tokens or characters <= _USUAL_CHARACTERS_A_TOKEN * context_length:
        return
    tokens = 0
    for text in texts:
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            tokens += count_tokens(text[start : start + _CHARACTERS_AT_ONCE])
            if tokens > 2 * context_length:
                raise too_long
