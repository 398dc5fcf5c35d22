"""Covers the routes that use the tokenizer's chat template without SGLang's chat class."""

import functools
from typing import Any

from sglang_cohere.chat.prompt.tokens import PromptTokenizer
from sglang_cohere.chat.turn import new_escaper

_ZERO_WIDTH_SPACE = "\u200b"


class _Rendered(str):
    """A prompt in which a user's control tokens are broken up, with the ids of the text as sent."""

    token_ids: list[int]


def escape_control_tokens(tokenizer: Any, prompts: PromptTokenizer) -> None:
    """Keeps a user's control tokens text on /v1/decisions, /v1/systemone and any such route.

    Why: those routes render the template themselves, so a user's text can forge a turn.
    Remove when: SGLang tokenises a message's text with no special tokens.
    """
    render, encode = tokenizer.apply_chat_template, tokenizer.encode

    @functools.wraps(render)
    def apply_chat_template(conversation: Any, *args: Any, **options: Any) -> Any:
        escaper = new_escaper(prompts.openers)
        escaped = escaper.escape({**options, "tokenize": False, "return_dict": False})
        rendered = render(escaper.escape(conversation), *args, **escaped)
        if not isinstance(rendered, str) or not prompts.has_typed_controls(rendered, escaper):
            return render(conversation, *args, **options)
        token_ids = prompts.encode(rendered, escaper)
        if options.get("tokenize", True):
            return {"input_ids": token_ids} if options.get("return_dict", True) else token_ids
        broken = _Rendered(escaper.unescape(rendered, _ZERO_WIDTH_SPACE))
        broken.token_ids = token_ids
        return broken

    @functools.wraps(encode)
    def encode_rendered(text: Any, *args: Any, **options: Any) -> Any:
        return text.token_ids if isinstance(text, _Rendered) else encode(text, *args, **options)

    tokenizer.apply_chat_template = apply_chat_template
    tokenizer.encode = encode_rendered
