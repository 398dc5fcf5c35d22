"""The hooks that make SGLang's LoRA right for a Cohere model. They attach only with LoRA on."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method
from sglang.srt.lora.dense.plan import DenseLoraKind
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_model, get_parallel
from torch import Tensor

from sglang_cohere.weights.gguf.folder import read_tensors, stands_for_gguf
from sglang_cohere.weights.lora.adapters import (
    AdapterError,
    adapter_folder,
    complete,
    read_adapter_config,
    read_adapter_tensors,
    scaling_of,
    table_of,
    with_listed_targets,
)
from sglang_cohere.weights.lora.saved_tables import check_saved_tables


def read_config(_stock: Callable[..., Any], config: Any, *_: Any) -> Any:
    """Reads adapter_config.json as editors and PEFT save it, and checks its values.

    Why: SGLang stops at a byte order mark or a pattern in `target_modules`, takes any value for the
    rank and alpha, takes a GGUF file for an id on the Hub, and skips a tensor that is no target.
    Remove when: `get_lora_config` does none of these.
    """
    return read_adapter_config(adapter_folder(config.path))


def load_from_tensors(
    stock: Callable[..., Any],
    manager: Any,
    reference: Any,
    tensors: Mapping[str, Tensor],
    config: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Treats an adapter that arrives as tensors like one in a folder.

    Why: SGLang skips a tensor that `target_modules` does not list, and stops at a pattern there.
    Remove when: `read_config` and `check_adapter` go.
    """
    try:
        config = with_listed_targets(config, tensors)
        _check_tables(tensors, manager)
    except AdapterError as error:
        return manager.create_lora_update_result(success=False, error_message=str(error))
    return stock(manager, reference, tensors, config, *args, **kwargs)


def keep_adaptable(names: set[str], model: Any) -> set[str]:
    """Narrows "all" to the modules that take adapters.

    Why: SGLang also finds a vision tower's layers and the experts, and then stops the start.
    Remove when: a model can rule modules out.
    """
    mlp = () if model.spec.experts else ("gate_up_proj", "down_proj")
    return names & {"qkv_proj", "o_proj", "embed_tokens", "lm_head", *mlp}


def check_adapter(adapter: Any) -> None:
    """Refuses an adapter that does not fit while it loads, and completes one that does.

    Why: a wrong shape stops the scheduler at the first request. v without q, rsLoRA's scaling,
    per-module ranks and a changed embedding are ignored.
    Remove when: `LoRAAdapter` checks its tensors and reads those keys.
    """
    adapter.scaling = scaling_of(adapter.config.hf_config)
    spec = adapter.base_model.spec
    groups = [layer.weights for layer in adapter.layers]
    for tensors in (*groups, adapter.embedding_layers):
        complete(tensors, spec, adapter.config.r)
    if not any(groups) and not adapter.embedding_layers:
        raise AdapterError("The adapter holds no tensor for this model's layers.")
    if path := adapter.config.path:
        _check_tables(read_adapter_tensors(adapter_folder(path)), adapter)


def _check_tables(tensors: Mapping[str, Tensor], owner: Any) -> None:
    """A rank holds only a rounded share of a table, or none. So all ranks read the checkpoint."""
    if saved := {name: tensor for name, tensor in tensors.items() if table_of(name)}:
        model = owner.base_model
        checkpoint = _read_checkpoint(owner.load_config) if model.loader.has_stored_tables else None
        check_saved_tables(saved, checkpoint, model.spec, model.runtime.reader)


def _read_checkpoint(load_config: Any) -> Iterable[tuple[str, Tensor]] | None:
    flags = get_model()
    if flags.load_format == "sharded_state":
        return None
    if stands_for_gguf(folder := Path(flags.model_path)):
        return read_tensors(folder)
    loader = DefaultModelLoader(LoadConfig(download_dir=load_config.download_dir))
    return loader._get_weights_iterator(loader.Source(flags.model_path, flags.revision))


def survive_refusal(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps a later pipeline stage running after it has refused an adapter.

    Why: SGLang stops the server, since only the first stage replies. On one machine every
    stage checks the same file, so the first has refused it too.
    Remove when: `_run_lora_update` compares the stages' results.
    """
    from sglang.srt.managers.io_struct import LoRAUpdateOutput

    try:
        return stock(*args, **kwargs)
    except RuntimeError as error:
        is_refusal = str(error).startswith("LoadLoRAAdapterReqInput failed on a later PP stage")
        if not is_refusal or get_parallel().nnodes > 1:
            raise
        return LoRAUpdateOutput(success=False, error_message=str(error))


def multiply_quantised_head(stock: Callable[..., Tensor], head: Any, x: Tensor) -> Tensor:
    """Lets a wrapped head keep its quantisation method.

    Why: the wrapper multiplies by `weight` itself, whatever that holds.
    Remove when: `ParallelLMHeadWithLoRA.forward` calls `quant_method.apply`.
    """
    base = head.base_layer
    if not should_apply_lm_head_quant_method(base, base.quant_method):
        return stock(head, x)
    logits = base.quant_method.apply(base, x, None)
    if not head.lora_active:
        return logits
    return head.lora_backend.forward_with_base(
        head,
        x,
        lambda: logits,
        head.lm_head_A_buffer,
        head.lm_head_B_buffer,
        head.output_offset,
        head.lora_offsets,
        kind=DenseLoraKind.LM_HEAD,
        pruned_batch_info=head._get_lm_head_batch_info(len(x)),
    )
