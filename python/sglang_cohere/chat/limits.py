"""The most that one conversation may hold. Each limit lies well above what people send."""

from typing import Any

MAX_DOCUMENTS = 2000
MAX_TOOLS = 512
MAX_NESTING = 64
# No text is this dense, and tokenising megabytes to find that out would hold up other requests.
_MAX_CHARACTERS_A_TOKEN = 64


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


def check_text_length(text: str, context_length: int) -> None:
    if len(text) > _MAX_CHARACTERS_A_TOKEN * context_length:
        raise ValueError(f"The prompt is far longer than the context of {context_length} tokens.")
