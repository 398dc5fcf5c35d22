"""Says how a checkpoint is quantised. The server, `plan` and `verify` all ask here."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_cohere.weights.config_file import checkpoint_file
from sglang_cohere.weights.gguf.header import tensor_types
from sglang_cohere.weights.text_files import read_object

# MLX writes its settings twice, and only `quantization` is sure to list single modules.
_CONFIG_KEYS = ("quantization", "quantization_config", "compression_config")
# Older exporters keep the settings beside config.json, and name no method there.
_SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_OTHER_NAMES = {
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}


def stored_quantization(
    config: Mapping[str, Any], model: str, revision: str | None = None
) -> dict[str, Any] | None:
    """The exporter's settings, or None. `model` is what `read_config` takes, and gave `config`."""
    text_config = config.get("text_config") or {}
    for key in _CONFIG_KEYS:
        if isinstance(settings := config.get(key) or text_config.get(key), Mapping) and settings:
            return _unwrapped(settings)
    if Path(model).suffix == ".json":
        model = str(Path(model).parent)
    for name, method in _SETTINGS_FILES.items():
        if file := checkpoint_file(model, name, revision):
            return {"quant_method": method, **_unwrapped(read_object(file))}
    return None


def method_of(settings: Mapping[str, Any]) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    # MLX names no method.
    unnamed = "mlx" if {"bits", "group_size"} <= settings.keys() else "an unnamed method"
    method = str(settings.get("quant_method", unnamed)).lower()
    return _OTHER_NAMES.get(method, method)


def fewest_bits(settings: Mapping[str, Any]) -> int:
    """A lower bound on the bits of a weight's code."""
    if method_of(settings) == "gguf":
        bits = {name: 8 * size // weights for name, weights, size in tensor_types().values()}
        return min((bits.get(kind, 1) for kind in settings.get("types", {}).values()), default=1)
    return 8 if settings.get("bits") == 8 or method_of(settings) == "fp8" else 2


def stated_bits(settings: Mapping[str, Any]) -> float | None:
    """The bits of a weight, scales included, where the settings name one width for all."""
    method = method_of(settings)
    if method == "compressed-tensors":
        groups = (settings.get("config_groups") or {}).values()
        widths = [stated_bits(group.get("weights") or {}) for group in groups]
        return max(filter(None, widths), default=None)
    if method == "bitsandbytes":
        return 8 if settings.get("load_in_8bit") else 4.5
    if method in ("fp8", "modelopt"):
        return 4.5 if re.search("FP4|W4", str(settings.get("quant_algo"))) else 8
    bits = settings.get("bits") or settings.get("w_bit") or settings.get("num_bits")
    if not isinstance(bits, int | float):
        return None
    group = settings.get("group_size") or settings.get("q_group_size")
    # A group has a 16-bit scale, and in MLX's files a 16-bit offset too.
    has_offsets = method == "mlx" and settings.get("mode", "affine") == "affine"
    return bits + (16 * (1 + has_offsets) / group if isinstance(group, int) and group > 0 else 0)


def _unwrapped(settings: Mapping[str, Any]) -> dict[str, Any]:
    """ModelOpt nests its settings one level deeper."""
    inner = settings.get("quantization")
    return dict(inner if isinstance(inner, Mapping) and inner else settings)
