"""Loads what `save_sharded_model` wrote, from our classes or from SGLang's own."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_cohere.host.launch.plan import LaunchPlan
from sglang_cohere.host.model.runtime import current_shard
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.rank_tensors import as_checkpoint_tensors


class RankFileLoader(DefaultModelLoader):
    def __init__(self, stock: Any, files: list[Path]) -> None:
        super().__init__(dataclasses.replace(stock.load_config, model_loader_extra_config={}))
        self._files = files

    def tensors(self, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
        for file in self._files:
            yield from as_checkpoint_tensors(load_file(file).items(), spec, current_shard(spec))


def loader_for(stock: Any, model_config: Any, plan: LaunchPlan) -> Any:
    """A CPU server saves its packed layout, which SGLang's loader can copy back as it is."""
    files = _rank_files(stock, model_config)
    is_packed = any(map(_is_packed, files))
    if plan.reader or (is_packed and plan.rounding):
        raise CheckpointError(
            "On a CPU, a sharded state cannot hold quantised weights. Load the checkpoint itself."
        )
    return stock if is_packed else RankFileLoader(stock, files)


def _rank_files(stock: Any, model_config: Any) -> list[Path]:
    parallel = get_parallel()
    folder = Path(stock._prepare_weights(model_config.model_path, model_config.revision))
    rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
    pattern = stock.pattern.format(rank=rank, part="*")
    if not (files := sorted(folder.glob(pattern))):
        raise CheckpointError(f"{folder} has no {pattern}. Use the --tp-size that saved it.")
    return files


def _is_packed(file: Path) -> bool:
    with safe_open(file, "pt") as stored:
        joined = (stored.get_slice(name) for name in stored.keys() if ".joined_" in name)  # noqa: SIM118
        return any(len(matrix.get_shape()) != 2 for matrix in joined)
