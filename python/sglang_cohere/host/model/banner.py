"""The start-up lines that say what serves."""

import logging

import torch
from sglang.srt.runtime_context import get_device

from sglang_cohere.cpu.library import active_library
from sglang_cohere.host.model.runtime import Runtime

logger = logging.getLogger(__name__)

# Its positions, layers and width.
_EARLY_R7B = (8192, 32, 4096)


def announce(model_class: type, runtime: Runtime) -> None:
    spec = runtime.stage.spec
    if runtime.shard.rank != 0 or not runtime.stage.is_first:
        return
    logger.info(
        "sglang-cohere serves %s.%s: layers %s; window %s; attention backend %s; %s",
        model_class.__module__,
        model_class.__name__,
        spec.layer_pattern + (f", {e.active} of {e.count} experts" if (e := spec.experts) else ""),
        spec.window or "none",
        " and ".join(dict.fromkeys(runtime.backends)),
        _kernels(runtime),
    )
    stated = runtime.plan.stated_context_length
    if spec.context_length > stated:
        logger.warning(
            "sglang-cohere: --context-length lifts the %d positions of config.json to %d. "
            "Answers are good only as far as the model was trained (Command R7B: 128k).",
            stated,
            spec.context_length,
        )
    elif (stated, len(spec.layers), spec.hidden_size) == _EARLY_R7B and spec.rotary_only_in_window:
        logger.info(
            "sglang-cohere: config.json gives %d positions. Early Command R7B copies say so of a "
            "128k model; --context-length 131072 lifts the limit.",
            stated,
        )
    if torch.get_default_dtype() == torch.float16 and not runtime.packed:
        logger.warning(
            "sglang-cohere: float16 activations can overflow. If replies are garbled or logprobs "
            "are not finite, start with --dtype bfloat16."
        )


def _kernels(runtime: Runtime) -> str:
    if runtime.triton:
        products = "our products in decode" if runtime.triton_products else "SGLang's products"
        return f"our Triton kernels; {products}"
    if not (storage := runtime.packed):
        return f"SGLang's {get_device().device} kernels"
    products = "joined, packed matrices"
    if storage.checkpoint_format:
        products = f"packed matrices as the {storage.checkpoint_format} checkpoint has them"
        if storage.quantization:
            products += f", the others in {storage.quantization}"
    elif storage.quantization:
        products += f" in {storage.quantization}"
    elif storage.uses_amx:
        products += ", with AMX for long prompts"
    instruction_set = active_library().instruction_set
    return f"instruction set {instruction_set} on {torch.get_num_threads()} threads; {products}"
