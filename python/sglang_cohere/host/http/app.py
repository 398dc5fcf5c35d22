"""SGLang's web application."""

import sys
from typing import Any


def running_app() -> Any:
    """None in a process that serves no HTTP, such as an offline engine's."""
    return getattr(sys.modules.get("sglang.srt.entrypoints.http_server"), "app", None)
