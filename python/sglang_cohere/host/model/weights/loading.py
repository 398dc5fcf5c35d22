"""A weight's way into a model: files, names, this rank's share, format, device."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.cpu.memory import release_freed_memory
from sglang_cohere.host.launch.prompt_cache import prompt_folder
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.host.model.weights.calibration import calibrating, passage_ids
from sglang_cohere.host.model.weights.packed_copy import PackedCopy
from sglang_cohere.host.model.weights.parameters import fill_parameters
from sglang_cohere.settings import PROMPT_CACHE
from sglang_cohere.weights.formats.choice import checked_as_quantised, read_matrices
from sglang_cohere.weights.mlx_on_gpu import for_gpu
from sglang_cohere.weights.names import Shapes, checkpoint_shapes
from sglang_cohere.weights.packed_cache import packed_folder
from sglang_cohere.weights.spellings import usual_tensors
from sglang_cohere.weights.tensor_checks import check_tied, is_inert, is_of_table
from sglang_cohere.weights.updates import check_update

Tensors = Iterable[tuple[str, Tensor]]


class WeightLoader:
    """The first load must be whole. A running model may then be sent weights a few at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._spec = runtime.stage.spec
        self._quantised_shapes: Shapes = {}
        self._dtype = torch.get_default_dtype()
        self.has_loaded = False
        self.loads = 0
        """How often weights have begun to arrive."""
        self.has_stored_tables = False
        """Whether the embedding and the head are those of the checkpoint at the model's path."""
        self.files: Sequence[Path] = ()
        """The files that the first load reads, if SGLang's loader has them."""

    def load(self, model: Any, from_files: Tensors) -> None:
        self.loads += 1
        if self.has_loaded:
            self._fill(model, self._weights(from_files))
        else:
            self._load_first(model, from_files)
            self.has_stored_tables = True
        release_freed_memory()
        self.has_loaded = True

    def check_replacement(self, from_files: Tensors) -> None:
        """Raises CheckpointError unless these tensors can take the place of all of the model's."""
        self._check_update(dict(usual_tensors(from_files)), whole=True)

    def _load_first(self, model: Any, from_files: Tensors) -> None:
        runtime = self._runtime
        passage = passage_ids(self._spec) if runtime.packed and runtime.packed.calibrated else []
        root = packed_folder() if runtime.packed and self.files else None
        copy = PackedCopy(model, root, self.files, passage) if root else None
        if copy and (shapes := copy.load()) is not None:
            self._quantised_shapes = shapes
            return
        weights = self._weights(from_files)
        if passage:
            weights = calibrating(weights, model.model, model.lm_head, runtime, passage)
        self._fill(model, _with_progress(weights, runtime) if runtime.packed else weights)
        if copy:
            copy.save(self._quantised_shapes)

    def _weights(self, from_files: Tensors) -> Iterable[tuple[str, Weights]]:
        named = self._checked(usual_tensors(from_files))
        held = ((name, tensor) for name, tensor in named if self._runtime.holds(name))
        return _decoded(held, self._runtime)

    def _fill(self, model: Any, weights: Iterable[tuple[str, Weights]]) -> None:
        reader = self._runtime.reader
        fill_parameters(model, self._spec, weights, whole=not self.has_loaded, reader=reader)
        _stack_gguf_experts(model)

    def _checked(self, named: Tensors) -> Tensors:
        """These checks see the whole checkpoint, because one rank's share is too little."""
        if self.has_loaded:
            self._check_update(tensors := dict(named), whole=False)
            self.has_stored_tables &= not any(map(is_of_table, tensors))
            named = tensors.items()
        elif self._runtime.reader:
            named = self._noting_shapes(named)
        decoder = self._runtime.decoder
        return checked_as_quantised(decoder, self._spec, named) if decoder else named

    def _noting_shapes(self, named: Tensors) -> Tensors:
        for name, tensor in named:
            if not is_inert(name, tensor):
                self._quantised_shapes[name] = tuple(tensor.shape)
            yield name, tensor

    def _check_update(self, tensors: dict[str, Tensor], whole: bool) -> None:
        runtime = self._runtime
        if prompt_folder() and not runtime.packed:
            raise ValueError(f"On a GPU, {PROMPT_CACHE.name} would keep the old weights' keys.")
        # Trainers send SGLang's methods tensors of their own making, which only those know.
        is_known = whole or not runtime.quant_config
        if is_known and (self._quantised_shapes or not runtime.reader):
            check_update(tensors, self._spec, self._dtype, self._quantised_shapes, whole=whole)
        elif self._spec.tied_head:
            check_tied(tensors)
        if runtime.decoder:
            matrices = dict(read_matrices(runtime.decoder, self._spec, tensors.items()))
            check_update(matrices, self._spec, self._dtype)


def _decoded(tensors: Tensors, runtime: Runtime) -> Iterable[tuple[str, Weights]]:
    if not runtime.decoder:
        return tensors
    matrices = read_matrices(runtime.decoder, runtime.stage.spec, tensors)
    return matrices if runtime.packed else for_gpu(matrices, torch.get_default_dtype())


def _with_progress(
    weights: Iterable[tuple[str, Weights]], runtime: Runtime
) -> Iterable[tuple[str, Weights]]:
    total = sum(map(runtime.holds, checkpoint_shapes(runtime.stage.spec)))
    is_shown = runtime.shard.rank == 0
    return tqdm(weights, "Packing weights", total, mininterval=5, delay=5, disable=not is_shown)


def _stack_gguf_experts(model: Any) -> None:
    """SGLang's GGUF method only collects the experts, and leaves this step to the model."""
    for module in model.modules():
        if hasattr(module, "w13_qweight_type"):
            module.materialize_gguf_weights()
