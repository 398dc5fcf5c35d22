"""Lets SIGTERM end a launch whole."""

import os
import signal
import threading
from typing import Any


def stop_all_on_sigterm() -> None:
    """SGLang handles SIGTERM only once it serves. Before that, the detokenizer is left running."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _stop)


def _stop(number: int, _: Any) -> None:
    from sglang.srt.utils import kill_process_tree

    # Not SystemExit: Python drops an exception that is raised inside a finaliser.
    try:
        kill_process_tree(os.getpid(), include_parent=False)
    finally:
        os._exit(128 + number)
