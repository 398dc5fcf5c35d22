"""Names what keeps a launch from getting one of our defaults."""

from collections.abc import Iterable, Mapping
from typing import Any


def first_obstacle(flags: Any, switches: Iterable[str], others: Mapping[str, Any]) -> str | None:
    """The first of the switches that is set, as it is typed, or else the first other that holds."""
    found = {f"--{name.replace('_', '-')}": getattr(flags, name) for name in switches}
    return next((name for name, is_present in {**found, **others}.items() if is_present), None)
