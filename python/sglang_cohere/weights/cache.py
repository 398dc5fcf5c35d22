"""Where downloads, stand-in models and copies from checkpoints are kept, for this user alone.

Each kind has a folder. An entry whose path users type, such as a twin or MMLU's data, has a plain
name there. Every other entry is named by `key_of`.
"""

import contextlib
import errno
import importlib.metadata
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import platformdirs
import psutil
import xxhash

logger = logging.getLogger(__name__)

# Other programs need the disk too.
SPARE_BYTES = 2**30
_PARTIAL = ".partial-"
# For each kind of small copy. It holds some hundred GGUF headers, or a few drafts.
_MAX_COPY_BYTES = 5 * 10**9


def cache_folder() -> Path:
    """Closes the folder if others can read it. It need not exist."""
    folder = platformdirs.user_cache_path("sglang-cohere")
    with contextlib.suppress(OSError):
        if folder.stat().st_mode & 0o077:
            make_private(folder)
    return folder


def key_of(*inputs: object) -> str:
    """A name for what is made from these JSON values. Users who share a folder get their own."""
    return xxhash.xxh3_128_hexdigest(json.dumps([os.geteuid(), *inputs]).encode())


def stamp_of(file: Path) -> list[int]:
    """What changes whenever the content does, even if the time of modification is set back."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def path_of(kind: str, *inputs: object) -> Path:
    """The place of an entry that each version of this package makes anew."""
    return cache_folder() / kind / key_of(importlib.metadata.version("sglang-cohere"), *inputs)


def folder_made_from(kind: str, files: Iterable[Path], settings: object) -> Path:
    """The folder counts as used now, and the oldest of its kind give way."""
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = path_of(kind, versions, settings)
    with contextlib.suppress(OSError):
        mark_used(folder)
    remove_abandoned(folder.parent)
    remove_oldest(folder.parent.glob("[0-9a-f]*"), _MAX_COPY_BYTES)
    return folder


@contextlib.contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """A folder to fill, which gets its name only once it is whole. In the cache, it is private."""
    is_cached = destination.is_relative_to(cache_folder())
    if is_cached:
        make_private_folder(destination.parent)
        remove_abandoned(destination.parent)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with claimed(destination):
        _staging(destination).mkdir(mode=0o700)
        folder = _staging(destination) / destination.name
        folder.mkdir()
        yield folder
        if is_cached:
            make_private(folder)
        try:
            folder.rename(destination)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Else another process has made it meanwhile.
                raise


@contextlib.contextmanager
def claimed(folder: Path, wait: bool = True) -> Iterator[None]:
    """Keeps other processes from writing or removing the folder. A killed process loses its claim.

    A claim that waits may be nested. One that does not raises TimeoutError, also in the holder.
    """
    lock = filelock.FileLock(_lock_file(folder), mode=0o600, is_singleton=wait)
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        if not wait:
            raise
        logger.info("sglang-cohere waits for another process, which is at work on %s", folder)
        lock.acquire()
    try:
        shutil.rmtree(_staging(folder), ignore_errors=True)
        yield
    finally:
        shutil.rmtree(_staging(folder), ignore_errors=True)
        if lock.lock_counter == 1:
            # A waiter that has opened this file sees that it is gone, and makes a new one.
            _lock_file(folder).unlink(missing_ok=True)
        lock.release()


def make_private_folder(folder: Path) -> None:
    """Makes what is missing of the path. Folders that are there keep their modes."""
    for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
        missing.mkdir(mode=0o700, exist_ok=True)


def make_private(folder: Path, file_mode: int = 0o700) -> None:
    """Takes every right from others, and from each file those that `file_mode` lacks."""
    for path in (*folder.rglob("*"), folder.resolve()):
        # Another user's file, or one that has just gone, is no reason to leave the rest open.
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & (0o700 if path.is_dir() else file_mode))


def mark_used(folder: Path) -> None:
    os.utime(folder)


def remove(folder: Path) -> bool:
    """Leaves a folder that is claimed. A process that has mapped its files keeps their content."""
    with contextlib.suppress(OSError), claimed(folder, wait=False):
        folder.rename(_staging(folder))
    return not folder.exists()


def remove_oldest(folders: Iterable[Path], max_bytes: float) -> None:
    """Removes those used longest ago, until the rest fit.

    Those used since this process began stay: a launch's ranks and its draft each have their own.
    """
    began = psutil.Process().create_time()
    found = []
    for folder in folders:
        with contextlib.suppress(OSError):
            found.append((folder.stat().st_mtime, bytes_in(folder), folder))
    total = sum(size for _, size, _ in found)
    for used, size, folder in sorted(found):
        if total > max_bytes and used < began and remove(folder):
            total -= size


def remove_abandoned(root: Path) -> None:
    """Removes what killed writers have left."""
    for path in list(root.glob(f"{_PARTIAL}*")):
        folder = root / path.name.removeprefix(_PARTIAL).removesuffix(".lock")
        with contextlib.suppress(OSError, ValueError), claimed(folder, wait=False):
            pass  # The claim clears up.


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _staging(folder: Path) -> Path:
    return folder.with_name(f"{_PARTIAL}{folder.name}")


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f"{_PARTIAL}{folder.name}.lock")
