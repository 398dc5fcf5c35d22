"""Ours beside SGLang's own class at real shapes, with weights that the servers make up."""

import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sglang_cohere.evals.gpu_check import device, parity
from sglang_cohere.evals.gpu_check.engines import MIN_SPEED, OURS, STOCK, OpenAiEngine
from sglang_cohere.evals.gpu_check.pools import LONG_REQUEST, MIN_REQUESTS, long_requests
from sglang_cohere.evals.gpu_check.steps import Outcome
from sglang_cohere.evals.loads import MANY_STREAMS, MMLU, ONE_STREAM, Load
from sglang_cohere.evals.random_model import COMMAND_R7B, NORTH_DEEP, write_byte_tokenizer
from sglang_cohere.evals.server import OUR_BANNER, Server, serve, serve_stock
from sglang_cohere.evals.verify.report import Check
from sglang_cohere.sizing.capacity import GIB, gpu_reserve
from sglang_cohere.spec import ModelSpec, parse_spec
from sglang_cohere.weights.names import checkpoint_shapes, expert_of

_NORTH = {**NORTH_DEEP, "num_experts": 128}
_PREFILL = "prefill 4096"
_CROWD = "decode, 64 streams"
_LOADS: tuple[Load, ...] = (
    Load(streams=1, prompt_tokens=4096, prefill_cell=_PREFILL),
    Load(streams=1, prompt_tokens=32, decode_cell=ONE_STREAM),
    Load(streams=16, prompt_tokens=32, decode_cell=MANY_STREAMS),
    Load(streams=64, prompt_tokens=32, decode_cell=_CROWD),
    Load(streams=256, prompt_tokens=100, prefill_cell=MMLU, shared_tokens=550),
)
_ROUNDS = 3
_STEPS = 64
_CHUNK = 4096
_MIN_BANDWIDTH = 0.8
# A model that is cut short times the scheduler and not the GPU. So one server runs at a time, and
# its weights take all the memory that its pool and graphs leave.
_WEIGHT_SHARE = 0.75
_WEIGHT_SHARE_BESIDE_LONG_REQUESTS = 0.5
_MADE_UP = ["--load-format", "dummy", "--skip-server-warmup", "--chunked-prefill-size", _CHUNK]
_TIMED = ["--max-total-tokens", 49152]
_GRAPHS = ["--cuda-graph-bs-decode", 1, 16, 64]
_GRAPHS += ["--cuda-graph-bs-prefill", 128, 512, 1024, 2048, _CHUNK]


def command_r7b(folder: Path, flags: list[str]) -> Outcome:
    return _compare(folder, flags, _fitted(COMMAND_R7B, _WEIGHT_SHARE), MIN_SPEED)


def north(folder: Path, flags: list[str]) -> Outcome:
    return _compare(folder, flags, _fitted(_NORTH, _WEIGHT_SHARE), 1)


