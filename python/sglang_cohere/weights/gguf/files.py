"""Reads the header of a GGUF file, or of all parts of a split one."""

import re
import struct
from pathlib import Path

from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.gguf.header import Header, parse_header

MODEL_TYPES = {"command-r": "cohere", "cohere2": "cohere2", "cohere2moe": "cohere2_moe"}
MODEL_TYPES["cohere2_moe"] = "cohere2_moe"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# Writers put the architecture first.
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0\0\0(.{8})", re.DOTALL)
_START_BYTES = 2**16


def parts_of(path: Path) -> list[Path]:
    """Any part of a split file stands for all of them."""
    path = path.absolute()  # Not resolved: in a Hugging Face cache, only the links have names.
    return [path.with_name(name) for name in part_names(path.name)]


def part_names(name: str) -> list[str]:
    if not (match := _PART.search(name)):
        return [name]
    count = int(match[1])
    return [f"{name[: match.start()]}-{n + 1:05d}-of-{count:05d}.gguf" for n in range(count)]


def is_cohere_gguf(path: Path) -> bool:
    """Looks only at the start, so that another family's file is never judged by us."""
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
    first, *others = map(parse_header, parts)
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
