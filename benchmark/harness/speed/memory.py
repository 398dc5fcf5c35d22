"""Follows the memory of an engine's processes."""

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_INTERVAL_SECONDS = 0.5


def anonymous_bytes(launcher: int) -> int:
    """What a server's processes hold now. A page that they share counts once."""
    root = psutil.Process(launcher)
    return _total([root, *root.children(recursive=True)], "smaps_rollup", "Pss_Anon")


def mapped_weight_bytes(launcher: int) -> int:
    """The size of the packed weights that a server's processes have mapped."""
    children = psutil.Process(launcher).children(recursive=True)
    mappings = [mapping for child in children for mapping in child.memory_maps()]
    return sum({m.path: m.size for m in mappings if Path(m.path).name == "weights.pt"}.values())


class PeakMemory:
    """The most that this process's new descendants held at once.

    A page that they share counts once. Of the pages of files, only our packed weights count.
    """

    def __init__(self) -> None:
        self._resident_bytes = 0
        self._repeated_bytes = 0
        self._earlier = set(psutil.Process().children())
        self._fixed: list[psutil.Process] | None = None
        self._mapped_bytes = 0

    @property
    def bytes(self) -> int:
        return self._resident_bytes - self._repeated_bytes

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
        resident = self._total("status", "RssAnon|RssShmem") + self._mapped_bytes
        self._resident_bytes = max(self._resident_bytes, resident)

    def count_sharing(self) -> None:
        """This is too slow to sample. Sharing only shrinks, so a late count never flatters."""
        own = self._total("smaps_rollup", "Pss_Anon")
        self._repeated_bytes = self._total("smaps_rollup", "Anonymous") - own

    def _total(self, file: str, fields: str) -> int:
        return _total(self._processes() if self._fixed is None else self._fixed, file, fields)

    def _processes(self) -> list[psutil.Process]:
        found = []
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return found


def _total(processes: list[psutil.Process], file: str, fields: str) -> int:
    kibibytes = 0
    for process in processes:
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{process.pid}/{file}").read_text()
            kibibytes += sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", text)))
    return kibibytes * 1024
