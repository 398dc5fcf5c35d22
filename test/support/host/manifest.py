"""Attaches every hook of the manifest in this process, and reports on each."""

import importlib
import inspect
import pkgutil
import re
import sys
from unittest.mock import Mock

import sglang_cohere
from sglang_cohere.host import manifest
from sglang_cohere.host.attaching import attach, find_problem, sglangs_method
from sglang_cohere.host.cpu import manifest as cpu_manifest

GROUPS = {
    f"{module.__name__}.{name}": rows
    for module in (manifest, cpu_manifest)
    for name, rows in vars(module).items()
    if isinstance(rows, tuple) and rows is not manifest.SAFE_DEFAULTS
}
HOOKS = list(dict.fromkeys(hook for rows in GROUPS.values() for hook in rows))
PRIVATE_NAMES = manifest.PRIVATE_NAMES | cpu_manifest.PRIVATE_NAMES


def inspect_every_hook():
    from sglang.srt.plugins.hook_registry import HookRegistry

    # The GPU's NGRAM worker imports this, which needs CUDA.
    sys.modules.update(dict.fromkeys(("sgl_kernel", "sgl_kernel.speculative"), Mock()))
    hooks = [hook for hook in HOOKS if hook.kind != "wrap"]
    findings = {
        "overrides": _private_overrides(),
        "signatures": {hook: _signature_problem(hook) for hook in hooks},
        "before": {hook: find_problem(hook) for hook in hooks},
    }
    attach(hooks)
    HookRegistry.apply_hooks()
    return findings | {"after": {hook: _attachment_problem(hook) for hook in hooks}}


def _attachment_problem(hook):
    if hook.kind == "override" and not hook.load().__module__.startswith("sglang_cohere."):
        return "our class does not override it"
    return find_problem(hook)


def _signature_problem(hook):
    ours = hook.load()
    if hook.kind == "step":
        return _binding_problem(ours, ["server_args", "previous"], [])
    theirs = sglangs_method(hook) if hook.kind == "override" else pkgutil.resolve_name(hook.path)
    if inspect.isclass(theirs):
        return None if issubclass(ours, theirs) else "our class does not extend it"
    parameters = inspect.signature(getattr(theirs, "__func__", theirs)).parameters
    leading, _, named = re.search(r"\((.*)\)", hook.target)[1].partition("*")
    leading = re.findall(r"\w+", leading)
    named = re.findall(r"\w+", named)
    if list(parameters)[: len(leading)] != leading or not parameters.keys() >= set(named):
        return f"its parameters are {list(parameters)}"

    # Ours must take all that SGLang can pass. Where the row names keywords, SGLang passes those.
    keywords = [
        name
        for name, parameter in list(parameters.items())[len(leading) :]
        if named or parameter.kind is parameter.KEYWORD_ONLY or _is_passed_by_name(ours, name)
    ]
    positional = [name for name in parameters if name not in keywords]
    first = ["result or original"] if hook.kind in ("after", "around") else []
    return _binding_problem(ours, first + positional, keywords)


def _is_passed_by_name(ours, name):
    parameter = inspect.signature(ours).parameters.get(name)
    return parameter and parameter.kind is parameter.KEYWORD_ONLY


def _binding_problem(ours, positional, keywords):
    try:
        inspect.signature(ours).bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return f"our function cannot take {positional} and {keywords}: {error}"
    return None


def _private_overrides():
    """Each private method of SGLang's that one of our classes overrides, as a row would name it."""
    found = set()
    for module in pkgutil.walk_packages(sglang_cohere.__path__, "sglang_cohere."):
        if module.name.split(".")[1] not in ("host", "layers", "models"):
            continue
        for own in vars(importlib.import_module(module.name)).values():
            if not inspect.isclass(own) or own.__module__ != module.name:
                continue
            prefix = f"{module.name.removeprefix('sglang_cohere.host.')}:{own.__name__}"
            names = _private_methods(own, "sglang_cohere.") & _private_methods(own, "sglang.")
            found |= {f"{prefix}.{name}" for name in names}
    return found


def _private_methods(own, package):
    bases = [base for base in own.__mro__ if base.__module__.startswith(package)]
    return {
        name
        for base in bases
        for name, value in vars(base).items()
        if re.match("_[a-z]", name) and (callable(value) or hasattr(value, "__get__"))
    }