def long_contexts(folder: Path, flags: list[str]) -> Outcome:
    """Starts a server as `plan` would have it, and reads its pools."""
    config = _fitted(COMMAND_R7B, _WEIGHT_SHARE_BESIDE_LONG_REQUESTS)
    spec = parse_spec(config)
    memory = device.free_bytes() / GIB
    room = (memory - gpu_reserve(spec, memory, _CHUNK, LONG_REQUEST)) * GIB - _bytes_read(spec)
    pool = {"tp_size": 1, "chunked_prefill_size": _CHUNK, "page_size": 1, "kv_cache_dtype": "auto"}
    pool["bytes"] = GIB // 4 if device.is_rehearsal() else int(room)
    own = [*_MADE_UP, "--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]
    own += ["--context-length", LONG_REQUEST, *flags]
    found = long_requests(spec, _write(folder, config), own, pool)
    detail = f"{found['ours']} at once, and {found['plain']} in a plain pool of equal bytes"
    check = _target("requests", found["ours"] / max(found["plain"], 1), MIN_REQUESTS, detail)
    return Outcome([check], {"layers": len(spec.layers), **found})


def _compare(folder: Path, flags: list[str], config: Mapping[str, Any], goal: float) -> Outcome:
    spec = parse_spec(config)
    model = _write(folder, config)
    bandwidth = device.bandwidth()
    torch.cuda.empty_cache()
    own = [*_MADE_UP, *_TIMED, *(() if device.is_rehearsal() else _GRAPHS), *flags]
    with serve(model, *own, start_seconds=None) as server:
        if OUR_BANNER not in server.log:
            raise RuntimeError("SGLang's own class serves where ours should.")
        speeds = {OURS: _time_loads(server, spec)}
    with serve_stock(model, *own) as server:
        speeds[STOCK] = _time_loads(server, spec)
    checks = []
    for cell in speeds[OURS]:
        ours, stock = (statistics.median(speeds[name][cell]) for name in (OURS, STOCK))
        detail = f"{ours:.0f} tokens a second against {stock:.0f}, with {len(spec.layers)} layers"
        checks.append(_target(cell, ours / stock, 1 if cell == _PREFILL else goal, detail))
    share = statistics.median(speeds[OURS][ONE_STREAM]) * _bytes_read(spec) / bandwidth
    if not spec.experts:
        detail = f"one stream's share of the {bandwidth / 1e9:.0f} GB a second measured"
        checks.append(_target("bandwidth", share, _MIN_BANDWIDTH, detail))
    figures = {"layers": len(spec.layers), "bandwidth": bandwidth, "share of bandwidth": share}
    return Outcome(checks, {**figures, "speeds": speeds})


def _time_loads(server: Server, spec: ModelSpec) -> dict[str, list[float]]:
    engine = OpenAiEngine(server)
    speeds: dict[str, list[float]] = {}
    loads = _LOADS
    rounds = _ROUNDS
    steps = _STEPS
    if device.is_rehearsal():
        loads = tuple(map(_shrunk, _LOADS))
        rounds = 1
        steps = 2
    # The first round compiles kernels, and is not counted.
    for seed, load in itertools.product(range(1 + rounds), loads):
        timed = load.time(engine, spec.vocab_size, steps, seed)
        for cell, speed in timed.items() if seed else ():
            speeds.setdefault(cell, []).append(speed)
    return speeds


def _shrunk(load: Load) -> Load:
    shared = min(load.shared_tokens, 4)
    return dataclasses.replace(
        load, streams=min(load.streams, 2), prompt_tokens=4, shared_tokens=shared
    )


def _target(name: str, found: float, goal: float, detail: str) -> Check:
    if device.is_rehearsal():
        return Check(name, "skipped", "it ran, but a rehearsal's figures mean nothing")
    return Check(
        name, "passed" if found >= goal else "missed", f"{found:.2f} (goal {goal}): {detail}"
    )


def _fitted(config: Mapping[str, Any], share: float) -> dict[str, Any]:
    """The config, cut to as many periods of layers as fit that share of the free memory."""
    if device.is_rehearsal():
        return dict(parity.MOE if "num_experts" in config else parity.DENSE)
    free = device.free_bytes()
    for layers in range(config["num_hidden_layers"], 3, -4):
        fitted = {**config, "num_hidden_layers": layers}
        if 2 * sum(map(math.prod, checkpoint_shapes(parse_spec(fitted)).values())) <= share * free:
            return fitted
    raise RuntimeError(f"{free / GIB:.0f} GiB of free GPU memory are too few for this step.")


def _bytes_read(spec: ModelSpec) -> int:
    """The bytes of bfloat16 weights that one token reads. The tied head counts once."""
    active = spec.experts.active if spec.experts else 1
    shapes = checkpoint_shapes(spec)
    return 2 * sum(math.prod(s) for name, s in shapes.items() if (expert_of(name) or 0) < active)


def _write(folder: Path, config: Mapping[str, Any]) -> Path:
    """Writes a model with no weights. SGLang's own class needs each layer's kind spelt out."""
    (model := folder / "model").mkdir()
    stated = {**config, **parse_spec(config).config_fields(), "rope_theta": config["rope_theta"]}
    (model / "config.json").write_text(json.dumps(stated))
    write_byte_tokenizer(model, config["vocab_size"])
    return model
