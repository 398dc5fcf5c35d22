"""Reads the header of a GGUF file, or of all parts of a split one."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sglang_cohere.weights.errors import CheckpointError

MODEL_TYPES = {"command-r": "cohere", "cohere2": "cohere2", "cohere2moe": "cohere2_moe"}
MODEL_TYPES["cohere2_moe"] = "cohere2_moe"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# Writers put the architecture first.
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0\0\0(.{8})", re.DOTALL)
_START_BYTES = 2**16
# No real array is this long, which is four times the largest vocabulary.
_LONGEST_ARRAY = 2**20


class StoredTensor(NamedTuple):
    file: str
    offset: int
    size: int
    kind: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]
    tensors: dict[str, StoredTensor]


def parts_of(path: Path) -> list[Path]:
    """Any part of a split file stands for all of them."""
    path = path.absolute()  # Not resolved: in a Hugging Face cache, only the links have names.
    if not (match := _PART.search(path.name)):
        return [path]
    stem = path.name[: match.start()]
    count = int(match[1])
    return [path.with_name(f"{stem}-{n + 1:05d}-of-{count:05d}.gguf") for n in range(count)]


def is_cohere_gguf(path: Path) -> bool:
    """Looks only at the start, because reading a whole header takes seconds."""
    if not path.is_file():
        return False
    first = parts_of(path)[0]
    if not first.is_file():
        raise CheckpointError(f"The first part of this split GGUF file is missing: {first}")
    with first.open("rb") as file:
        start = file.read(_START_BYTES)
    if not start.startswith(b"GGUF") or not (match := _ARCHITECTURE.search(start)):
        return False
    (length,) = struct.unpack("<Q", match[1])
    return start[match.end() : match.end() + length].decode(errors="replace") in MODEL_TYPES


def read_header(parts: list[Path]) -> Header:
    first, *others = map(_read_part, parts)
    tensors = dict(first.tensors)
    for part in others:
        tensors |= part.tensors
    stated = first.fields.get("split.tensors.count", len(tensors))
    if stated != len(tensors):
        raise CheckpointError(
            f"{parts[0].name} is one of {first.fields.get('split.count')} GGUF parts with {stated} "
            f"tensors, but {len(tensors)} were found. Keep the parts together, under their names."
        )
    return Header(first.fields, tensors)


def _open(path: Path) -> Any:
    import gguf

    class Reader(gguf.GGUFReader):
        # The library believes any length, and fills the memory with items from past the end.
        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if int(raw_type) == gguf.GGUFValueType.ARRAY:
                (length,) = struct.unpack_from("<Q", self.data.data, orig_offs + 4)
                if length > _LONGEST_ARRAY:
                    raise ValueError(f"an array states {length:,} items")
            return super()._get_field_parts(orig_offs, raw_type)

    return Reader(path)


def _read_part(path: Path) -> Header:
    try:
        reader = _open(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (IndexError, KeyError, OverflowError, ValueError, struct.error) as error:
        raise CheckpointError(
            f"The GGUF file {path} is cut off or damaged ({error}). Download it again."
        ) from error
    for tensor in reader.tensors:
        if not tensor.n_bytes:
            raise CheckpointError(f"The GGUF file {path} is damaged: {tensor.name} is empty.")
        # A float32 needs four bytes, whatever alignment the file states.
        if int(tensor.data_offset) % max(int(reader.alignment), 4):
            raise CheckpointError(f"The GGUF file {path} is damaged: {tensor.name} is misaligned.")
    tensors = {
        tensor.name: StoredTensor(
            str(path),
            int(tensor.data_offset),
            int(tensor.n_bytes),
            tensor.tensor_type.name,
            tuple(reversed(tensor.shape.tolist())),
        )
        for tensor in reader.tensors
    }
    return Header(fields, tensors)
