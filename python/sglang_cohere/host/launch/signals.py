"""Lets SIGTERM end a launch whole."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.architectures import is_ours


def stop_all_on_sigterm(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Makes SIGTERM stop the launcher's children with it.

    Why: SGLang handles SIGTERM only once it serves. Before that, the detokenizer is left running.
    Remove when: `test_starting_server_leaves_no_process` passes without this.
    """
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.utils import kill_process_tree

    def stop(number: int, _: Any) -> None:
        # Not SystemExit: Python drops an exception that is raised inside a finaliser.
        try:
            kill_process_tree(os.getpid(), include_parent=False)
        finally:
            os._exit(128 + number)

    previous(server_args)
    if (
        is_ours(model_config_of(server_args).hf_config)
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, stop)
