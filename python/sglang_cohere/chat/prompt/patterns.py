"""Turns a schema's pattern, which describes a value, into one for that value's text in JSON."""

import functools
import json
import re
import warnings
from typing import NamedTuple


class Ways(NamedTuple):
    """The ways in which JSON writes the characters of one set."""

    plain: str
    escapes: str = ""

    def repeated(self, repetition: str = "") -> str:
        one = f"({'|'.join(filter(None, self))})"
        if not all(self) or repetition not in ("*", "+"):
            return one + repetition
        # XGrammar tries its vocabulary a thousand times faster on a class that repeats alone.
        return one * (repetition == "+") + f"{self.plain}*(({self.escapes}){self.plain}*)*"


ANY_CHARACTER = Ways(r'[^"\\\x00-\x1f]', r'\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4}')

_ATOM = re.compile(r"\[\^?(?:[^\]\\]|\\.)+\]|\\(?:x..|u....|[dDsSwWfnrt]|\W)", re.DOTALL)
_REPETITION = r"[*+?]|\{\d+(?:,\d*)?\}"
# Whether a repetition is lazy does not change what matches.
_PIECES = re.compile(
    r"(?P<opening>\(\?:|\(\?P?<\w+>|\((?!\?))|(?P<mark>[|^$])"
    rf"|(?:\)|(?P<atom>{_ATOM.pattern}|[^\\(\[]))(?:(?P<repetition>{_REPETITION})\??)?"
    r"|(?P<unknown>.)",
    re.DOTALL,
)
_POSSESSIVE = re.compile(r"[*+?}]\+")
_ESCAPED = '"\\\b\f\n\r\t'
_PLAIN = [chr(code) for code in range(0x20, 0x80) if chr(code) not in _ESCAPED]
_BEYOND_ASCII = r"\x80-\ud7ff\ue000-\U0010ffff"


def escaped_pattern(pattern: str) -> str | None:
    """None for a pattern that no grammar can hold, such as one with a lookahead or `\\p{L}`."""
    # Python spells a named group otherwise, and has possessive repetitions.
    if not _compiled(pattern.replace("(?<", "(?P<")) or _POSSESSIVE.search(_ATOM.sub("a", pattern)):
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECES.finditer(pattern):
        ways = piece["atom"] and _atom(piece["atom"])
        if piece["unknown"] or (piece["atom"] and not ways):
            return None
        repetition = piece["repetition"] or ""
        if ways:
            written = ways.repeated(repetition)
        else:
            written = "(" if piece["opening"] else piece["mark"] or ")" + repetition
            depth += (written == "(") - written.startswith(")")
        if written == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(written)
    return f"({'|'.join(map(_anchored, branches))})"


def _anchored(pieces: list[str]) -> str:
    """A pattern may match anywhere in the value, unless it has an anchor."""
    start, end = ("" if anchor in pieces else ANY_CHARACTER.repeated("*") for anchor in "^$")
    return start + "".join(piece for piece in pieces if piece not in ("^", "$")) + end


@functools.lru_cache(maxsize=4096)
def _atom(atom: str) -> Ways | None:
    """Python says which ASCII characters the atom takes."""
    if not (compiled := _compiled(atom)):
        return None
    takes = compiled.fullmatch
    if not any(map(takes, _ESCAPED)):
        return Ways(rf"\x{ord(atom):02x}" if atom in _PLAIN else re.sub(r"\\?/", r"\\/", atom))
    plain = "".join(rf"\x{ord(character):02x}" for character in _PLAIN if takes(character))
    if atom == "." or atom.startswith(("[^", r"\D", r"\S", r"\W")) or takes("\u0100"):
        plain += _BEYOND_ASCII
    else:
        # What the atom names beyond ASCII stays as it is, whether characters or ranges.
        plain += "".join(
            re.findall(r"(?:[^\x00-\x7f]|\\u....)(?:-(?:[^\x00-\x7f]|\\u....))?", atom)
        )
    escapes = [json.dumps(c)[1:-1].replace("\\", r"\\") for c in _ESCAPED if takes(c)]
    return Ways(plain and f"[{plain}]", "|".join(escapes))


def _compiled(pattern: str) -> re.Pattern[str] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern, re.ASCII)
    except (OverflowError, RecursionError, re.error):
        return None
