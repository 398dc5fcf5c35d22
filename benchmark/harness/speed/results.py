"""What a run measured at one width, and how that stands against the targets."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.speed.engines import OURS
from harness.speed.limits import Limits
from sglang_cohere.evals.loads import CELLS, MANY_STREAMS, ONE_STREAM, PREFILL
from sglang_cohere.spec import ModelSpec

HEADLINE_CELLS = (PREFILL, ONE_STREAM, MANY_STREAMS)
INT4_SHARES = {PREFILL: 0.70, ONE_STREAM: 0.85, MANY_STREAMS: 0.65}
# Ours over the best peer, in the geometric mean of the headline cells.
MEAN_RATIOS = {"bf16": 1.2, "int8": 1.4, "int4": 2.0}
# A peer above this share of the ceiling leaves little to gain, so nearly matching it is enough.
HIGH_SHARE = 0.8
NEARLY = 0.97
# The share of the ceiling that one stream of an MoE model should reach, at any width.
EXPERTS_SHARE = 0.75
MEMORY_RATIO = 1.1
IDLE_GIGABYTES = 1.5
# What a second start may take beyond that of a tiny model.
EXTRA_START_SECONDS = 10


@dataclass
class EngineResult:
    settings: str
    start_seconds: float
    """The time from the launch to the first token."""
    peak_bytes: int = 0
    speeds: dict[str, list[float]] = field(default_factory=dict)
    """Tokens a second by cell, one figure per round."""

    def median(self, cell: str) -> float:
        return statistics.median(self.speeds[cell])


@dataclass
class WidthResult:
    width: str
    engines: dict[str, EngineResult] = field(default_factory=dict)
    limits: list[Limits] = field(default_factory=list)
    model_bytes: float = 0
    """The bytes of our weights and our KV pool."""
    idle_bytes: int = 0
    """SGLang's own processes, with a tiny model and the same tokenizer."""
    idle_start_seconds: float = 0
    first_start_seconds: float = 0
    """Our start that packs the weights. That in `engines` maps them."""

    @property
    def cells(self) -> list[str]:
        return [cell for cell in CELLS if cell in self.engines[OURS].speeds]

    @property
    def limit(self) -> Limits:
        return Limits.best(self.limits)

    def share(self, spec: ModelSpec, cell: str, engine: str = OURS) -> float:
        return self.engines[engine].median(cell) / self.limit.speed(spec, cell, self.width)

    def best_peer(self, cell: str) -> str | None:
        peers = [name for name, e in self.engines.items() if name != OURS and cell in e.speeds]
        return max(peers, key=lambda name: self.engines[name].median(cell), default=None)

    def ratios(self) -> dict[str, float]:
        """Ours over the best peer, in each cell that a peer ran."""
        return {
            cell: self.engines[OURS].median(cell) / self.engines[peer].median(cell)
            for cell in self.cells
            if (peer := self.best_peer(cell))
        }

    def mean_ratio(self) -> float | None:
        ratios = [ratio for cell, ratio in self.ratios().items() if cell in HEADLINE_CELLS]
        return statistics.geometric_mean(ratios) if ratios else None

    def memory_ratio(self) -> float:
        return (self.engines[OURS].peak_bytes - self.idle_bytes) / self.model_bytes

    def misses(self, spec: ModelSpec) -> list[str]:
        missed = [*self._speed_misses(spec), *(self._cost_misses() if self.idle_bytes else ())]
        return [f"{self.width}, {miss}" for miss in missed]

    def _speed_misses(self, spec: ModelSpec) -> Iterator[str]:
        shares = INT4_SHARES if self.width == "int4" else {}
        for cell, target in ({ONE_STREAM: EXPERTS_SHARE} if spec.experts else shares).items():
            if (share := self.share(spec, cell)) < target:
                yield f"{cell}: {share:.0%} of the ceiling, not {target:.0%}"
        for cell, ratio in self.ratios().items():
            peer = str(self.best_peer(cell))
            minimum = NEARLY if self.share(spec, cell, peer) > HIGH_SHARE else 1
            if ratio < minimum:
                yield f"{cell}: {ratio:.2f} times {peer}, not {minimum:.2f}"
        target = MEAN_RATIOS[self.width]
        if not spec.experts and (mean := self.mean_ratio()) and mean < target:
            yield f"geometric mean: {mean:.2f} times the best peer, not {target}"

    def _cost_misses(self) -> Iterator[str]:
        if self.memory_ratio() > MEMORY_RATIO:
            yield f"memory: {self.memory_ratio():.2f} times the weights and KV pool"
        if (idle := self.idle_bytes / 1e9) > IDLE_GIGABYTES:
            yield f"memory with a tiny model: {idle:.2f} GB, not {IDLE_GIGABYTES}"
        extra = self.engines[OURS].start_seconds - self.idle_start_seconds
        if self.idle_start_seconds and extra > EXTRA_START_SECONDS:
            yield f"second start: {extra:.0f} s more than a tiny model's, not {EXTRA_START_SECONDS}"
