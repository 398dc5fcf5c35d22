"""Where downloads, stand-in models and what is read from GGUF files are kept."""

import contextlib
import errno
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-cohere"


def folder_made_from(kind: str, files: Iterable[Path], settings: object) -> Path:
    """A name that changes with the files, the settings and this package's version."""
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = repr((importlib.metadata.version("sglang-cohere"), versions, settings))
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:16]


@contextlib.contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """A folder to fill, which gets its name only once it is whole."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".partial-") as staging:
        folder = Path(staging) / destination.name
        folder.mkdir()
        yield folder
        try:
            folder.rename(destination)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Else another process has made it meanwhile.
                raise
