"""A bounded folder of checked files, which any number of servers may share."""

import contextlib
import errno
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import xxhash

from sglang_cohere.weights.cache import SPARE_BYTES, make_private_folder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAGIC = b"SCPROMPT" + FORMAT_VERSION.to_bytes(8, "little")
_HEADER_BYTES = len(_MAGIC) + 16
_OURS = re.compile(r"[0-9a-f]{64}\.(global|sliding)|\w+\.partial")
_ABANDONED_SECONDS = 60
# The folder is listed again whenever this share of its bound has been written.
_SHARE_BETWEEN_LISTINGS = 1 / 32


class BlockFiles:
    """No method raises for what the disk does."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._room = 0
        """What may be written before the next listing."""
        self._has_warned = False

    def holds(self, size: int) -> int:
        """How many files of this size can be there at once."""
        return int(self._max_bytes * (1 - _SHARE_BETWEEN_LISTINGS)) // (size + 2 * _HEADER_BYTES)

    def has(self, name: str) -> bool:
        return os.access(self._folder / name, os.R_OK)

    def read(self, name: str, content: memoryview) -> bool:
        """Fills `content`. A damaged file is removed."""
        with contextlib.suppress(OSError), (self._folder / name).open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if file.readinto(content) == content.nbytes and header == _header(name, content):
                return True
            logger.warning("sglang-cohere drops %s, because it is damaged.", file.name)
            (self._folder / name).unlink()
        return False

    def mark_used(self, name: str, when_ns: int) -> bool:
        """False if the file is not there."""
        try:
            os.utime(self._folder / name, ns=(when_ns, when_ns))
        except OSError:
            return self.has(name)
        return True

    def write(self, name: str, content: memoryview, when_ns: int) -> bool:
        try:
            self._make_room(_HEADER_BYTES + content.nbytes)
            self._write(name, content)
        except OSError as error:
            self._room = 0
            if not self._has_warned:
                logger.warning("sglang-cohere cannot keep prompts in %s: %s", self._folder, error)
            self._has_warned = True
            return False
        return self.mark_used(name, when_ns)

    def _write(self, name: str, content: memoryview) -> None:
        """The file gets its name once it is whole. After a power cut, its checksum tells."""
        descriptor, draft = tempfile.mkstemp(".partial", dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines((_header(name, content), content))
            Path(draft).replace(self._folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        if size > self._room:
            make_private_folder(self._folder)
            self._room = self._remove_oldest(max(size, self._max_bytes * _SHARE_BETWEEN_LISTINGS))
            if size > self._room:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
        self._room -= size

    def _remove_oldest(self, wanted: float) -> int:
        """Makes room for `wanted` bytes, and returns how many of them there is room for."""
        found = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another server has removed it.
                if _OURS.fullmatch(entry.name):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry)))
        free = shutil.disk_usage(self._folder).free - SPARE_BYTES
        room = min(self._max_bytes - sum(size for _, size, _ in found), free)
        for used, size, file in sorted(found):
            is_draft = file.suffix == ".partial"
            if used < time.time() - _ABANDONED_SECONDS if is_draft else room < wanted:
                file.unlink(missing_ok=True)
                room += size
        return int(min(room, wanted))


def _header(name: str, content: memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    digest.update(content)
    return _MAGIC + digest.digest()
