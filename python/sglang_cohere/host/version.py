"""The installed SGLang's version, for differences that no feature reveals."""

import functools
import importlib.metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version


@functools.cache
def sglang_matches(specifiers: str) -> bool:
    """A release candidate or a nightly build counts as its release."""
    return Version(importlib.metadata.version("sglang")).base_version in SpecifierSet(specifiers)


def sglang_is_before_1_0() -> bool:
    return sglang_matches("<1")
