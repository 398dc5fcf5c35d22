"""Serves Cohere's open models on stock SGLang. These names are the whole public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_cohere.evals.results import ResultError, read_results
    from sglang_cohere.host.chat.offline import OfflineChat
    from sglang_cohere.spec import ConfigError, ModelSpec, parse_spec
    from sglang_cohere.weights.config_file import read_config

__all__ = [
    "ConfigError",
    "ModelSpec",
    "OfflineChat",
    "ResultError",
    "parse_spec",
    "read_config",
    "read_results",
]

# They load on first use. An import that failed here would take the entry points with it, and
# SGLang would then serve its own Cohere class.
_MODULES = {
    **dict.fromkeys(("ConfigError", "ModelSpec", "parse_spec"), "spec"),
    **dict.fromkeys(("ResultError", "read_results"), "evals.results"),
    "OfflineChat": "host.chat.offline",
    "read_config": "weights.config_file",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
