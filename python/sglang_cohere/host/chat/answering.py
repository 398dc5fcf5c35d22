"""Answers a request of any API, whole or as a stream that is never silent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any, Self

from fastapi import HTTPException

from sglang_cohere.chat.apis.bodies import Json
from sglang_cohere.chat.apis.common import ApiRequest, View
from sglang_cohere.host.chat.submission import Step, Submission, prompt_for

# Agents give up on a stream that is silent, and reading a long prompt takes minutes on a CPU.
MAX_SILENT_SECONDS = 5
REFUSALS = (HTTPException, ValueError)


class Answer:
    def __init__(self, submission: Submission, view: View) -> None:
        self.submission = submission
        self.view = view
        self._arrived: asyncio.Queue[Step | Exception | None] = asyncio.Queue()
        """None follows the last step."""
        self._task: asyncio.Task[None] | None = None

    @classmethod
    async def to(cls, asked: ApiRequest, manager: Any, raw_request: Any = None) -> Self:
        """Raises for what is wrong with the request itself. The model has not begun."""
        prompt = await prompt_for(manager, asked)
        submission = Submission(manager, asked, prompt, raw_request)
        await submission.check_grammars()
        return cls(submission, asked.view(prompt.turn, submission.progress))

    async def whole(self) -> Json:
        async with contextlib.aclosing(self.submission.steps()) as steps:
            async for step in steps:
                self.view.add(*step)
        self._end()
        return self.view.whole()

    async def events(self) -> AsyncGenerator[Json, None]:
        """Raises what SGLang refuses at once, while that can still have a status of its own."""
        self._task = asyncio.create_task(self._collect())
        try:
            first = await self._next_step(time.monotonic() + MAX_SILENT_SECONDS)
        except BaseException:
            self.abandon()
            raise
        return self._events_from(first)

    def abandon(self) -> None:
        if self._task:
            self._task.cancel()

    async def _events_from(self, step: Step | None) -> AsyncGenerator[Json, None]:
        news = self.view.start()
        due = 0.0
        try:
            while step:
                news += self.view.add(*step) if step.events or step.logprobs else []
                if not news and time.monotonic() >= due:
                    news = [self.view.keep_alive()]
                for event in news:
                    yield event
                    due = time.monotonic() + MAX_SILENT_SECONDS
                news = []
                step = await self._next_step(due)
            news += self._end()
        except REFUSALS as error:
            news += self.view.fail(*status_and_message(error))
        finally:
            self.abandon()
        for event in news:
            yield event

    async def _collect(self) -> None:
        try:
            async with contextlib.aclosing(self.submission.steps()) as steps:
                async for step in steps:
                    self._arrived.put_nowait(step)
        except Exception as error:
            self._arrived.put_nowait(error)
        self._arrived.put_nowait(None)

    async def _next_step(self, deadline: float) -> Step | None:
        """An empty one if nothing has come by then."""
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                arrived = await self._arrived.get()
        except TimeoutError:
            return Step([], [], 0)
        if isinstance(arrived, Exception):
            raise arrived
        return arrived

    def _end(self) -> list[Json]:
        was_aborted = any(one.ending == "abort" for one in self.submission.progress)
        if was_aborted and not self.view.shows_aborts:
            raise HTTPException(503, "The request was aborted.")
        return self.view.end()


def status_and_message(error: Exception) -> tuple[int, str]:
    return (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    )
