"""SGLang's ways to replace a rank's parameters, which our blocks join and pack."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from torch import Tensor

from sglang_cohere.host.model.served import ServedModel


def update_directly(
    stock: Callable[..., None], model: Any, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Takes a direct update under SGLang's or the checkpoint's names.

    Why: SGLang copies by parameter name, and our blocks have no `qkv_proj` or `o_proj`.
    Remove when: `_model_load_weights_direct` calls a method of the model.
    """
    if not isinstance(model, ServedModel) or model.quant_config:
        stock(model, tensors)
    else:
        model.load_rank_weights(tensors)


def check_before_update(
    stock: Callable[..., Any],
    updater: Any,
    model_path: str,
    load_format: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Refuses a checkpoint on disk that is incomplete or does not fit, before anything changes.

    Why: SGLang loads what there is, and a mix of two models then serves. After an error it reloads
    the first checkpoint, which undoes earlier updates.
    Remove when: `update_weights_from_disk` lets the model check the tensors first.
    """
    model = updater.get_model()
    is_filtered = any(args[:1]) or kwargs.get("weight_name_filter")
    if not isinstance(model, ServedModel) or is_filtered:
        return stock(updater, model_path, load_format, *args, **kwargs)
    config = copy.copy(updater.model_config)
    config.model_path = model_path
    try:
        loader = get_model_loader(LoadConfig(load_format=load_format), config)
        if isinstance(loader, DefaultModelLoader):
            source = DefaultModelLoader.Source.init_new(config, model)
            model.loader.check_replacement(loader._get_weights_iterator(source))
    except Exception as error:  # Whatever keeps it from being read, the old weights stay.
        return False, f"The update is refused, and nothing has changed. {error}"
    success, message = stock(updater, model_path, load_format, *args, **kwargs)
    model.loader.has_stored_tables |= success
    return success, message
