"""Finds the reader that a checkpoint's quantisation settings call for."""

import contextlib
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from sglang_cohere.cpu.matrices.quantised import Weights
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.reader import Reader, Stored
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes

# By name, so that only the format in use imports its library.
READERS = {
    "awq": "awq:Awq",
    "bitsandbytes": "bnb:BitsAndBytes",
    "compressed-tensors": "compressed:CompressedTensors",
    "fp8": "fp8:Fp8",
    "gguf": "gguf_blocks:GgufBlocks",
    "gptq": "gptq:Gptq",
    "mlx": "mlx:Mlx",
    "modelopt": "modelopt:ModelOpt",
}
_OTHER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}
_MALFORMED = (AttributeError, KeyError, NotImplementedError, TypeError, ValueError, re.error)


def method_of(settings: Mapping[str, Any]) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    # MLX names no method.
    unnamed = "mlx" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"
    method = str(settings.get("quant_method", unnamed)).lower()
    return _OTHER_NAMES.get(method, method)


def reader_for(settings: Mapping[str, Any]) -> Reader | None:
    path = READERS.get(method_of(settings))
    return pkgutil.resolve_name(f"{__package__}.{path}")(settings) if path else None


@contextlib.contextmanager
def naming_format(reader: Reader) -> Iterator[None]:
    """A reader's errors say what is wrong. This says with what."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load this {reader.name} checkpoint: {error}") from None
    except _MALFORMED as error:
        raise CheckpointError(
            f"Cannot load this {reader.name} checkpoint: its settings are malformed ({error!r})."
        ) from error


def read_matrices(
    reader: Reader, spec: ModelSpec, stream: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Weights]]:
    """Replaces each quantised module's tensors with one `weight`, and passes the rest on.

    A module's tensors may lie in different files, so all are gathered first. They are only mapped.
    """
    tensors, shapes = dict(stream), checkpoint_shapes(spec)
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    present = {re.sub(r"\.weight\..*|\.\w+$", "", name) for name in tensors}
    _check_some_are_quantised(reader, tensors, shapes)
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        stored = Stored(tensors, module, shape) if len(shape) == 2 and "norm" not in name else None
        if stored and module in present and not reader.is_plain(stored):
            with naming_format(reader):
                if reader.scheme(module) is None:
                    raise CheckpointError(f"{module} is quantised, but its config leaves it out.")
                matrix = reader.read(stored)
            yield name, matrix
        elif name in tensors:
            yield name, tensors.pop(name)
    yield from tensors.items()


def _check_some_are_quantised(
    reader: Reader, tensors: dict[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Exporters leave single matrices in 16 bits without saying so, but never all."""
    modules = [
        Stored(tensors, name.removesuffix(".weight"), shape)
        for name, shape in shapes.items()
        if name.endswith("_proj.weight")
    ]
    with naming_format(reader):
        if all(map(reader.is_plain, modules)) and any(reader.scheme(m.module) for m in modules):
            raise CheckpointError("its config says that it is quantised, but no matrix is.")
