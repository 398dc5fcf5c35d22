"""Packed weights on disk, which later starts map in place of reading the checkpoint.

An entry is a folder, named after the checkpoint's paths and the settings. It holds the weights, and
a record of the code that wrote them and of the content of every file involved.
"""

import contextlib
import errno
import json
import logging
import mmap
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils.serialization import config as serialization

from sglang_cohere.cpu.library import library_file
from sglang_cohere.cpu.matrices.packed import Snapshot
from sglang_cohere.cpu.snapshots import bytes_of
from sglang_cohere.weights.cache import cache_folder, new_folder

logger = logging.getLogger(__name__)

SETTING = "SGLANG_COHERE_PACKED_CACHE"
_WEIGHTS = "weights.pt"
_RECORD = "record.json"
# Other programs need the disk too.
_SPARE_BYTES = 2**30
# A half-written entry that has not grown for this long was left by a process that was killed.
_ABANDONED_SECONDS = 3600
_PIECE_BYTES = 2**24
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def packed_folder() -> Path | None:
    """None if the user has switched the cache off."""
    value = os.environ.get(SETTING, "")
    if value == "0":
        return None
    return cache_folder() / "packed" if value in ("", "1") else Path(value).expanduser()


class Entry:
    def __init__(self, root: Path, files: Sequence[Path], settings: str) -> None:
        self._stamps = {str(file.resolve()): _stamp(file) for file in sorted(files)}
        self._writer = _layout_version()
        key = json.dumps([list(self._stamps), settings])
        self.folder = root / xxhash.xxh3_128_hexdigest(key.encode())

    def read(self) -> Snapshot | None:
        """Maps the weights, copy on write. An entry that is stale or damaged is removed."""
        try:
            if not self.folder.exists():
                return None
            if not (fault := self._fault()):
                return torch.load(self.folder / _WEIGHTS, mmap=True, weights_only=True)
        except _UNREADABLE as error:
            fault = f"it cannot be read ({error})"
        logger.warning("sglang-cohere does not use %s, because %s.", self.folder, fault)
        shutil.rmtree(self.folder, ignore_errors=True)
        return None

    def write(self, snapshot: Snapshot) -> None:
        """Raises OSError, and leaves nothing behind, if the entry cannot be written whole."""
        _remove_orphans(self.folder.parent)
        digests = {file: _digest(Path(file)) for file in self._stamps}
        if any(_stamp(Path(file)) != stamp for file, stamp in self._stamps.items()):
            raise OSError("the checkpoint changed while it was loaded")
        with new_folder(self.folder) as staging:
            _save(snapshot, staging / _WEIGHTS)
            _drop_from_page_cache(staging / _WEIGHTS)
            record = {"writer": self._writer, "stamps": self._stamps, "digests": digests}
            _write_record(staging, record | {"weights": _digest(staging / _WEIGHTS)})

    def _fault(self) -> str | None:
        record = _read_record(self.folder)
        if record["writer"] != self._writer:
            return "another version wrote it"
        touched = [file for file, stamp in self._stamps.items() if record["stamps"][file] != stamp]
        for file in touched:
            if _digest(Path(file)) != record["digests"][file]:
                return f"{file} has changed"
        if _digest(self.folder / _WEIGHTS) != record["weights"]:
            return "it is damaged"
        if touched:
            with contextlib.suppress(OSError):  # The next start then reads those files again.
                _write_record(self.folder, record | {"stamps": self._stamps})
        return None


def _layout_version() -> str:
    """A digest of our code. A number that someone must remember to raise would go stale."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), library_file("portable")]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def _stamp(file: Path) -> list[int]:
    """What changes whenever the content does, even if the time of modification is set back."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _digest(file: Path) -> str:
    """Also brings the file into the page cache, on huge pages where its file system has them.

    Every core reads a part, which spreads the pages over the memory nodes that will use them.
    """
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        with contextlib.suppress(OSError):  # A kernel built without huge pages refuses the advice.
            content.madvise(mmap.MADV_HUGEPAGE)
        with memoryview(content) as view, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            starts = range(0, len(view), _PIECE_BYTES)
            pieces = pool.map(lambda at: xxhash.xxh3_128(view[at : at + _PIECE_BYTES]), starts)
            return xxhash.xxh3_128_hexdigest(b"".join(piece.digest() for piece in pieces))


def _save(snapshot: Snapshot, file: Path) -> None:
    size = bytes_of(snapshot)
    if shutil.disk_usage(file.parent).free < size + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, f"{size / 1e9:.1f} GB more would fill the disk")
    try:
        # The record has a digest of the whole file, which is much faster to compute.
        with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save(snapshot, file)
    except RuntimeError as error:  # This is how PyTorch reports a write that failed.
        raise OSError(f"the write failed: {error}") from error


def _drop_from_page_cache(file: Path) -> None:
    """A write leaves small pages there, which decode reads more slowly than `_digest`'s."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_record(folder: Path) -> Any:
    return json.loads((folder / _RECORD).read_bytes())


def _write_record(folder: Path, record: Any) -> None:
    draft = folder / f"{_RECORD}.{os.getpid()}"
    draft.write_text(json.dumps(record, indent=1))
    draft.replace(folder / _RECORD)


def _remove_orphans(root: Path) -> None:
    """Removes the entries of checkpoints that are gone, and those that were never finished."""
    for folder in root.glob("?" * 32):
        with contextlib.suppress(*_UNREADABLE):
            if not all(map(os.path.exists, _read_record(folder)["stamps"])):
                shutil.rmtree(folder)
    for file in root.glob(f".partial-*/*/{_WEIGHTS}"):
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(file.parents[1])
