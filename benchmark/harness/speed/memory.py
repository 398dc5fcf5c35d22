"""Follows the memory of an engine's processes."""

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_INTERVAL_SECONDS = 0.5


class PeakMemory:
    """The most that this process's new descendants held at once.

    Of the pages of files, only our packed weights count.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._earlier = set(psutil.Process().children())
        self._fixed: list[psutil.Process] | None = None
        self._mapped_bytes = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_INTERVAL_SECONDS):
                self.sample()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def started(self) -> None:
        """Stops looking for new processes, which costs time and would find other engines."""
        self._fixed = self._processes()
        mappings = (mapping for process in self._fixed for mapping in process.memory_maps())
        files = {m.path: m.rss for m in mappings if Path(m.path).name == "weights.pt"}
        self._mapped_bytes = sum(files.values())

    def sample(self) -> None:
        total = 0
        for process in self._processes() if self._fixed is None else self._fixed:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
        self.bytes = max(self.bytes, total * 1024 + self._mapped_bytes)

    def _processes(self) -> list[psutil.Process]:
        found = []
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return found
