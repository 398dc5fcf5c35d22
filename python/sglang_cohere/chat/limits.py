"""The most that one request may hold. Each lies well above what people send."""

from typing import Any

MOST_BODY_BYTES = 256 * 2**20
MOST_DOCUMENTS, MOST_TOOLS, MOST_IMAGES, MOST_NESTING = 2000, 512, 200, 64
# Above any phone's or camera's usual photo. Decoded, this takes 240 MB.
MOST_PIXELS = 80_000_000
# The prompts of a batch, times `n`.
MOST_REPLIES = 16384
MOST_TOP_LOGPROBS, MOST_STOP_TOKENS = 8192, 256
# No text is this dense, and tokenising megabytes to find that out would hold up other requests.
_MOST_CHARACTERS_A_TOKEN = 64


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [child for children in inner for child in children]):
            return
    raise ValueError(f"The request nests JSON more than {MOST_NESTING} levels deep.")


def check_text_length(text: str, context_length: int) -> None:
    if len(text) > _MOST_CHARACTERS_A_TOKEN * context_length:
        raise ValueError(f"The prompt is far longer than the context of {context_length} tokens.")
