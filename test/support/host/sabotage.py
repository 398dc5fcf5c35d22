"""Ways in which the plugin fails to load or to attach. Each runs in a process of its own."""

import importlib.metadata
import pickle
import sys
from unittest import mock

from sglang_cohere import plugin
from sglang_cohere.host.attaching import attach_now, require_attached
from support.host.resolving import resolved_arguments


class _FailingImport:
    def __init__(self, module):
        self._module = module
        sys.modules.pop(module, None)
        sys.meta_path.insert(0, self)

    def find_spec(self, name, *_):
        if name == self._module:
            raise ImportError(f"{name} is sabotaged")


def _break_offer_methods():
    target = "sglang_cohere.host.plugin_loading.offer_methods"
    mock.patch(target, side_effect=RuntimeError("sabotaged")).start()


def _break_a_first_import():
    """The module stays importable by name, as a pickle needs it, but not from `register`."""
    entrances = sys.modules["sglang_cohere.host.plugin_loading"]
    error = ImportError("sabotaged")
    mock.patch.object(entrances, "attach_for_launch", side_effect=error).start()


FAULTS = {
    "offer_methods": _break_offer_methods,
    "an import of register": _break_a_first_import,
    "a hook's module": lambda: _FailingImport("sglang_cohere.host.model.registry"),
}


def resolve_after(fault, path, loads_plugins):
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.plugins import load_plugins

    FAULTS[fault]()
    if loads_plugins:
        load_plugins()
    return model_config_of(resolved_arguments(path, [])).hf_config.architectures


def resolve_on(version, path):
    """The installed SGLang says that it is of this version."""
    from sglang.srt.arg_groups.model_override_base import model_config_of

    stock = importlib.metadata.version
    importlib.metadata.version = lambda name: version if name == "sglang" else stock(name)
    return model_config_of(resolved_arguments(path, [])).hf_config.architectures


def receive_after(fault, pickled):
    FAULTS[fault]()
    pickle.loads(pickled)


def register_without_steps():
    _FailingImport("sglang_cohere.host.plugin_loading")
    _FailingImport("sglang.srt.arg_groups.resolution_hooks")
    plugin.register()


def attach_beside_another_plugin(hooks, kind, name):
    """The other plugin hooks the function of this name, which is the target of one of ours."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = next(hook.path for hook in hooks if hook.path.endswith(f".{name}"))
    HookRegistry.register(target, lambda *_, **__: None, HookType(kind))
    load_plugins()
    attach_now(*hooks)
    require_attached()
    return True
