"""Turns a checkpoint's tensors into what this launch's layers take."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_cohere.cpu.matrices.quantised import Weights
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.formats.choice import read_matrices
from sglang_cohere.weights.mlx_on_gpu import for_gpu
from sglang_cohere.weights.spellings import usual_tensors


def for_runtime(
    tensors: Iterable[tuple[str, Tensor]], spec: ModelSpec, runtime: Runtime
) -> Iterable[tuple[str, Weights]]:
    if spec.vision or spec.experts:
        tensors = usual_tensors(tensors)
    stream: Iterable[tuple[str, Weights]] = tensors
    if runtime.reader and runtime.packed:
        stream = read_matrices(runtime.reader, spec, tensors)
    elif runtime.reader and runtime.reader.name == "MLX":
        stream = for_gpu(read_matrices(runtime.reader, spec, tensors), torch.get_default_dtype())
    return ((name, weights) for name, weights in stream if runtime.holds(name))


def forget_mlx_names(runtime: Runtime, quant_config: Any) -> None:
    """SGLang 1.0 takes a stored `.weight` for an unquantised one, but MLX names its codes so."""
    is_mlx = runtime.reader and runtime.reader.name == "MLX"
    if is_mlx and hasattr(quant_config, "set_checkpoint_tensor_names"):
        quant_config.set_checkpoint_tensor_names(None)


def stack_gguf_experts(model: Any) -> None:
    """SGLang's GGUF method only collects the experts, and leaves this step to the model."""
    for module in model.modules():
        if hasattr(module, "w13_qweight_type"):
            module.materialize_gguf_weights()
