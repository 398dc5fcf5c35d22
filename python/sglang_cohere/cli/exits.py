"""How each of our commands ends."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from sglang_cohere.evals.process_group import unwind_on_signals


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exits with `main`'s status, with 2 and one line after an error, or with 130 on a signal."""
    unwind_on_signals()
    try:
        sys.exit(main())
    except (OSError, RuntimeError, ValueError) as error:
        _leave(2, f"error: {error}")
    except KeyboardInterrupt:
        _leave(130, "Interrupted.")


def _leave(status: int, message: str) -> NoReturn:
    """Does not wait for threads whose requests are still in flight."""
    try:
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)
