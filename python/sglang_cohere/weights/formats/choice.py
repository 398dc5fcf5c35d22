"""Finds the reader that a checkpoint's quantisation settings call for."""

import contextlib
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.reader import Reader, Stored
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes
from sglang_cohere.weights.quantization import method_of

# The readers are listed by name, so that only the format in use imports its library.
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
_MALFORMED = (AttributeError, KeyError, NotImplementedError, TypeError, ValueError, re.error)


def reader_for(settings: Mapping[str, Any]) -> Reader | None:
    path = READERS.get(method_of(settings))
    return pkgutil.resolve_name(f"{__package__}.{path}")(settings) if path else None


@contextlib.contextmanager
def naming_format(reader: Reader) -> Iterator[None]:
    """Adds the format's name to a reader's errors."""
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
    tensors = dict(stream)
    shapes = checkpoint_shapes(spec)
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    present = {re.sub(r"\.weight\..*|\.\w+$", "", name) for name in tensors}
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


def checked_as_quantised(
    reader: Reader, spec: ModelSpec, stream: Iterable[tuple[str, Tensor]]
) -> Iterable[tuple[str, Tensor]]:
    """Exporters leave single matrices in 16 bits without saying so, but never all of them."""
    tensors = dict(stream)
    modules = [
        Stored(tensors, name.removesuffix(".weight"), shape)
        for name, shape in checkpoint_shapes(spec).items()
        if name.endswith("_proj.weight")
    ]
    with naming_format(reader):
        if all(map(reader.is_plain, modules)) and any(reader.scheme(m.module) for m in modules):
            raise CheckpointError("its config says that it is quantised, but no matrix is.")
    return tensors.items()
