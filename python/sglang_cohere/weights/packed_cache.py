"""Packed weights on disk, which later starts map in place of reading the checkpoint.

An entry is a folder, named after the checkpoint's paths and the settings. It holds the weights, and
a record of their layout's version and of the content of every file involved.
"""

import contextlib
import errno
import json
import logging
import mmap
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils.serialization import config as serialization

from sglang_cohere.cpu.matrices.packed import Snapshot
from sglang_cohere.cpu.snapshots import LAYOUT_VERSION, bytes_of
from sglang_cohere.settings import PACKED_CACHE, PACKED_CACHE_GB
from sglang_cohere.weights import cache

logger = logging.getLogger(__name__)

_WEIGHTS = "weights.pt"
_RECORD = "record.json"
_READ_ONLY = 0o400
_PIECE_BYTES = 2**24
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def packed_folder() -> Path | None:
    """None if the user has switched the cache off."""
    # Also with the cache off, this closes what an earlier release has left open.
    usual = cache.cache_folder() / "packed"
    value = PACKED_CACHE.text()
    if value == "0":
        return None
    return usual if value in ("", "1") else Path(value).expanduser()


class Entry:
    def __init__(self, root: Path, files: Sequence[Path], settings: str) -> None:
        self._stamps = {str(file.resolve()): cache.stamp_of(file) for file in sorted(files)}
        self._max_bytes = PACKED_CACHE_GB.bytes()
        self.folder = root / cache.key_of(list(self._stamps), settings)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Waits for another start that is packing this entry, and makes later ones wait."""
        with contextlib.ExitStack() as stack:
            # A read-only folder can still be read, and `write` reports that it cannot be written.
            with contextlib.suppress(OSError):
                cache.make_private_folder(self.folder.parent)
                stack.enter_context(cache.claimed(self.folder))
            yield

    def read(self) -> Snapshot | None:
        """Maps the weights, copy on write. An entry that is stale or damaged is removed.

        It needs no claim, since an entry gets its name only once it is whole.
        """
        snapshot = self._mapped()
        with contextlib.suppress(OSError):
            cache.mark_used(self.folder)
        root = self.folder.parent
        cache.remove_abandoned(root)
        for folder, record in _entries(root).items():
            if record.get("layout") != LAYOUT_VERSION and not cache.remove(folder):
                cache.make_private(folder)
        cache.remove_oldest(_entries(root), self._max_bytes)
        return snapshot

    def write(self, snapshot: Snapshot) -> None:
        """Raises OSError, and leaves nothing behind, if the entry cannot be written whole."""
        digests = {file: _digest(Path(file)) for file in self._stamps}
        if any(cache.stamp_of(Path(file)) != stamp for file, stamp in self._stamps.items()):
            raise OSError("the checkpoint changed while it was loaded")
        cache.make_private_folder(self.folder.parent)
        self._make_room(bytes_of(snapshot))
        with cache.new_folder(self.folder) as staging:
            _save(snapshot, staging / _WEIGHTS)
            _drop_from_page_cache(staging / _WEIGHTS)
            record = {"layout": LAYOUT_VERSION, "stamps": self._stamps, "digests": digests}
            _write_record(staging, record | {"weights": _digest(staging / _WEIGHTS)})
            cache.make_private(staging, _READ_ONLY)

    def _make_room(self, size: int) -> None:
        root = self.folder.parent
        for folder, record in _entries(root).items():
            if not all(map(os.path.exists, record["stamps"])):
                cache.remove(folder)  # A copy should not outlive its checkpoint.
        entries = _entries(root)
        room = shutil.disk_usage(root).free - cache.SPARE_BYTES + sum(map(cache.bytes_in, entries))
        if size <= room:
            cache.remove_oldest(entries, min(room, self._max_bytes) - size)
        if size > shutil.disk_usage(root).free - cache.SPARE_BYTES:
            raise OSError(errno.ENOSPC, f"{size / 1e9:.1f} GB more would fill the disk")

    def _mapped(self) -> Snapshot | None:
        try:
            if not self.folder.exists():
                return None
            if not (fault := self._fault()):
                # A copy of the cache, or a volume's mount, may have opened it.
                cache.make_private(self.folder, _READ_ONLY)
                return torch.load(self.folder / _WEIGHTS, mmap=True, weights_only=True)
        except _UNREADABLE as error:
            fault = f"it cannot be read ({error})"
        logger.warning("sglang-cohere does not use %s, because %s.", self.folder, fault)
        shutil.rmtree(self.folder, ignore_errors=True)
        return None

    def _fault(self) -> str | None:
        record = _read_record(self.folder)
        if record["layout"] != LAYOUT_VERSION:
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


def _entries(root: Path) -> dict[Path, Any]:
    """Each entry's record. A folder that the user has named may hold other things too."""
    entries = {}
    for folder in root.glob("[0-9a-f]" * 32):
        with contextlib.suppress(*_UNREADABLE):
            if (record := _read_record(folder))["stamps"]:
                entries[folder] = record
    return entries
