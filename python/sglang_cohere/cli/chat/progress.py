"""A bar for the time in which the server reads a long prompt."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from sglang_cohere.evals.client import Client, RequestError

_SECONDS_BETWEEN_LOOKS = 0.5


@contextlib.contextmanager
def reading_bar(client: Client, console: Console) -> Iterator[None]:
    """It counts the tokens that the server has yet to read, other users' included."""
    columns = ("Reading", BarColumn(), MofNCompleteColumn(), "tokens", TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("", total=None)
    is_over = threading.Event()
    drawing = threading.Lock()

    def follow() -> None:
        most = 0
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            left = _tokens_left(client)
            most = max(most, left)
            with drawing:
                if not is_over.is_set():
                    bar.update(task, total=most or None, completed=most - left)
                    bar.start()
                    bar.refresh()

    if console.is_terminal:
        threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        with drawing:
            is_over.set()
            bar.live.stop()


def _tokens_left(client: Client) -> int:
    try:
        loads = client.get("/v1/loads?include=core")["loads"]
    except RequestError:  # A proxy may not pass this route on. The bar then shows only the time.
        return 0
    names = ("num_waiting_uncached_tokens", "num_unreceived_uncached_tokens")
    return sum(load.get(name, 0) for load in loads for name in names)
