"""A loaded model's packed matrices and other parameters, in a form that can be saved."""

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sglang_cohere.cpu.experts import PackedExperts
from sglang_cohere.cpu.matrices.packed import Snapshot
from sglang_cohere.cpu.matrices.storage import Matrix
from sglang_cohere.cpu.memory import touch_pages

# Raise it when the same checkpoint gives another snapshot. test/formats/test_packed_layout.py
# fails until that is done.
LAYOUT_VERSION = 1


def snapshot_of(model: nn.Module) -> Snapshot:
    return {
        "matrices": {name: matrix.snapshot() for name, matrix in _matrices(model).items()},
        "parameters": {name: value.data for name, value in _plain_parameters(model).items()},
    }


def restore(model: nn.Module, snapshot: Snapshot) -> None:
    """The model must have been built with the same settings, and must not have served yet."""
    for name, matrix in _matrices(model).items():
        matrix.restore(snapshot["matrices"][name])
    for name, parameter in _plain_parameters(model).items():
        parameter.data.copy_(snapshot["parameters"][name])
    for module in model.modules():
        if isinstance(module, PackedExperts):
            module.forget_addresses()
            # Warm-up misses some experts, and the system drops unmapped pages first.
            for tensor in _tensors(snapshot_of(module)):
                touch_pages(tensor)


def bytes_of(snapshot: Snapshot) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in _tensors(snapshot)}.values())


def _tensors(snapshot: Snapshot) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(snapshot) if isinstance(leaf, Tensor)]


def _matrices(model: nn.Module) -> dict[str, Matrix]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Matrix)}


def _plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if not hasattr(p, "is_packed")}
