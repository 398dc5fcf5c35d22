"""Tokenises a prompt so that only the template can write control tokens."""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from sglang_cohere.chat.limits import LONE_SURROGATE


class ControlTokenEscaper:
    """Hides the characters that open control tokens in a request's text, while it is rendered.

    So no control token can be formed, not even across two pieces.
    """

    def __init__(self, openers: Iterable[str]) -> None:
        # Digits pass through JSON, repr and a change of case as they are.
        self._stand_ins = {opener: f"9{secrets.randbelow(10**15):015}0" for opener in openers}

    def escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        for opener, stand_in in self._stand_ins.items() if isinstance(value, str) else ():
            value = value.replace(opener, stand_in)
        return value

    def unescape(self, text: str, suffix: str = "") -> str:
        """`suffix` follows each character that was hidden."""
        for opener, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, opener + suffix)
        return text


class PromptTokenizer:
    def __init__(self, tokenizer: Any, controls: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self.controls = controls
        self.openers = {text[0] for text in controls}
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._start = [n for n in tokenizer.encode("")[:1] if n == tokenizer.bos_token_id]

    def encode(self, rendered: str, escaper: ControlTokenEscaper) -> list[int]:
        """Tokenises a rendered prompt. It gets one BOS if the tokenizer adds one to any text."""
        try:
            rendered.encode()
        except UnicodeEncodeError:
            raise ValueError(LONE_SURROGATE) from None
        ids = self._tokenizer.encode(escaper.unescape(rendered), add_special_tokens=False)
        if self._has_more_controls(ids, rendered):
            pieces = self._control.split(rendered)
            texts = [self._encode_plain(escaper.unescape(text)) for text in pieces[::2]]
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
        return self.encode(text, ControlTokenEscaper(openers=()))

    def count(self, text: str) -> int:
        # A lone surrogate is refused later, with its own message.
        return len(self._encode_plain(text.encode(errors="replace").decode()))

    def _has_more_controls(self, token_ids: list[int], rendered: str) -> bool:
        control_ids = set(self.controls.values())
        return sum(n in control_ids for n in token_ids) != len(self._control.findall(rendered))

    def _encode_plain(self, text: str) -> list[int]:
        plain, true_ids = self._plain
        return [true_ids.get(token, token) for token in plain.encode(text).ids]

    @functools.cached_property
    def _plain(self) -> tuple[Any, dict[Any, int]]:
        """The same tokenizer with no control tokens, and the ids that this has shifted."""
        backend = self._tokenizer.backend_tokenizer
        plain = Tokenizer(backend.model)
        plain.normalizer = backend.normalizer
        plain.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        ordinary = {n: token for n, token in added.items() if token.content not in self.controls}
        plain.add_tokens(list(ordinary.values()))
        return plain, {plain.token_to_id(token.content): n for n, token in ordinary.items()}
