"""The hooks that tell SGLang's loaders where a Cohere model's tensors lie."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS
from sglang_cohere.host.launch.plan import LaunchPlan, plan_of
from sglang_cohere.weights.errors import CheckpointError


def choose_loader(
    stock: Callable[..., Any], load_config: Any, model_config: Any = None, **options: Any
) -> Any:
    """Swaps in a loader that reads a rank's own files as a checkpoint.

    Why: SGLang's copies by parameter name, and our blocks have no `qkv_proj` or `o_proj`.
    Remove when: `ShardedStateLoader` calls a method of the model.
    """
    loader = stock(load_config, model_config, **options)
    if type(loader).__name__ != "ShardedStateLoader" or not (plan := plan_of(model_config)):
        return loader
    # With one of SGLang's quantisation methods, the layers and their names are SGLang's.
    if model_config.quantization or model_config.model_impl not in OUR_IMPLEMENTATIONS:
        return loader
    from sglang_cohere.host.model.weights.sharded_loader import loader_for

    return loader_for(loader, model_config, plan)


def read_weights(stock: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
    """Reads a rank's own files or the GGUF file that a folder stands for, or watches SGLang read.

    Why: the folder holds no weights, and safetensors does not say which file is cut off.
    Remove when: `prepare_files` and `choose_loader` go, and SGLang names a file that is damaged.
    """
    if not (plan := plan_of(source.model_config)):
        return stock(loader, source, **options)
    from sglang_cohere.host.model.weights.sharded_loader import RankFileLoader
    from sglang_cohere.weights.gguf.folder import read_tensors, stands_for_gguf

    if isinstance(loader, RankFileLoader):
        return loader.tensors(plan.spec)
    if stands_for_gguf(folder := Path(source.model_or_path)):
        return read_tensors(folder)
    return _naming_damaged_file(stock(loader, source, **options), loader, source, plan)


def list_files(loader: Any, model_config: Any, model: Any) -> None:
    """Tells our model which files its weights come from, so that it finds its packed copy.

    Why: a model gets only the tensors, and would have to read them all at every start.
    Remove when: `load_weights` is told the files.
    """
    from sglang.srt.model_loader.loader import DefaultModelLoader

    from sglang_cohere.host.model.served import ServedModel
    from sglang_cohere.weights.gguf.folder import stands_for_gguf, stored_files

    if not isinstance(model, ServedModel) or not model.runtime.packed:
        return
    if stands_for_gguf(folder := Path(model_config.model_path)):
        model.loader.files = stored_files(folder)
    elif type(loader) is DefaultModelLoader:
        sources = loader.resolve_model_weights(model_config, model)
        model.loader.files = [Path(file) for source in sources for file in source.weight_files]


def _naming_damaged_file(
    tensors: Iterator[Any], loader: Any, source: Any, plan: LaunchPlan
) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        yield from tensors
    except SafetensorError:
        kind = plan.reader.name if plan.reader else "safetensors"
        for file in loader._prepare_weights(source.model_or_path, source.revision, False)[1]:
            try:
                safe_open(file, "pt")
            except SafetensorError as error:
                raise CheckpointError(
                    f"{file} of this {kind} checkpoint is cut off or damaged ({error}). "
                    "Download it again."
                ) from None
        raise
