"""SGLang's web application."""

import sys
from typing import Any


def running_app() -> Any:
    """None in a process that serves no HTTP, such as an offline engine's."""
    return getattr(sys.modules.get("sglang.srt.entrypoints.http_server"), "app", None)


def has_clients(manager: Any) -> bool:
    """False for an `sgl.Engine`, whose requests are its owner's, whatever it has imported."""
    command = manager.server_args.launch_command or ""
    return bool(running_app()) and not command.startswith("Engine(")
