"""A small folder that stands for a GGUF file. It points into the file, and copies no weight."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from sglang_cohere.weights.cache import folder_made_from, new_folder
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.gguf.config import FLOAT_TYPES, config_of
from sglang_cohere.weights.gguf.files import parts_of, read_header
from sglang_cohere.weights.gguf.header import StoredTensor, type_number
from sglang_cohere.weights.gguf.names import checkpoint_tensors
from sglang_cohere.weights.gguf.tokenizer import write_tokenizer
from sglang_cohere.weights.text_files import read_object

_INDEX = "gguf_tensors.json"


def ensure_folder(path: Path, with_tokenizer: bool = True) -> Path:
    """The folder that stands for the file. It is cached, since a tokenizer is slow to build."""
    parts = parts_of(path)
    if absent := [part for part in parts if not part.is_file()]:
        raise CheckpointError(f"A part of this split GGUF file is missing: {absent[0]}")
    folder = folder_made_from("gguf-headers", parts, with_tokenizer)
    if folder.exists():
        return folder
    header = read_header(parts)
    try:
        with new_folder(folder) as staging:
            if with_tokenizer:
                write_tokenizer(header.fields, staging)
            (staging / "config.json").write_text(json.dumps(config_of(header), indent=2))
            (staging / _INDEX).write_text(json.dumps(checkpoint_tensors(header)))
    except OSError as error:
        raise CheckpointError(
            f"Cannot write this GGUF file's config to {folder} ({error}). "
            "Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return folder


def stands_for_gguf(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def stored_bytes(folder: Path) -> int:
    return sum(tensor.size for tensor in _index(folder).values())


def stored_files(folder: Path) -> list[Path]:
    return sorted({Path(tensor.file) for tensor in _index(folder).values()})


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Maps the file's tensors, under the names that SGLang's GGUF method expects."""
    import numpy as np

    # One mapping for each file, because an MoE model has more tensors than a process may open.
    mapped = functools.cache(lambda file: torch.from_numpy(np.memmap(file, np.uint8, "c")))
    for name, (file, offset, size, kind, shape) in _index(folder).items():
        if offset + size > Path(file).stat().st_size:
            raise CheckpointError(f"The GGUF file {file} is cut off in {name}. Download it again.")
        data = mapped(file)[offset : offset + size]
        if kind in FLOAT_TYPES:
            yield name, data.view(getattr(torch, FLOAT_TYPES[kind])).view(shape)
        elif len(shape) < 2:
            raise CheckpointError(f"The GGUF file {file} stores the vector {name} as {kind}.")
        else:
            module = name.removesuffix(".weight")
            number = torch.tensor(type_number(kind), dtype=torch.uint8)
            yield f"{module}.qweight_type", number
            yield f"{module}.qweight", data.view(shape[0], -1)


def _index(folder: Path) -> dict[str, StoredTensor]:
    entries = read_object(folder / _INDEX)
    return {name: StoredTensor(*entry) for name, entry in entries.items()}
