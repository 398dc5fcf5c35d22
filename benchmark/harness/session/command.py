"""The command line of benchmark/speed/bench_session.py."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.one_user.files import FIRST_WORD, ensure_q4_k_m
from harness.one_user.servers import llama_server
from harness.session.replay import (
    FIRST_READ,
    POOL_TOKENS,
    RESTART,
    Request,
    requests_of_a_session,
)
from harness.speed.engines import NO_DRAFTS
from harness.speed.report import describe_machine
from sglang_cohere.cpu.threads import claim_cores
from sglang_cohere.evals.random_model import COMMAND_R7B, R7B_EIGHTH
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.settings import PROMPT_CACHE

Start = Callable[[], contextlib.AbstractContextManager[Server]]

_MODELS = {"r7b-8": R7B_EIGHTH, "r7b": COMMAND_R7B}
_ON_DISK, _IN_MEMORY, _PEER = "Ours, with the disk", "Ours, with no disk", "llama-server"
_MIN_RESTORE_RATIO = 50
_MAX_WRITING_COST = 0.02
_REPLY_TOKENS = 128


class Reading(NamedTuple):
    computed: int
    seconds: float


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 when a target is missed."""
    args = _parser().parse_args(argv)
    claim_cores(rank=0, ranks=1)  # The same threads as a server takes.
    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()))
    config = _MODELS[args.model]
    file = ensure_q4_k_m(args.model, config)
    session = list(requests_of_a_session(config["vocab_size"]))[: 2 if args.only_restart else None]
    # The system's folder for temporary files may lie in memory.
    with tempfile.TemporaryDirectory(dir=file.parents[2]) as folder:
        ours = functools.partial(serve, file, "--max-total-tokens", POOL_TOKENS)
        starts: dict[str, Start] = {_ON_DISK: lambda: ours(env={PROMPT_CACHE.name: folder})}
        if not args.only_restart:
            starts[_IN_MEMORY] = lambda: ours(env={PROMPT_CACHE.name: "0"})
        if args.llama:
            starts[_PEER] = lambda: llama_server(
                args.llama, file, POOL_TOKENS, *args.llama_flags.split()
            )
        found = {
            name: _replay(name, start, session, Path(folder)) for name, start in starts.items()
        }
        misses = _report(session, found)
        if not args.only_restart:
            misses += _time_writing(file, folder, config["vocab_size"])
    print("", *(f"MISSED {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


def _replay(name: str, start: Start, session: list[Request], folder: Path) -> list[Reading]:
    readings = []
    for life in (session[:1], session[1:]):
        _drop_from_memory(folder.rglob("*.*"))
        with start() as server:
            _read(name, server, [FIRST_WORD] * 8)
            readings += [_read(name, server, request.tokens) for request in life]
    return readings


def _read(name: str, server: Server, tokens: list[int]) -> Reading:
    started = time.perf_counter()
    if name == _PEER:
        body = {"prompt": tokens, "n_predict": 1, "cache_prompt": True}
        computed = server.post("/completion", body)["timings"]["prompt_n"]
    else:
        computed = len(tokens) - server.generate(tokens, 1)["meta_info"]["cached_tokens"]
    return Reading(computed, time.perf_counter() - started)


def _drop_from_memory(files: Iterable[Path]) -> None:
    """A restore must come from the disk, as it does after the machine has been off."""
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _report(session: list[Request], found: dict[str, list[Reading]]) -> list[str]:
    print("\nTokens computed, and the seconds to the first token.\n")
    print(f"| Case | Prompt | {' | '.join(found)} |", "| --- " * (2 + len(found)) + "|", sep="\n")
    misses = []
    ours = {}
    for request, *readings in zip(session, *found.values(), strict=True):
        if not request.case:
            continue
        ours[request.case] = readings[0]
        cells = (f"{one.computed:,} in {one.seconds:.3g} s" for one in readings)
        print(f"| {request.case} | {len(request.tokens):,} | {' | '.join(cells)} |")
        if request.most_computed and readings[0].computed > request.most_computed:
            misses.append(f"{request.case}: over {request.most_computed:.0f} tokens")
    ratio = ours[FIRST_READ].seconds / ours[RESTART].seconds
    print(f"\nAfter a restart, the first token comes {ratio:.0f} times as fast.")
    return misses + [f"restoring: not {_MIN_RESTORE_RATIO} times"] * (ratio < _MIN_RESTORE_RATIO)


def _time_writing(file: Path, folder: str, vocabulary: int, rounds: int = 9) -> list[str]:
    """A reply's keys are written as it ends, so the whole request is timed."""
    generator = random.Random(1)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(serve(file, *NO_DRAFTS, env={PROMPT_CACHE.name: value}))
            for value in (folder, "0")
        ]
        seconds: list[list[float]] = [[], []]
        for _, (times, server) in itertools.product(
            range(rounds), zip(seconds, servers, strict=True)
        ):
            started = time.perf_counter()
            server.generate(generator.choices(range(FIRST_WORD, vocabulary), k=4), _REPLY_TOKENS)
            times.append(time.perf_counter() - started)
    costs = sorted(writing / plain - 1 for writing, plain in zip(*seconds, strict=True))
    cost = statistics.median(costs)
    print(f"Writing costs decode {cost:.1%} ({costs[0]:.1%} to {costs[-1]:.1%}).")
    return [f"writing: over {_MAX_WRITING_COST:.0%}"] * (cost > _MAX_WRITING_COST)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Replay an agent's session on each server.")
    add = parser.add_argument
    add("--model", choices=_MODELS, default="r7b-8", help="Command R7B's shape, or an eighth of it")
    add("--llama", type=Path, metavar="PROGRAM", help="a llama-server, of either project")
    add("--llama-flags", default="", metavar="FLAGS", help="as in --llama-flags='-rtr'")
    add("--only-restart", action="store_true", help="stop after the restart")
    return parser
