"""Refuses requests to SGLang's own routes that would stop the server, or be misread."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from fastapi.routing import APIRoute
from sglang.srt.runtime_context import get_exec

from sglang_cohere.host.launch.prompt_cache import prompt_folder

_MAX_PAUSE_SECONDS = 3600


def guard_admin_routes(app: FastAPI) -> None:
    """Answers 400 where a route's check finds a problem in its parsed body.

    Why: each such request stops the scheduler, or leaves the server unable to log a request.
    A completion drops some fields in silence.
    Remove when: the routes in `_CHECKS` check their own input.
    """
    routes = {route.path: route for route in app.routes if isinstance(route, APIRoute)}
    for path, find_problem in _CHECKS.items():
        handler = routes[path].dependant
        handler.call = _checked(handler.call, find_problem)
    if prompt_folder():
        handler = routes["/flush_cache"].dependant
        handler.call = _naming_what_stays(handler.call)


def _naming_what_stays(flush: Any) -> Any:
    async def flush_and_say(**arguments: Any) -> Response:
        reply = await flush(**arguments)
        note = b"The prompt cache on disk is kept. To empty it, delete the files in its folder.\n"
        return Response(reply.body + note, reply.status_code)

    return flush_and_say


def _checked(endpoint: Any, find_problem: Callable[[Any], str | None]) -> Any:
    async def check_and_call(**arguments: Any) -> Any:
        if problem := find_problem(arguments.get("obj") or arguments.get("request")):
            raise HTTPException(400, problem)
        return await endpoint(**arguments)

    return check_and_call


def _recorder_problem(_: None) -> str | None:
    if not get_exec().moe.expert_distribution_recorder_mode:
        return "This needs a server with --expert-distribution-recorder-mode."
    return None


def _logging_problem(body: Any) -> str | None:
    if body.log_requests_level not in (None, 0, 1, 2, 3):
        return "log_requests_level runs from 0 to 3."
    if body.log_level is not None and body.log_level.upper() not in logging.getLevelNamesMapping():
        return f"There is no log_level {body.log_level}."
    return None


def _profile_problem(body: Any) -> str | None:
    if body is not None and body.profile_by_stage and not body.num_steps:
        return "profile_by_stage needs num_steps."
    if body is not None and body.output_dir is not None:
        folder = Path(body.output_dir).expanduser().absolute()
        nearest = next(one for one in (folder, *folder.parents) if one.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            return f"output_dir {folder} is not a folder that can be written."
    return None


def _pause_problem(body: Any) -> str | None:
    if (body.forward_sleep_time or 0) > _MAX_PAUSE_SECONDS:
        return f"forward_sleep_time is at most {_MAX_PAUSE_SECONDS} seconds."
    return None


def _completion_problem(body: Any) -> str | None:
    if body.suffix:
        return "suffix cannot be used, because Cohere's formats cannot fill in a text's middle."
    if (body.best_of or 0) > body.n:
        return "best_of cannot be more than n, because SGLang does not rank completions."
    return None


_CHECKS = {
    "/v1/completions": _completion_problem,
    "/configure_logging": _logging_problem,
    "/slow_down": _pause_problem,
    "/start_profile": _profile_problem,
    "/start_expert_distribution_record": _recorder_problem,
    "/stop_expert_distribution_record": _recorder_problem,
    "/dump_expert_distribution_record": _recorder_problem,
}
