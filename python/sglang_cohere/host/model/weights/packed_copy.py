"""Maps the weights that an earlier start has packed, or saves them for the next one."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel
from torch import nn

from sglang_cohere.cpu import snapshots
from sglang_cohere.cpu.matrices.packed import Snapshot
from sglang_cohere.cpu.memory import mapped_weights
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.settings import PACKED_CACHE
from sglang_cohere.spec import LayerSpec, ModelSpec, NormSpec
from sglang_cohere.weights.names import Shapes
from sglang_cohere.weights.packed_cache import Entry

logger = logging.getLogger(__name__)


class PackedCopy:
    """This rank's entry in the cache. `passage` is the tokens that calibrate the rounding."""

    def __init__(
        self, model: Any, root: Path, files: Sequence[Path], passage: Sequence[int]
    ) -> None:
        self._model = model
        self._runtime: Runtime = model.runtime
        self._entry = Entry(root, files, _settings(model, passage))
        self._claim = contextlib.ExitStack()

    def load(self) -> Shapes | None:
        """Fills the model if it can, and returns the shapes that `save` was given.

        Otherwise the entry stays claimed until `save`, so that other starts wait and do not pack.
        """
        saved = self._entry.read()
        if not _all_agree(self._runtime, saved is not None):
            self._claim_entry()
            saved = saved or self._entry.read()  # Another start may have packed it meanwhile.
            if not _all_agree(self._runtime, saved is not None):
                return None
            self._claim.close()
        assert saved
        self._restore(saved)
        logger.info("sglang-cohere maps the packed weights in %s", self._entry.folder)
        return saved["shapes"]

    def save(self, shapes: Shapes) -> None:
        """The model then serves from the file too, so that other servers share its pages."""
        with self._claim:
            self._save(shapes)

    def _claim_entry(self) -> None:
        """Ranks that calibrate together claim in order, or two launches could block each other."""
        parallel = get_parallel()
        for rank in itertools.product(range(parallel.pp_size), range(parallel.tp_size)):
            if rank == (parallel.pp_rank, parallel.tp_rank):
                self._claim.enter_context(self._entry.claimed())
            _all_agree(self._runtime, True)

    def _save(self, shapes: Shapes) -> None:
        kv_scales = {
            name: (layer.k_scale_float, layer.v_scale_float)
            for name, layer in _attention_layers(self._model).items()
        }
        snapshot = snapshots.snapshot_of(self._model) | {"shapes": shapes, "kv_scales": kv_scales}
        try:
            self._entry.write(snapshot)
        except OSError as error:
            logger.warning(
                "sglang-cohere cannot keep the packed weights in %s (%s), so the next start packs "
                "them again. Set %s to another folder, or to 0.",
                self._entry.folder.parent,
                error,
                PACKED_CACHE.name,
            )
            return
        logger.info(
            "sglang-cohere wrote %.2f GB of packed weights to %s for later starts (%s=0 does not).",
            snapshots.bytes_of(snapshot) / 1e9,
            self._entry.folder,
            PACKED_CACHE.name,
        )
        if saved := self._entry.read():
            self._restore(saved)

    def _restore(self, saved: Snapshot) -> None:
        snapshots.restore(self._model, saved)
        for name, layer in _attention_layers(self._model).items():
            layer.k_scale_float, layer.v_scale_float = saved["kv_scales"][name]
        mapped_weights[self._model] = snapshots.bytes_of(saved)


def _settings(model: Any, passage: Sequence[int]) -> str:
    """All but the checkpoint's tensors that decides what this rank packs."""
    runtime: Runtime = model.runtime
    assert runtime.packed
    decisive = [
        _decisive_part(runtime.stage.spec, runtime.packed.calibrated),
        dataclasses.replace(runtime.packed, invariant=False),
        runtime.shard,
        runtime.stage.layers,
        runtime.block_form.name,
        runtime.plan.stored_quantization,
        passage,
    ]
    return json.dumps(decisive, default=repr, sort_keys=True)


def _decisive_part(spec: ModelSpec, calibrated: bool) -> ModelSpec:
    """Blanks the settings that change no packed byte."""
    spec = dataclasses.replace(spec, context_length=0, logit_scale=1)
    if calibrated:  # The passage runs through the layers, so their arithmetic counts.
        return spec
    return dataclasses.replace(
        spec,
        rope_theta=0,
        norm=NormSpec(0, subtract_mean=True),
        layers=(LayerSpec(None, rotary=True),) * len(spec.layers),
        experts=spec.experts
        and dataclasses.replace(spec.experts, active=0, sigmoid=True, normalise=True, scale=1),
    )


def _all_agree(runtime: Runtime, has_entry: bool) -> bool:
    """Ranks calibrate together, so all must pack again if one does."""
    if not (runtime.packed and runtime.packed.calibrated):
        return has_entry
    parallel = get_parallel()
    has_entry = all(parallel.tp_group.all_gather_object(has_entry))
    is_whole = runtime.stage.is_first and runtime.stage.is_last
    return has_entry if is_whole else all(parallel.pp_group.all_gather_object(has_entry))


def _attention_layers(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, RadixAttention)}
