"""The result files that our commands write. Each record names its format and that one's version."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_cohere.weights.text_files import TextError, read_text

VERSIONS = {
    "gpu-check": 1,
    "gpu-servers": 1,
    "mmlu-answer": 1,
    "mmlu-run": 1,
    "mmlu-summary": 1,
    "plan": 1,
    "quality": 1,
    "soak": 1,
    "speed": 1,
    "verify": 1,
}


class ResultError(ValueError):
    """A file is not one of our results, or is from a later release."""


def stamped(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": name, "version": VERSIONS[name], **fields}


def write_result(file: Path, name: str, fields: Mapping[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(stamped(name, fields), indent=2) + "\n")


def read_results(file: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The one record of a JSON file, or those of a JSON Lines file."""
    try:
        text = read_text(Path(file)).strip()
        is_lines = not text or text.partition("\n")[0].rstrip().endswith("}")
        pieces = filter(str.strip, text.split("\n")) if is_lines else [text]
        records = list(map(json.loads, pieces))
    except TextError as error:
        raise ResultError(str(error)) from None
    except (RecursionError, ValueError) as error:
        raise ResultError(f"{file} is not JSON: {error}") from None
    return [_checked(record, file) for record in records]


def _checked(record: Any, file: str | os.PathLike[str]) -> dict[str, Any]:
    record = record if isinstance(record, dict) else {}
    if record.get("task") == "mmlu":
        # SGLang's own script appends such lines to a file of the same name.
        record = {"format": "mmlu-run", "version": 1, **record}
    name = record.get("format")
    version = record.get("version")
    if not isinstance(name, str) or name not in VERSIONS or not isinstance(version, int):
        raise ResultError(f"{file} holds a record that is not a result of sglang-cohere.")
    if version > VERSIONS[name]:
        raise ResultError(
            f"{file} has version {version} of the {name} format, and this release reads up to "
            f"{VERSIONS[name]}. Upgrade sglang-cohere."
        )
    return record
