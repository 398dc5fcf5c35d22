"""SGLang's ways to read and write a rank's parameters by name, which our blocks join and pack."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS, is_ours

if TYPE_CHECKING:
    from torch import Tensor


def choose_loader(
    stock: Callable[..., Any], load_config: Any, model_config: Any = None, **options: Any
) -> Any:
    """Swaps in a loader that reads a rank's own files as a checkpoint.

    Why: SGLang's copies by parameter name, and our blocks have no `qkv_proj` or `o_proj`.
    Remove when: `ShardedStateLoader` calls a method of the model.
    """
    loader = stock(load_config, model_config, **options)
    if type(loader).__name__ != "ShardedStateLoader" or not is_ours(model_config.hf_config):
        return loader
    # With one of SGLang's quantisation methods, the layers and their names are SGLang's.
    if model_config.quantization or model_config.model_impl not in OUR_IMPLEMENTATIONS:
        return loader
    from sglang_cohere.host.model.sharded_loader import loader_for

    return loader_for(loader, model_config)


def update_directly(
    stock: Callable[..., None], model: Any, tensors: Iterable[tuple[str, "Tensor"]]
) -> None:
    """Takes a direct update under SGLang's or the checkpoint's names.

    Why: SGLang copies by parameter name, and our blocks have no `qkv_proj` or `o_proj`.
    Remove when: `_model_load_weights_direct` calls a method of the model.
    """
    if not type(model).__module__.startswith("sglang_cohere.") or model.quant_config:
        stock(model, tensors)
    else:
        model.load_rank_weights(tensors)
