"""Keeps the scheduler running when a control request fails."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.managers import io_struct

logger = logging.getLogger(__name__)


def survive_control_errors(_: None, scheduler: Any) -> None:
    """Answers a control request that raises with its own kind of failure.

    Why: a body that cannot be unpickled, or an update with an unknown tensor, ends the server.
    Remove when: `process_input_requests` catches a handler's errors.
    """
    scheduler._request_dispatcher = _answering_errors(scheduler._request_dispatcher)


def _answering_errors(dispatch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def dispatch_or_refuse(request: Any) -> Any:
        try:
            return dispatch(request)
        except Exception as error:
            name = type(request).__name__
            reply = getattr(io_struct, name.removesuffix("Input") + "Output", None)
            fields = inspect.signature(reply).parameters if reply else {}
            # Nothing else can tell its sender that it failed.
            if "success" not in fields:
                raise
            logger.exception("sglang-cohere refuses a %s", name)
            messages = {key: str(error) for key in ("message", "error_message") if key in fields}
            return reply(success=False, **messages)  # type: ignore[misc]

    return dispatch_or_refuse
