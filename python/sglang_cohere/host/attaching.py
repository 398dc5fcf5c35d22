"""Attaches the manifest's hooks to SGLang, and notices when that did not work."""

import importlib.metadata
import inspect
import itertools
import pkgutil
from collections.abc import Iterable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sglang_cohere.host.manifest import EVERY_LAUNCH, SUPPORTED_VERSIONS, Hook

# Each hook that this process has asked for, with the error that kept it from being registered.
_asked: dict[Hook, Exception | None] = {}


def attach(hooks: Iterable[Hook]) -> None:
    """Registers each hook once. SGLang applies them when it has loaded its plugins."""
    for hook in hooks:
        if hook in _asked:
            continue
        _asked[hook] = None
        try:
            _register(hook)
        except Exception as error:  # It stops only a model that needs the hook.
            _asked[hook] = error


def attach_now(*hooks: Hook) -> None:
    """Attaches hooks after SGLang has loaded its plugins. Raises if one is not in place."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    attach(hooks)
    HookRegistry.apply_hooks()
    _require(hooks)


def were_asked_for(hooks: Iterable[Hook]) -> bool:
    return all(hook in _asked for hook in hooks)


def require_attached() -> None:
    """Stops a Cohere model's start if a hook is not in place, which SGLang itself only logs.

    Several hooks call this, so the loss of any one of them is noticed.
    """
    _require_supported_version()
    _require({*EVERY_LAUNCH, *_asked})


def find_problem(hook: Hook) -> str | None:
    """Looks at what SGLang would call, and not at what its registry says it has patched."""
    if error := _asked.get(hook):
        return repr(error)
    if hook.kind == "wrap":
        return None  # It raises by itself if what it wraps is gone.
    try:
        if hook.kind == "step":
            from sglang.srt.arg_groups.resolution_hooks import _HOOKS

            return None if hook.load() in _HOOKS.get(hook.path, ()) else "it was not registered"
        if hook.kind == "override":
            sglangs_method(hook)
            return None
        if _leads_to(pkgutil.resolve_name(hook.path), hook.load()):
            return None
    except (AttributeError, ImportError):
        _raise_library_error(hook.path)
        return "this SGLang has no such name"
    return "our hook is not in place; another plugin may have patched it"


def sglangs_method(hook: Hook) -> Any:
    """The method that an override replaces. Our class may have taken its base's name by now."""
    owner, _, name = hook.path.rpartition(".")
    for base in pkgutil.resolve_name(owner).__mro__:
        if name in vars(base) and base.__module__.startswith("sglang."):
            return vars(base)[name]
    raise AttributeError(hook.path)


def _register(hook: Hook) -> None:
    if hook.kind == "step":
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook(hook.path)(hook.load())
    elif hook.kind not in ("override", "wrap"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(hook.path, hook.load(), HookType(hook.kind))


def _require_supported_version() -> None:
    """Another SGLang may have every target, and still do something else in them."""
    installed = importlib.metadata.version("sglang")
    # A release candidate or a nightly build counts as its release.
    if Version(installed).base_version not in SpecifierSet(SUPPORTED_VERSIONS):
        raise RuntimeError(
            f"sglang-cohere does not support SGLang {installed}, and could serve this model "
            f"wrongly. Install a supported version (pip install 'sglang{SUPPORTED_VERSIONS}')."
        )


def _require(hooks: Iterable[Hook]) -> None:
    problems = {hook: problem for hook in hooks if (problem := find_problem(hook))}
    if problems:
        places = ", ".join(sorted({f"{hook.path} ({why})" for hook, why in problems.items()}))
        raise RuntimeError(
            f"sglang-cohere could not attach to SGLang {importlib.metadata.version('sglang')} at "
            f"{places}, and would serve this model wrongly. Install a supported version (pip "
            f"install 'sglang{SUPPORTED_VERSIONS}'), and remove any plugin that patches the same."
        ) from next(filter(None, map(_asked.get, problems)), None)


def _leads_to(target: Any, ours: Any) -> bool:
    """SGLang's wrapper holds its hook, and unless it replaces that, the function that it wraps."""
    if inspect.isclass(target):
        return issubclass(target, ours)
    waiting = [getattr(target, "__func__", target)]
    seen = set()
    while waiting:
        function = waiting.pop()
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            waiting += [cell.cell_contents for cell in function.__closure__ or ()]
    return ours in seen


def _raise_library_error(path: str) -> None:
    """Raises the error of a library that the target's module needs, such as a GPU's."""
    modules = itertools.takewhile(str.islower, path.split(".")[:-1])
    try:
        importlib.import_module(".".join(modules) or "sglang")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "sglang":
            raise
