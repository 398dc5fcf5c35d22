"""The shape of the tree. pyproject.toml has the rules for imports."""

import collections
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_folder_holds_more_than_fifteen_modules():
    files = (
        file for top in ("python", "benchmark", "test") for file in (ROOT / top).rglob("[!_]*.py")
    )
    counts = collections.Counter(file.parent for file in files)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
