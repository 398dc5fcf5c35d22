"""Compares a server's logprobs with transformers', and looks for the fault that explains them."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.verify.probes import Phase, Probe, Reading
from sglang_cohere.evals.verify.report import Check

# The mean error before the window, by how the server computes.
BOUNDS = {"float32": 1e-3, "16 bits": 0.1, "quantised": 0.45}
# A later row may have this many times that error, or the floor. Rounding does not jump there.
_GROWTH = 2.5
_FLOORS = {"float32": 1e-3, "16 bits": 0.04, "quantised": 0.04}
_EDGE_POSITIONS = 8
_UNLIMITED = 10**9
_PHASES_BY_REGION = ("prefill", "cached prefix", "decode")

Row = tuple[str, str]
Errors = dict[Row, Tensor]


@dataclass(frozen=True)
class _Fault:
    words: str
    window: int | None = None
    logit_factor: float = 1


def compare(
    probes: Sequence[Probe], reference: Reference, window: int | None, precision: str
) -> list[Check]:
    scale = getattr(reference.model.config.get_text_config(), "logit_scale", 1)

    @functools.cache
    def errors_with(fault: _Fault) -> Errors:
        with reference.with_window(fault.window):
            return _errors(probes, reference, window, fault.logit_factor)

    errors = errors_with(_Fault("none"))
    first, *_ = rows = sorted(errors, key=_order)
    noise = errors[first].mean().item()
    later_bound = max(_FLOORS[precision], _GROWTH * noise) if noise <= BOUNDS[precision] else 0
    checks = []
    for row in rows:
        bound = later_bound if later_bound and row != first else BOUNDS[precision]
        error = errors[row].mean().item()
        name = " ".join(row).strip()
        detail = f"mean error {error:.2g} of {len(errors[row])} logprobs, at most {bound:.2g}"
        if error <= bound:
            checks.append(Check(name, "passed", detail))
        else:
            checks.append(
                Check(name, "failed", detail, _explain(row, error, window, scale, errors_with))
            )
    if not any(phase == "cached prefix" for phase, _ in rows):
        checks.append(Check("cached prefix", "skipped", "the server's prefix cache had no hit"))
    if window and not any(region == "past the window" for _, region in rows):
        checks.append(Check("past the window", "skipped", "the server's context ends before it"))
    return _with_one_cause_a_phase(checks)


def _errors(
    probes: Sequence[Probe], reference: Reference, window: int | None, logit_factor: float
) -> Errors:
    errors: dict[Row, list[float]] = {}
    for probe in probes:
        # A vocabulary's logits for a whole window would take gigabytes.
        readings = _thinned(probe.readings, window)
        logits = reference.logits(
            probe.tokens, [reading.position for reading in readings], probe.images
        )
        for reading, truth in zip(readings, (logits * logit_factor).log_softmax(-1), strict=True):
            found = errors.setdefault((reading.phase, _region(reading, window)), [])
            found += [abs(value - truth[token].item()) for token, value in reading.logprobs.items()]
    return {row: torch.tensor(found) for row, found in errors.items()}


def _thinned(readings: list[Reading], window: int | None) -> list[Reading]:
    stride = len(readings) // 256 + 1
    return [
        reading
        for reading in readings
        if reading.position % stride == 0
        or reading.phase != "prefill"
        or _region(reading, window) == "at the window"
    ]


def _region(reading: Reading, window: int | None) -> str:
    if window is None or reading.phase not in _PHASES_BY_REGION:
        return ""
    # The token at position W is the last that sees all before it.
    if reading.position < window:
        return "before the window"
    return "at the window" if reading.position < window + _EDGE_POSITIONS else "past the window"


def _order(row: Row) -> tuple[int, int]:
    regions = ("", "before the window", "at the window", "past the window")
    return typing.get_args(Phase).index(row[0]), regions.index(row[1])


def _explain(
    row: Row,
    error: float,
    window: int | None,
    logit_scale: float,
    errors_with: Callable[[_Fault], Errors],
) -> str | None:
    """The fault under which transformers comes nearest to the server, if it comes much nearer."""
    phase, region = row
    if not math.isfinite(error):
        return "logprobs are not finite; with float16, use --dtype bfloat16"
    faults = [_Fault("logit_scale is not applied", logit_factor=1 / logit_scale)]
    unknown = f"{phase} is wrong from the start; check the checkpoint, and try another backend"
    if phase == "image":
        unknown = "the image's tiles or their embeddings differ; check the processor's files"
    elif window and region != "before the window":
        faults += [
            _Fault("the window is ignored in {}", _UNLIMITED),
            _Fault("the window is one key short in {}", window - 1),
            _Fault("the window is one key too long in {}", window + 1),
        ]
        unknown = f"{phase} reads wrong keys past the window; try another attention backend"
    best = min(faults, key=lambda fault: errors_with(fault)[row].mean().item())
    return best.words.format(phase) if errors_with(best)[row].mean() < error / 2 else unknown


def _with_one_cause_a_phase(checks: list[Check]) -> list[Check]:
    """A phase's first failure says the most: later positions inherit its wrong keys."""
    explained = set()
    result = []
    for check in checks:
        phase = check.name.split()[0]
        result.append(
            Check(check.name, check.result, check.detail) if phase in explained else check
        )
        if check.cause:
            explained.add(phase)
    return result
