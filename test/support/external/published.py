"""Files that Cohere has published, which cannot be shipped with the project."""

import os
from pathlib import Path

import pytest

from support.external.source_archives import PATHS


def reference_folder():
    """Has mmlu/, and the configs/ and templates/ of checkpoints that no package carries."""
    folder = os.environ.get("SGLANG_COHERE_TEST_DATA")
    if not folder:
        pytest.skip("SGLANG_COHERE_TEST_DATA does not name the reference data")
    return Path(folder)


def coheres_tokenizer():
    """The text of the tokenizer.json of Command R and Command R7B, with 255,033 tokens."""
    return _fetched("tokenizer.json")


def template_text(name):
    file = f"{name}.jinja"
    if file in PATHS:
        return _fetched(file)
    return (reference_folder() / "templates" / file).read_text(encoding="utf-8")


def _fetched(name):
    if not PATHS[name].exists():
        pytest.skip(f"Cohere's {name} is absent; scripts/test fetches it")
    return PATHS[name].read_text(encoding="utf-8")
