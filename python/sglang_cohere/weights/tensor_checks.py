"""What a checkpoint's tensors must be like, and which of them mean nothing."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix, Weights
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import EMBEDDING, HEAD

# These scales are for rounding activations. A layer that has no place for them does not round.
_ACTIVATION_LEAVES = {"input_scale", "input_global_scale", "q_scale", "prob_scale"}
_ZERO_LEAVES = ("bias", "zero_point")
PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NAMES_SHOWN = 8
_ROWS_AT_ONCE = 1024


def is_inert(name: str, tensor: Weights) -> bool:
    """Whether an exporter's leftover cannot change any result."""
    if not isinstance(tensor, Tensor) or "pre_quant_scale" in name:
        return False
    if name.endswith(_ZERO_LEAVES):
        return not tensor.float().any()
    is_calibration = "_quantizer." in name or name.rpartition(".")[2] in _ACTIVATION_LEAVES
    return is_calibration or name.endswith("rotary_emb.inv_freq")


def check_plain(name: str, tensor: Weights, shape: tuple[int, ...]) -> None:
    if isinstance(tensor, Tensor) and tensor.dtype not in PLAIN_DTYPES:
        raise CheckpointError(
            f"{name} is stored as {tensor.dtype}, but config.json names no quantisation for it."
        )
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}."
        )


def is_of_table(name: str) -> bool:
    """Whether this is the embedding or the head, or holds a part of a quantised one."""
    return name.startswith(("model.embed_tokens.", "lm_head."))


def check_tied(tensors: Mapping[str, Weights]) -> None:
    """Where a tied model is given both an embedding and a head, they must be equal."""
    if EMBEDDING not in tensors or HEAD not in tensors:
        return
    embedding = tensors[EMBEDDING]
    head = tensors[HEAD]
    if embedding.shape != head.shape or not all(
        map(torch.equal, in_pieces(embedding), in_pieces(head))
    ):
        raise CheckpointError(
            f"config.json ties the head to the embedding, but {HEAD} differs from it. To use it, "
            """start with --json-model-override-args '{"tie_word_embeddings": false}'."""
        )


def in_pieces(table: Weights) -> Iterator[Tensor]:
    """The values in float32, a few rows at a time, since a whole table takes gigabytes."""
    for first in range(0, len(table), _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        yield rows.dequantise() if isinstance(rows, QuantisedMatrix) else rows.float()


def check_complete(subject: str, missing: Collection[str]) -> None:
    if missing:
        names = sorted(missing)
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise CheckpointError(
            f"{subject} lacks {', '.join(names[:_NAMES_SHOWN])}{more}. "
            "Download it again, or check that config.json belongs to it."
        )
