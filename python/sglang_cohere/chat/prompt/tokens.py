"""Tokenises a prompt so that only the template can write control tokens."""

import functools
import itertools
import re
import secrets
from typing import Any

from tokenizers import Tokenizer


class ControlTokenEscaper:
    """Hides each `<` of a request's text while the template is rendered.

    Every control token opens with one, so none can be formed, not even across two pieces.
    """

    def __init__(self, is_on: bool = True) -> None:
        # Digits pass through JSON, repr and a change of case as they are.
        self._stand_in = f"9{secrets.randbelow(10**15):015}0" if is_on else "<"

    def escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return value.replace("<", self._stand_in) if isinstance(value, str) else value

    def unescape(self, text: str, bracket: str = "<") -> str:
        return text.replace(self._stand_in, bracket)


class PromptTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self.controls: dict[str, int] = {text: n for text, n in added.items() if text[:1] == "<"}
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._start = [n for n in tokenizer.encode("")[:1] if n == tokenizer.bos_token_id]

    def encode(self, rendered: str, escaper: ControlTokenEscaper) -> list[int]:
        """Tokenises a rendered prompt. It gets one BOS if the tokenizer adds one to any text."""
        try:
            rendered.encode()
        except UnicodeEncodeError:
            raise ValueError("The request holds a lone surrogate, which is not text.") from None
        ids = self._tokenizer.encode(escaper.unescape(rendered), add_special_tokens=False)
        if self._has_more_controls(ids, rendered):
            pieces = self._control.split(rendered)
            texts = [self._plain.encode(escaper.unescape(text)).ids for text in pieces[::2]]
            marks = [[self.controls[control]] for control in pieces[1::2]]
            pairs = itertools.zip_longest(texts, marks, fillvalue=())
            ids = [token for text, mark in pairs for token in (*text, *mark)]
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def has_typed_controls(self, rendered: str, escaper: ControlTokenEscaper) -> bool:
        if (text := escaper.unescape(rendered)) == rendered:
            return False
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return self._has_more_controls(ids, rendered)

    def encode_raw(self, text: str) -> list[int]:
        """Tokenises a prompt that may hold control tokens, as a raw completion's may."""
        return self.encode(text, ControlTokenEscaper(is_on=False))

    def count(self, text: str) -> int:
        # A lone surrogate is refused later, with its own message.
        return len(self._plain.encode(text.encode(errors="replace").decode()).ids)

    def _has_more_controls(self, token_ids: list[int], rendered: str) -> bool:
        control_ids = set(self.controls.values())
        return sum(n in control_ids for n in token_ids) != len(self._control.findall(rendered))

    @functools.cached_property
    def _plain(self) -> Any:
        """The same tokenizer, with no added tokens."""
        backend = self._tokenizer.backend_tokenizer
        plain = Tokenizer(backend.model)
        plain.normalizer = backend.normalizer
        plain.pre_tokenizer = backend.pre_tokenizer
        return plain
