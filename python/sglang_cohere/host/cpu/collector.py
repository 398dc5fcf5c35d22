"""Keeps Python's garbage collector from searching the launcher's imports again and again."""

import contextlib
import gc
import sys

# The imports make about a million objects that stay. This saves a sixth of a second start.
_START_THRESHOLD = 500_000
_changes = contextlib.ExitStack()


def collect_rarely() -> None:
    """Only in the launcher itself, which is sure to call `collect_as_usual`."""
    main = sys.modules["__main__"]
    program = getattr(getattr(main, "__spec__", None), "name", None)
    if main.__name__ == "__main__" and program == "sglang.launch_server":
        _changes.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_START_THRESHOLD)


def collect_as_usual() -> None:
    _changes.close()
