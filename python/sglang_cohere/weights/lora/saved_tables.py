"""Compares the embedding and the head that PEFT saves beside an adapter with the checkpoint's."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.formats.choice import read_matrices
from sglang_cohere.weights.formats.reader import Reader
from sglang_cohere.weights.lora.adapters import AdapterError, table_of
from sglang_cohere.weights.names import EMBEDDING, HEAD
from sglang_cohere.weights.spellings import usual_tensors
from sglang_cohere.weights.tensor_checks import in_pieces, is_of_table

# How far a row may lie from the checkpoint's, as a share of its length. A trainer may have held it
# in bfloat16. Two bits move it by less than a half, and setting it anew by about its length.
_PLAIN_ROUNDING = 2**-8
_QUANTISED_ROUNDING = 0.5
_REMEDY = (
    "Merge the adapter into the weights or, if training left the table as it was, "
    "save it with save_embedding_layers=False."
)


def check_saved_tables(
    saved: Mapping[str, Tensor],
    checkpoint: Iterable[tuple[str, Tensor]] | None,
    spec: ModelSpec,
    reader: Reader | None,
) -> None:
    """PEFT would put these in the place of the model's tables, so they must be the same."""
    if checkpoint is None:
        raise AdapterError(
            f"The adapter holds {next(iter(saved))}, and the served table is from no checkpoint "
            f"that it could be compared with. {_REMEDY}"
        )
    stored = ((name, tensor) for name, tensor in usual_tensors(checkpoint) if is_of_table(name))
    tables: Mapping[str, Weights] = dict(read_matrices(reader, spec, stored) if reader else stored)
    for name, tensor in saved.items():
        table = tables[HEAD if table_of(name) == HEAD and not spec.tied_head else EMBEDDING]
        if difference := _difference(tensor, table):
            raise AdapterError(
                f"The adapter's {name} differs from this model's {difference}, and an adapter "
                f"cannot replace a table. {_REMEDY}"
            )


def _difference(saved: Tensor, table: Weights) -> str | None:
    # Trainers often cut off the rows that no token has.
    if saved.shape[1:] != tuple(table.shape[1:]) or len(saved) > len(table):
        return "in its shape"
    rounding = _PLAIN_ROUNDING if isinstance(table, Tensor) else _QUANTISED_ROUNDING
    usual_length = float(next(in_pieces(table)).norm(dim=1).mean())
    first = 0
    for rows, own in zip(in_pieces(saved), in_pieces(table), strict=False):
        own = own[: len(rows)].cpu()
        limit = rounding * own.norm(dim=1).clamp(min=usual_length)
        is_same = (rows.cpu() - own).norm(dim=1) <= limit
        if not is_same.all():
            return f"in the row of token {first + int(is_same.int().argmin())}"
        first += len(rows)
    return None
