"""Brings the ways in which checkpoints name their tensors to one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

# A dot may be escaped, because quantisation settings also name modules by pattern.
_PREFIXES = (
    (re.compile(r"\b(?:model\\?\.)?language_model\\?\.lm_head"), "lm_head"),
    (re.compile(r"(?:\bmodel\\?\.)?language_model(?:\\?\.model\b)?"), "model"),
    (re.compile(r"(?:\bmodel\\?\.)?vision_tower(?:\\?\.vision_model)?"), "vision_tower"),
    (re.compile(r"(?:\bmodel\\?\.)?\bvisual\b"), "vision_tower"),
    (re.compile(r"\bmodel\\?\.multi_modal_projector"), "multi_modal_projector"),
)
_PATCH_KERNELS = ("patch_embedding.weight", "patch_embed.proj.weight")
# transformers' layout in memory, and MLX's.
_STACKED = re.compile(r"(.*\.mlp)\.(?:experts|switch_mlp)\.(\w+_proj)(?:\.(\w+))?")


def usual_name(name: str) -> str:
    for pattern, replacement in _PREFIXES:
        name = pattern.sub(replacement, name)
    return name


def with_usual_names(settings: Any) -> Any:
    """Quantisation settings, with the modules that they name spelt as ours are."""
    if isinstance(settings, Mapping):
        return {with_usual_names(key): with_usual_names(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(with_usual_names, settings))
    return usual_name(settings) if isinstance(settings, str) else settings


def usual_tensors(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Renames the tensors and unstacks experts. Nothing is copied."""
    for stored_name, tensor in tensors:
        name = usual_name(stored_name)
        if (stacked := _STACKED.fullmatch(name)) and tensor.dim() == 3:
            mlp, matrix, leaf = stacked.groups()
            parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
            for expert, rows in enumerate(tensor):
                for part, piece in zip(parts, rows.tensor_split(len(parts)), strict=True):
                    yield f"{mlp}.experts.{expert}.{part}.{leaf or 'weight'}", piece
        elif name.endswith(_PATCH_KERNELS) and _has_colours_last(tensor):
            yield name, tensor.movedim(-1, 1)
        elif not name.startswith("vision_tower.head."):  # SigLIP's pooling, which nothing reads.
            yield name, tensor


def _has_colours_last(kernel: Tensor) -> bool:
    """MLX stores a convolution so."""
    return kernel.dim() > 3 and kernel.shape[1] != kernel.shape[-1] == 3
