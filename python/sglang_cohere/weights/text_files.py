"""How a user's file becomes JSON or text."""

import json
import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class TextError(ValueError):
    """A file does not hold the JSON or the text that it should."""


def read_object(file: Path) -> dict[str, Any]:
    """JSON is Unicode, and `json.loads` reads each form of that, with or without a BOM."""
    try:
        value = json.loads(file.read_bytes())
    except UnicodeDecodeError as error:
        raise TextError(f"{file} is not Unicode ({error}). Save it as UTF-8.") from error
    except (RecursionError, ValueError) as error:
        raise TextError(f"{file} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise TextError(f"{file} is not a JSON object.")
    return value


def read_text(file: Path) -> str:
    import chardet  # It takes a fifth of a second to load, and most starts read only JSON.

    data = file.read_bytes()
    # Allowing DOS's and mainframes' code pages makes it misread some of Excel's files.
    era = chardet.EncodingEra
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        encoding_era=era.MODERN_WEB | era.LEGACY_ISO | era.LEGACY_MAC,
        prefer_superset=True,
        no_match_encoding=None,
    )
    try:
        text = data.decode(encoding := found["encoding"] or "")
    except (LookupError, UnicodeDecodeError):
        raise TextError(f"{file} cannot be read as text. Save it as UTF-8.") from None
    if text.encode() != data and not encoding.lower().startswith("utf"):
        logger.warning(
            "%s is not Unicode, and is read as %s. If letters come out wrong, save it as UTF-8.",
            file,
            encoding,
        )
    return text
