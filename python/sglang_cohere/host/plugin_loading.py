"""Loads the plugin in every process, also where SGLang does not, so its own class never serves."""

import os
from collections.abc import Callable
from typing import Any

from sglang_cohere.host import manifest
from sglang_cohere.host.attaching import attach, were_asked_for
from sglang_cohere.host.failure import stop_cohere_models_on_error
from sglang_cohere.host.http.processors import offer_processors
from sglang_cohere.host.launch.quantization import offer_methods

_ENTRY_POINT = "cohere"


def attach_for_launch() -> None:
    from sglang.srt import platforms

    # Our CPU platform has hooks too, and SGLang applies only those that it knows by now.
    _ = platforms.current_platform
    offer_methods()
    offer_processors()
    attach(manifest.EVERY_LAUNCH)


def watch_arguments() -> None:
    """Called when SGLang looks for its platform, which every process does."""
    offer_methods()
    attach(manifest.EVERY_PROCESS)


def load_plugin(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Attaches our hooks before any flags are resolved, unless SGLANG_PLUGINS leaves us out.

    Why: SGLang's offline benchmarks load no plugins.
    Remove when: `resolve_once` loads the plugins.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry

    allowed = (os.environ.get("SGLANG_PLUGINS") or _ENTRY_POINT).split(",")
    if _ENTRY_POINT in map(str.strip, allowed) and not were_asked_for(manifest.EVERY_LAUNCH):
        with stop_cohere_models_on_error():
            attach_for_launch()
            HookRegistry.apply_hooks()
    previous(server_args)
