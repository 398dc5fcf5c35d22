"""Loads the plugin in the processes where SGLang does not, so that its own class never serves."""

import os
from collections.abc import Callable
from typing import Any

from sglang_cohere.host import hooks
from sglang_cohere.host.launch import quantization

_ENTRY_POINT = "cohere"


def watch_arguments(register: Callable[[], None]) -> None:
    """Has `register` run before any flags are resolved.

    Why: SGLang's offline benchmarks load no plugins, but every process asks for its platform.
    Remove when: `resolve_once` loads the plugins.
    """

    def load_plugin(server_args: Any, previous: Callable[[Any], None]) -> None:
        from sglang.srt.plugins.hook_registry import HookRegistry

        if not hooks.is_attached(quantization.HOOKS[0]):
            allowed = os.environ.get("SGLANG_PLUGINS") or _ENTRY_POINT
            if _ENTRY_POINT in map(str.strip, allowed.split(",")):
                register()
                HookRegistry.apply_hooks()
        previous(server_args)

    quantization.offer_methods()
    hooks.attach(hooks.Hook("step", "handle_hardware_runtime_validation", load_plugin))


class LoadsPluginsOnArrival:
    """Travels with the flags, and loads the plugins in each process that unpickles them.

    Why: Ray's actors and the offline benchmarks' ranks load none.
    Remove when: `publish` loads the plugins.
    """

    def __reduce__(self) -> tuple[Callable[[], "LoadsPluginsOnArrival"], tuple[()]]:
        return _arrive, ()


def _arrive() -> LoadsPluginsOnArrival:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return LoadsPluginsOnArrival()
