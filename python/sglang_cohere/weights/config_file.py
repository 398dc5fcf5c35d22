"""Finds and reads a model's config.json, and the settings files beside it."""

import json
import re
from pathlib import Path
from typing import Any

from sglang_cohere.spec import ConfigError
from sglang_cohere.weights.text_files import read_object

_COHERE = re.compile(rb"Cohere\w*For|AyaVisionFor")
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
)


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """`model` is a folder, a config file, a GGUF file or a model id. Raises only ConfigError."""
    try:
        return read_object(_locate(model, revision))
    except OSError as error:
        raise ConfigError(f"Cannot read the config of {model}: {error}") from error
    except ValueError as error:
        raise ConfigError(str(error)) from error


def checkpoint_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A file that the checkpoint may lack. The Hub is asked only until the weights are here."""
    if (path := Path(model)).exists():
        return path / name if (path / name).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
            return checkpoint_file(str(Path(config).parent), name)
        return Path(hf_hub_download(model, name, revision=revision))
    except (EntryNotFoundError, HFValidationError):  # A URL, such as S3's, fails validation.
        return None


def check_settings_files(folder: Path) -> None:
    """Raises ValueError for a Cohere checkpoint's file that transformers would not read."""
    config = folder / "config.json"
    if not config.is_file() or not _COHERE.search(config.read_bytes().replace(b"\0", b"")):
        return
    for file in filter(Path.is_file, (folder / name for name in _SETTINGS_FILES)):
        if json.detect_encoding(file.read_bytes()) != "utf-8":
            raise ConfigError(
                f"{file} has a byte order mark or is in UTF-16, which transformers cannot read. "
                "Save it as UTF-8 with no byte order mark."
            )
        read_object(file)


def _locate(model: str, revision: str | None) -> Path:
    path = Path(model)
    if path.suffix == ".gguf":
        from sglang_cohere.weights.gguf.folder import ensure_folder

        path = ensure_folder(path)
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # The hub's errors share no narrower type.
        raise ConfigError(
            f"{model} is no file or folder, and its config could not be downloaded: {error}"
        ) from error
