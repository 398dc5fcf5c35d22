"""Puts a checkpoint's weights into a model's parameters, and checks that the two match."""

from collections.abc import Iterable
from typing import Any

from sglang.srt.model_loader.weight_utils import default_weight_loader, maybe_remap_kv_scale_name
from torch import nn

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.reader import Reader
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes, sources_of
from sglang_cohere.weights.tensor_checks import (
    PLAIN_DTYPES,
    check_complete,
    check_plain,
    check_tied,
    is_inert,
)

# Quantisation methods also create parameters that a checkpoint may leave out.
_REQUIRED_LEAVES = {"weight", "qweight", "qzeros", "scales", "weight_packed"}
# Scales may be left out only where SGLang quantises while loading.
_SCALE_LEAVES = {"weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"}


def fill_parameters(
    model: nn.Module,
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Weights]],
    *,
    whole: bool,
    reader: Reader | None = None,
) -> None:
    """Loads each tensor as it arrives. With `whole`, every weight must arrive."""
    subject = f"The {reader.name} checkpoint" if reader else "The checkpoint"
    required = _REQUIRED_LEAVES | (_SCALE_LEAVES if reader else set())
    parameters = dict(model.named_parameters())
    destinations = {
        source: (parameter, part)
        for name, parameter in parameters.items()
        for source, part in sources_of(name, spec).items()
    }
    shapes = checkpoint_shapes(spec)
    missing = {
        name for name in destinations if name in shapes or name.rpartition(".")[2] in required
    }
    tied_copies = {}

    for name, tensor in tensors:
        if spec.tied_head and name in (EMBEDDING, HEAD):
            tied_copies[name] = tensor  # Mapped from the file, so this takes no memory.
        if name.endswith(("k_scale", "v_scale", "kv_scale")):
            name = maybe_remap_kv_scale_name(name, parameters)
            if name is None:
                continue  # This KV cache takes no scales, and SGLang has said so.
        if name not in destinations:
            if name in tied_copies or is_inert(name, tensor):
                continue
            what = "a bias that is not zero" if name.endswith("bias") else "a tensor"
            raise CheckpointError(
                f"{subject} holds {name}, {what} for which this config.json has no place."
            )
        parameter, part = destinations[name]
        if name in shapes and (parameter.dtype in PLAIN_DTYPES or hasattr(parameter, "is_packed")):
            check_plain(name, tensor, shapes[name])
        _load(name, parameter, tensor, part)
        missing.discard(name)

    if whole:
        check_complete(subject, missing)
    check_tied(tied_copies)


def _load(name: str, parameter: Any, tensor: Weights, part: tuple[Any, ...]) -> None:
    loader = getattr(parameter, "weight_loader", default_weight_loader)
    try:
        loader(parameter, tensor, *part)
    except (AssertionError, FloatingPointError, RuntimeError) as error:
        raise CheckpointError(
            f"{name} with shape {tuple(tensor.shape)} could not be loaded: {error}"
        ) from error
