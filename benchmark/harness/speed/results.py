"""What a run measured at one width, and how that stands against the targets."""

import statistics
from dataclasses import dataclass, field

from harness.speed.engines import OURS
from harness.speed.limits import Limits
from sglang_cohere.evals.loads import (
    CELLS,
    LONG_PREFILL,
    MANY_STREAMS,
    MMLU,
    ONE_STREAM,
    PREFILL,
)
from sglang_cohere.spec import ModelSpec

SHARE_TARGETS = {
    "bf16": {PREFILL: 0.85, ONE_STREAM: 0.85, MANY_STREAMS: 0.70},
    "int8": {PREFILL: 0.75, ONE_STREAM: 0.75, MANY_STREAMS: 0.60},
    "int4": {PREFILL: 0.70, ONE_STREAM: 0.65, MANY_STREAMS: 0.55},
}
# A peer above this share of the limit leaves little to gain, so nearly matching it is enough.
HIGH_SHARE = 0.8
NEARLY = 0.97
MEAN_RATIO = 1.5
# With integer weights, these cells should reach this ratio or the high share.
INTEGER_RATIO = 2
INTEGER_CELLS = (PREFILL, LONG_PREFILL, MANY_STREAMS, MMLU)
MEMORY_RATIO = 1.1
# The share of the limit that one stream of an MoE model should reach, at any width.
EXPERTS_SHARE = 0.65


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

    @property
    def cells(self) -> list[str]:
        return [cell for cell in CELLS if cell in self.engines[OURS].speeds]

    @property
    def limit(self) -> Limits:
        return Limits.median(self.limits)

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

    def memory_ratio(self) -> float:
        return (self.engines[OURS].peak_bytes - self.idle_bytes) / self.model_bytes

    def misses(self, spec: ModelSpec) -> list[str]:
        if spec.experts:
            return [f"{self.width}, {miss}" for miss in self._misses_with_experts(spec)]
        missed = []
        ratios = self.ratios()
        for cell, target in SHARE_TARGETS[self.width].items():
            if (share := self.share(spec, cell)) < target:
                missed.append(f"{cell}: {share:.0%} of the limit, not {target:.0%}")
        for cell, ratio in ratios.items():
            peer = str(self.best_peer(cell))
            minimum = NEARLY if self.share(spec, cell, peer) > HIGH_SHARE else 1
            if self.width != "bf16" and cell in INTEGER_CELLS:
                minimum = max(
                    minimum, min(INTEGER_RATIO, HIGH_SHARE / self.share(spec, cell, peer))
                )
            if ratio < minimum:
                missed.append(f"{cell}: {ratio:.2f} times {peer}, not {minimum:.2f}")
        if ratios and (mean := statistics.geometric_mean(ratios.values())) < MEAN_RATIO:
            missed.append(f"geometric mean: {mean:.2f} times the best peer, not {MEAN_RATIO}")
        if self.idle_bytes and self.memory_ratio() > MEMORY_RATIO:
            missed.append(f"memory: {self.memory_ratio():.2f} times the weights and KV pool")
        return [f"{self.width}, {miss}" for miss in missed]

    def _misses_with_experts(self, spec: ModelSpec) -> list[str]:
        missed = [
            f"{cell}: {ratio:.2f} times {self.best_peer(cell)}, not 1"
            for cell, ratio in self.ratios().items()
            if ratio < 1
        ]
        if (share := self.share(spec, ONE_STREAM)) < EXPERTS_SHARE:
            missed.append(f"{ONE_STREAM}: {share:.0%} of the limit, not {EXPERTS_SHARE:.0%}")
        return missed
