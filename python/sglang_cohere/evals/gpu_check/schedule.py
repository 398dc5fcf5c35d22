"""Runs each step in a process of its own within one time limit, and keeps the report current."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sglang_cohere.evals.gpu_check import device, steps
from sglang_cohere.evals.gpu_check.steps import MEASURING, OUTCOME_FILE, Outcome
from sglang_cohere.evals.process_group import process_group
from sglang_cohere.evals.results import write_result
from sglang_cohere.evals.verify.report import Check, Report
from sglang_cohere.sizing.capacity import GIB

# One step that hangs may take this share of the time, so that the others still run.
_STEP_SHARE = 0.45
# What a small model's server takes while it starts.
_SERVER_CORES = 2
_SERVER_BYTES = 4 * GIB
_STOP_SECONDS = 5
_LOG_LINES = 60


def check_gpu(names: Sequence[str], flags: Sequence[str], seconds: float, output: Path) -> Report:
    run = _Run(names, flags, seconds, output)
    room = min(len(os.sched_getaffinity(0)) // _SERVER_CORES, device.free_bytes() // _SERVER_BYTES)
    for measuring, at_once in ((False, max(room, 2)), (True, 1)):
        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(run.take, [n for n in names if (n in MEASURING) == measuring]))
            except BaseException:
                run.stop()
                raise
    return run.report()


class _Run:
    def __init__(
        self, names: Sequence[str], flags: Sequence[str], seconds: float, output: Path
    ) -> None:
        self._started = time.monotonic()
        self._flags = list(flags)
        self._seconds = seconds
        self._output = output
        self._machine = {**device.describe(), "flags": " ".join(flags)}
        self._outcomes = {name: _failure("it did not run") for name in names}
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._save()

    def take(self, name: str) -> None:
        started = time.monotonic()
        end = min(self._started + self._seconds, started + _STEP_SHARE * self._seconds)
        if self._stopped.is_set() or end <= started:
            return
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
            outcome = self._in_process(name, Path(folder), end)
        outcome.figures["seconds"] = took = round(time.monotonic() - started)
        failed = any(check.result == "failed" for check in outcome.checks)
        print(f"{name}: {'FAILED' if failed else 'done'} in {took} s", file=sys.stderr, flush=True)
        with self._lock:
            self._outcomes[name] = outcome
            self._save()

    def stop(self) -> None:
        self._stopped.set()

    def report(self) -> Report:
        checks = [
            dataclasses.replace(check, name=f"{name}: {check.name}")
            for name, outcome in self._outcomes.items()
            for check in outcome.checks
        ]
        return Report(self._machine, checks)

    def _in_process(self, name: str, folder: Path, end: float) -> Outcome:
        command = [sys.executable, "-m", steps.__name__, name, str(folder), *self._flags]
        # Several steps run at once, and each would otherwise take every core.
        env = {"OMP_NUM_THREADS": str(_SERVER_CORES), **os.environ}
        with (
            (log := folder / "log").open("w") as file,
            process_group(command, env=env, stdout=file, stderr=subprocess.STDOUT) as process,
        ):
            while process.poll() is None and time.monotonic() < end:
                if self._stopped.wait(0.2):
                    break
            if is_late := process.poll() is None:
                process.terminate()  # It then stops its servers, which are in other groups.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
        if (result := folder / OUTCOME_FILE).exists():
            found = json.loads(result.read_text())
            return Outcome([Check(**check) for check in found["checks"]], found["figures"])
        lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        errors = [line for line in lines if "Error" in line] or ["it ended without a result"]
        reason = "it ran out of time; raise --minutes" if is_late else errors[-1].strip()[:200]
        return _failure(reason, log=lines)

    def _save(self) -> None:
        report = self.report()
        fields: dict[str, Any] = {"passed": report.passed, "machine": self._machine}
        fields["seconds"] = round(time.monotonic() - self._started)
        fields["steps"] = {name: dataclasses.asdict(one) for name, one in self._outcomes.items()}
        write_result(self._output, "gpu-check", fields)


def _failure(reason: str, **figures: Any) -> Outcome:
    return Outcome([Check("step", "failed", reason)], figures)
