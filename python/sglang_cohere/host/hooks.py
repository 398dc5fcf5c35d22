"""Attaching to SGLang, and noticing when that did not work."""

import importlib.metadata
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

logger = logging.getLogger(__name__)

SUPPORTED_VERSIONS = ">=0.5.23,<1.1"
HTTP_SERVER = "sglang.srt.entrypoints.http_server"
MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
# The values of --model-impl under which our classes serve.
OUR_IMPLEMENTATIONS = ("auto", "sglang")
# Each class, and its module in `models`.
ARCHITECTURES = {
    "CohereForCausalLM": "cohere2",
    "Cohere2ForCausalLM": "cohere2",
    "Cohere2MoeForCausalLM": "cohere2",
    "Cohere2VisionForConditionalGeneration": "vision",
    "AyaVisionForConditionalGeneration": "vision",
}


@dataclass(frozen=True)
class Hook:
    kind: Literal["before", "after", "around", "replace", "step"]
    target: str
    """A dotted path, or for a step its name in SGLang's argument pipeline."""
    function: Callable[..., Any]


_registered: list[Hook] = []
_refused: list[Hook] = []


def attach(*hooks: Hook) -> None:
    """Registers hooks, each once. One that SGLang refuses does not stop the others."""
    for hook in hooks:
        if is_attached(hook):
            continue
        try:
            _register(hook)
        except (ImportError, AttributeError, TypeError, ValueError):
            logger.exception("sglang-cohere cannot attach to %s", hook.target)
            _refused.append(hook)
        else:
            _registered.append(hook)


def attach_now(*hooks: Hook) -> None:
    """For hooks that come after SGLang has loaded its plugins."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    attach(*hooks)
    HookRegistry.apply_hooks()
    require_attached()


def is_attached(hook: Hook) -> bool:
    return hook in _registered or hook in _refused


def is_ours(hf_config: Any) -> bool:
    return any(name in ARCHITECTURES for name in hf_config.architectures or ())


def require_attached() -> None:
    """Stops a Cohere model's start if a hook is missing, which SGLang itself only logs.

    Several hooks call this, so the loss of any one of them is noticed.
    """
    missing = [hook.target for hook in _refused]
    missing += [hook.target for hook in _registered if not _is_applied(hook)]
    for target in missing:
        _import_owner(target)
    if missing:
        raise RuntimeError(
            f"sglang-cohere could not attach to SGLang {importlib.metadata.version('sglang')} at "
            f"{', '.join(missing)}, and would serve this model wrongly. "
            f"Install a supported version: pip install 'sglang{SUPPORTED_VERSIONS}'."
        )


def _import_owner(target: str) -> None:
    """Raises the error of a library that the target's module needs, such as a GPU's."""
    modules = itertools.takewhile(str.islower, target.split(".")[:-1])
    try:
        importlib.import_module(".".join(modules) or "sglang")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "sglang":
            raise


def _register(hook: Hook) -> None:
    if hook.kind == "step":
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook(hook.target)(hook.function)
    else:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(hook.target, hook.function, HookType(hook.kind))


def _is_applied(hook: Hook) -> bool:
    from sglang.srt.plugins.hook_registry import HookRegistry

    return hook.kind == "step" or hook.target in HookRegistry._patched
