"""The most that one conversation may hold. Each limit lies well above what people send."""

from collections.abc import Callable, Sequence
from typing import Any

MAX_DOCUMENTS = 2000
MAX_TOOLS = 512
MAX_MESSAGES = 16384
MAX_NESTING = 64
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
LONE_SURROGATE = "The request holds a lone surrogate, which is not text."
# No text is this dense, so a longer one is refused without being tokenised.
MAX_CHARACTERS_A_TOKEN = 64
# Prose has about this many, so a prompt that fits is seldom counted twice.
_USUAL_CHARACTERS_A_TOKEN = 4
# A tokenizer takes about 200 bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE = 2**15


class PromptTooLongError(ValueError):
    """Each API has its own words for this, on which an agent shortens its history."""

    def __init__(self, tokens: int, limit: int, is_counted: bool = True) -> None:
        """If the prompt was too long to count, `tokens` is the least that it has."""
        super().__init__(tokens, limit, is_counted)
        self.tokens = tokens
        self.limit = limit
        self._is_counted = is_counted

    def __str__(self) -> str:
        if not self._is_counted:
            return f"The prompt is far longer than the context of {self.limit} tokens."
        return f"The prompt has {self.tokens} tokens, and the context takes at most {self.limit}."


def check_stops(strings: Sequence[str]) -> None:
    if len(strings) > MAX_STOPS or any(len(string) > MAX_STOP_LENGTH for string in strings):
        raise ValueError(
            f"A request may have {MAX_STOPS} stop strings of {MAX_STOP_LENGTH} characters each."
        )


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
    characters = sum(map(len, texts))
    if characters > MAX_CHARACTERS_A_TOKEN * context_length:
        fewest = characters // MAX_CHARACTERS_A_TOKEN + 1
        raise PromptTooLongError(fewest, context_length, is_counted=False)
    if not count_tokens or characters <= _USUAL_CHARACTERS_A_TOKEN * context_length:
        return
    tokens = 0
    for text in texts:
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            tokens += count_tokens(text[start : start + _CHARACTERS_AT_ONCE])
            if tokens > 2 * context_length:
                raise PromptTooLongError(tokens, context_length, is_counted=False)
