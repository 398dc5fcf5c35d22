"""Starts the engines of one width, and has them take turns so that noise hits all alike."""

import contextlib
import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from unittest import mock

from harness.peers.ik_llama import IkEngine
from harness.speed.engines import OURS, ServerEngine, Starter
from harness.speed.limits import measure_limits, weight_bytes
from harness.speed.memory import PeakMemory
from harness.speed.results import EngineResult, WidthResult
from sglang_cohere.evals.loads import LONG_LOADS, PREFILL, SHORT_LOADS, Engine, Load
from sglang_cohere.settings import PACKED_CACHE
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.cache import cache_folder

# A peer that prefills this many times slower than we do could take hours. It gets one short round.
_HOPELESS = 6
_HOPELESS_STEPS = 4


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    rounds: int
    long_rounds: int
    steps: int
    one_at_a_time: bool


def measure_width(width: str, starters: Mapping[str, Starter], plan: Plan) -> WidthResult:
    """Our server starts twice with a cache of its own, and is timed after the second start."""
    result = WidthResult(width)
    with _empty_packed_cache():
        result.first_start_seconds = _start_alone(starters[OURS], OURS, width).start_seconds
        _measure(result, starters, plan)
    return result


def measure_idle(starter: Starter) -> EngineResult:
    with _empty_packed_cache():
        return _start_alone(starter, "a tiny model", "bf16")


@contextlib.contextmanager
def _empty_packed_cache() -> Iterator[None]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=cache_folder()) as folder,
        mock.patch.dict(os.environ, {PACKED_CACHE.name: folder}),
    ):
        yield


def _measure(result: WidthResult, starters: Mapping[str, Starter], plan: Plan) -> None:
    width = result.width
    for names in [[name] for name in starters] if plan.one_at_a_time else [list(starters)]:
        with contextlib.ExitStack() as stack:
            running = {name: _start(stack, starters[name], name, result) for name in names}
            engines = {name: engine for name, (engine, _) in running.items()}
            if isinstance(ours := engines.get(OURS), ServerEngine):
                usage = ours.server.memory_usage()
                result.model_bytes = weight_bytes(plan.spec, width) + usage["kvcache"] * 2**30
            for index in range(plan.rounds):
                _take_turns(engines, SHORT_LOADS, plan, index, result)
            # llama.cpp's second model for the long decode is no part of its peak.
            peaks = {name: memory.bytes for name, (_, memory) in running.items()}
            for index in range(plan.long_rounds):
                _take_turns(engines, LONG_LOADS, plan, index, result)
            for name, (engine, memory) in running.items():
                memory.count_sharing()
                peak = peaks[name] if "llama" in name else memory.bytes
                result.engines[name].peak_bytes = (
                    engine.peak_bytes if isinstance(engine, IkEngine) else peak
                )


def _start_alone(starter: Starter, name: str, width: str) -> EngineResult:
    result = WidthResult(width)
    with contextlib.ExitStack() as stack:
        _, memory = _start(stack, starter, name, result)
    return dataclasses.replace(result.engines[name], peak_bytes=memory.bytes)


def _start(
    stack: contextlib.ExitStack, starter: Starter, name: str, result: WidthResult
) -> tuple[Engine, PeakMemory]:
    print(f"{result.width}: starting {name}", file=sys.stderr)
    memory = PeakMemory()
    started = time.perf_counter()
    stack.enter_context(memory.watching())
    engine = stack.enter_context(starter())
    engine.prefill_and_decode([[3, 4, 5, 6]], 0)
    result.engines[name] = EngineResult(engine.settings(), time.perf_counter() - started)
    engine.prefill_and_decode([[3, 4], [5, 6]], 1)  # Warms up.
    memory.started()
    memory.sample()
    memory.count_sharing()
    return engine, memory


def _take_turns(
    engines: Mapping[str, Engine],
    loads: tuple[Load, ...],
    plan: Plan,
    seed: int,
    result: WidthResult,
) -> None:
    def keeps_up(name: str) -> bool:
        theirs = result.engines[name]
        ours = result.engines[OURS]
        return not theirs.speeds or theirs.median(PREFILL) * _HOPELESS > ours.median(PREFILL)

    names = [name for name in engines if keeps_up(name)]
    for load in loads:
        for name in names:
            steps = plan.steps if keeps_up(name) else _HOPELESS_STEPS
            try:
                speeds = load.time(engines[name], plan.spec.vocab_size, steps, seed)
            except NotImplementedError:
                continue  # The table then says that this cell was not timed.
            for cell, speed in speeds.items():
                result.engines[name].speeds.setdefault(cell, []).append(speed)
                print(f"{result.width}: {name}, {cell}: {speed:.3g}", file=sys.stderr)
            if name == OURS:
                # A shared machine's limits change within a minute.
                result.limits.append(measure_limits())
