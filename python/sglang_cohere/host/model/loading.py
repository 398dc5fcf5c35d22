"""A weight's way into a model: files, names, this rank's share, format, device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.quantised import Weights
from sglang_cohere.cpu.memory import release_freed_memory
from sglang_cohere.host.model.calibration import calibrating
from sglang_cohere.host.model.parameters import fill_parameters
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.weights.formats.choice import checked_as_quantised, read_matrices
from sglang_cohere.weights.mlx_on_gpu import for_gpu
from sglang_cohere.weights.spellings import usual_tensors

Tensors = Iterable[tuple[str, Tensor]]


def load_weights(model: Any, runtime: Runtime, from_files: Tensors, *, is_first: bool) -> None:
    """The first load must be whole. A running server may be sent new weights a few at a time."""
    spec = runtime.stage.spec
    named = _under_usual_names(from_files, runtime)
    held = ((name, tensor) for name, tensor in named if runtime.holds(name))
    weights = _decoded(held, runtime)
    if is_first and runtime.packed and runtime.packed.calibrated:
        weights = calibrating(weights, model.model, model.lm_head, runtime)
    fill_parameters(model, spec, weights, whole=is_first, reader=runtime.reader)
    _stack_gguf_experts(model)
    release_freed_memory()


def _under_usual_names(tensors: Tensors, runtime: Runtime) -> Tensors:
    spec = runtime.stage.spec
    if spec.vision or spec.experts:
        tensors = usual_tensors(tensors)
    # One rank's share is too little to tell whether the checkpoint is quantised as it says.
    return checked_as_quantised(runtime.decoder, spec, tensors) if runtime.decoder else tensors


def _decoded(tensors: Tensors, runtime: Runtime) -> Iterable[tuple[str, Weights]]:
    if not runtime.decoder:
        return tensors
    matrices = read_matrices(runtime.decoder, runtime.stage.spec, tensors)
    return matrices if runtime.packed else for_gpu(matrices, torch.get_default_dtype())


def _stack_gguf_experts(model: Any) -> None:
    """SGLang's GGUF method only collects the experts, and leaves this step to the model."""
    for module in model.modules():
        if hasattr(module, "w13_qweight_type"):
            module.materialize_gguf_weights()
