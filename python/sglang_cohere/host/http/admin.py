"""Refuses the operator's requests that would stop the server, or every request after them."""

import logging
import os
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from sglang.srt.runtime_context import get_exec

_LONGEST_PAUSE = 3600


def require_expert_recorder(*_: Any) -> None:
    """Answers 400 where no experts are recorded.

    Why: the scheduler raises there, and the route would still say that all went well.
    Remove when: those routes check --expert-distribution-recorder-mode.
    """
    if not get_exec().moe.expert_distribution_recorder_mode:
        raise HTTPException(400, "This needs a server with --expert-distribution-recorder-mode.")


def check_logging(_manager: Any, obj: Any) -> None:
    """Answers 400 to a level that does not exist.

    Why: SGLang keeps such a level, and then fails to log each request.
    Remove when: `RequestLogger.configure` checks before it changes anything.
    """
    if obj.log_requests_level not in (None, 0, 1, 2, 3):
        raise HTTPException(400, "log_requests_level runs from 0 to 3.")
    if obj.log_level is not None and obj.log_level.upper() not in logging.getLevelNamesMapping():
        raise HTTPException(400, f"There is no log_level {obj.log_level}.")


def check_profile_plan(_manager: Any, req: Any = None) -> None:
    """Answers 400 to a profile that cannot be finished.

    Why: the scheduler meets these only in a later step, and stops there.
    Remove when: `start_profile` checks them.
    """
    if req is None:
        return
    if req.profile_by_stage and not req.num_steps:
        raise HTTPException(400, "profile_by_stage needs num_steps.")
    if req.output_dir is not None:
        folder = Path(req.output_dir).expanduser().absolute()
        nearest = next(one for one in (folder, *folder.parents) if one.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise HTTPException(400, f"output_dir {folder} is not a folder that can be written.")


def check_pause(_manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    """Answers 400 to a time that the scheduler cannot sleep.

    Why: a huge one stops it.
    Remove when: `SlowDownReqInput` bounds it.
    """
    if (obj.forward_sleep_time or 0) > _LONGEST_PAUSE:
        raise ValueError(f"forward_sleep_time is at most {_LONGEST_PAUSE} seconds.")
