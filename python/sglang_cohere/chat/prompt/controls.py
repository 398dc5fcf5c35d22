"""Tells a tokenizer's control tokens from the ordinary tokens that a fine-tune has added."""

import re
from collections.abc import Collection
from typing import Any

# Some of Cohere's tokenizers do not mark these as special.
_COHERES = re.compile(
    r"<(?:PAD|UNK|CLS|SEP|[A-Z]+_TOKEN)>"
    r"|<\|(?:[A-Z0-9_]+_TOKEN|(?:START|END)_(?:THINKING|RESPONSE|TEXT|ACTION|TOOL_RESULT|OF_IMG)"
    r"|NEW_FILE|IMG_[A-Z_]+|(?:IMAGE|VIDEO)_PAD|VISION_(?:START|END))\|>"
)
# A template may also write an ordinary token, such as a label in its instructions.
_MARKER = re.compile(r"<\|.+\|>")
# A token that opens in one of these ways cannot be told from a word, or from JSON's own syntax.
_LIKE_TEXT = re.compile(r"""[\w\s"'\\]""")


def control_tokens(tokenizer: Any, templates: str, reserved: Collection[str]) -> dict[str, int]:
    """Each one's id by its text. `reserved` are further tokens that are never a user's text."""
    special = {*tokenizer.all_special_tokens, *reserved}

    def is_control(text: str) -> bool:
        is_templates = _MARKER.fullmatch(text) and text in templates
        return bool(text in special or _COHERES.fullmatch(text) or is_templates)

    return {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if (token.special or is_control(token.content)) and not _LIKE_TEXT.match(token.content)
    }
