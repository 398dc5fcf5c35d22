"""How a user's file becomes JSON or text."""

import json
import re
from pathlib import Path
from typing import Any


class TextError(ValueError):
    """A file does not hold the JSON or the text that it should."""


def read_object(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        value = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise TextError(f"{file} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise TextError(f"{file} is not a JSON object.")
    return value


def read_text(file: Path) -> str:
    return decoded(file.read_bytes(), str(file))


def decoded(data: bytes, source: str) -> str:
    """Reads UTF-8, UTF-16 or UTF-32. A code page is refused, since its bytes do not say which."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = len(re.split(r"\r*\n|\r", before))
        raise TextError(
            f"{source} is not Unicode: line {line} has the byte 0x{error.object[error.start]:02X}. "
            "Save it as UTF-8."
        ) from None
