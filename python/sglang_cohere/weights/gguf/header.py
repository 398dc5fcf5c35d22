"""Parses one GGUF file's header. The `gguf` package is too slow for Cohere's vocabulary."""

import functools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sglang_cohere.weights.errors import CheckpointError

# struct's letter for each type of value, by its number.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_USUAL_ALIGNMENT = 32
# Four times the largest vocabulary. A damaged length would read a large file into memory.
_MAX_ARRAY_ITEMS = 2**20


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


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


@functools.cache
def tensor_types() -> dict[int, TensorType]:
    import gguf

    known = {
        int(kind): TensorType(kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()
    }
    # llama.cpp has this one before its package does.
    return {42: TensorType("Q2_0", 64, 18)} | known


def type_number(name: str) -> int:
    return next(number for number, kind in tensor_types().items() if kind.name == name)


def parse_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(data).header(path)
    except (OverflowError, RecursionError, ValueError, struct.error) as error:
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(
            f"The GGUF file {path} is cut off or damaged ({error}). Download it again."
        ) from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 0

    def header(self, path: Path) -> Header:
        magic, version, tensor_count, field_count = self._take("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not a little-endian file of version 2 or 3")
        fields = {}
        for _ in range(field_count):
            (name,) = self._strings(1)
            (value_type,) = self._take("I")
            (fields[name],) = self._values(value_type, 1)
        places = [self._place() for _ in range(tensor_count)]
        alignment = fields.get("general.alignment", _USUAL_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        tensors = {}
        for name, shape, number, offset in places:
            if not (kind := tensor_types().get(number)):
                raise CheckpointError(
                    f"The GGUF file {path} stores {name} in type {number}, which llama.cpp's "
                    "quantiser does not write. Files for its forks are not read."
                )
            size = math.prod(shape) // kind.block_weights * kind.block_bytes
            if not size:
                raise ValueError(f"{name} is empty")
            if not shape or shape[-1] % kind.block_weights or name in tensors:
                raise ValueError(f"{name} is repeated, or has the shape {shape}")
            # A float32 needs four bytes, whatever alignment the file states.
            if (start + offset) % max(alignment, 4) or start + offset + size > len(self._data):
                raise ValueError(f"{name} is misaligned, or lies past the end")
            tensors[name] = StoredTensor(str(path), start + offset, size, kind.name, shape)
        return Header(fields, tensors)

    def _place(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type and offset."""
        (name,) = self._strings(1)
        (dimensions,) = self._take("I")
        *sizes, number, offset = self._take(f"{dimensions}QIQ")
        return name, tuple(reversed(sizes)), number, offset

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > _MAX_ARRAY_ITEMS:
            raise ValueError(f"an array states {count:,} items")
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._values(*self._take("IQ")) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has type {kind}")
        return list(self._take(f"{count}{_SCALARS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        strings = []
        for _ in range(count):
            start = self._at + _LENGTH.size
            self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
            if self._at > len(self._data):
                raise ValueError("a text runs past the end")
            strings.append(self._data[start : self._at].decode())
        return strings
