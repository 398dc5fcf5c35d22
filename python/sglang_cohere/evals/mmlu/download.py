"""Finds MMLU's files, and fetches them when they are absent."""

import hashlib
import re
import tarfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from sglang_cohere.evals.mmlu.files import DataError
from sglang_cohere.settings import MMLU_DIR
from sglang_cohere.weights.cache import cache_folder, new_folder

_REPOSITORY = "cais/mmlu"
_ARCHIVE = "data.tar"
_REVISION = "c30699e8356da336a370243923dbaf21066bb9fe"
_SHA256 = "bec563ba4bac1d6aaf04141cd7d1605d7a5ca833e38f994051e818489592989b"
_WANTED = re.compile(r"data/((dev|test)/\w+\.csv)")


def ensure_data(folder: Path | None = None) -> Path:
    """The folder that holds dev/ and test/."""
    folder = folder or Path(MMLU_DIR.text() or cache_folder() / "mmlu")
    for candidate in (folder, folder / "data"):
        if (candidate / "test").is_dir():
            return candidate
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise DataError(f"{folder} has no test folder. Name the folder with MMLU's dev and test.")
    try:
        archive = hf_hub_download(_REPOSITORY, _ARCHIVE, repo_type="dataset", revision=_REVISION)
    except Exception as error:  # The hub's errors have no common base below this.
        raise DataError(
            f"MMLU is not in {folder}, and the download failed ({type(error).__name__}). Get "
            f"{_ARCHIVE} from https://huggingface.co/datasets/{_REPOSITORY}, unpack it, and name "
            f"its data folder with --data_dir or {MMLU_DIR.name}."
        ) from error
    unpack(Path(archive), folder)
    return folder


def unpack(archive: Path, folder: Path, sha256: str = _SHA256) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != sha256:
        raise DataError(f"{archive} has SHA-256 {found}, not {sha256}. Delete it and try again.")
    with tarfile.open(archive) as tar, new_folder(folder) as staging:
        for member in tar:
            wanted = _WANTED.fullmatch(member.name)
            if wanted and (content := tar.extractfile(member)):
                (staging / wanted[2]).mkdir(exist_ok=True)
                (staging / wanted[1]).write_bytes(content.read())
