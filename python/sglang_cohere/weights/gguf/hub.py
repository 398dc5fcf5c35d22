"""Fetches every part of a split GGUF file that a Hugging Face reference names."""

import re
from pathlib import Path, PurePosixPath

from sglang_cohere.weights.gguf.files import MODEL_TYPES, is_cohere_gguf, part_names

_REPOSITORY = r"([\w.-]+/[\w.-]+)"


def fetch_split_file(reference: str, revision: str | None) -> Path | None:
    """Takes `owner/repo/file.gguf` or `owner/repo:Q4_K_M`. None but for a split Cohere file."""
    from huggingface_hub import hf_hub_download

    if Path(reference).exists() or not (found := _repository_and_file(reference, revision)):
        return None
    repository, file = found
    first, *others = (str(file.with_name(name)) for name in part_names(file.name))
    if not others:
        return None
    path = Path(hf_hub_download(repository, first, revision=revision))
    if not is_cohere_gguf(path):
        return None
    # The cache's folder is named after the commit, which keeps the parts of one upload together.
    commit = path.parents[len(file.parts) - 1].name
    for part in others:
        hf_hub_download(repository, part, revision=commit)
    return path


def _repository_and_file(reference: str, revision: str | None) -> tuple[str, PurePosixPath] | None:
    from huggingface_hub import model_info

    if named := re.fullmatch(rf"{_REPOSITORY}/(.+\.gguf)", reference):
        return named[1], PurePosixPath(named[2])
    if not (typed := re.fullmatch(rf"{_REPOSITORY}:(\w+)", reference)):
        return None
    info = model_info(typed[1], revision=revision)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    firsts = [name for name in names if re.search(rf"[-.]{typed[2]}-00001-of-\d{{5}}\.gguf$", name)]
    if len(firsts) != 1 or (info.gguf or {}).get("architecture") not in MODEL_TYPES:
        return None
    return typed[1], PurePosixPath(firsts[0])
