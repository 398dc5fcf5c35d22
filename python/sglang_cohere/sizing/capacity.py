"""What a model takes of a set of devices, and how many requests then fit."""

import bisect
import math
from dataclasses import dataclass, field

from sglang_cohere.sizing.pool_plan import PoolPlan, SlidingNeeds, short_request_ratio
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import (
    EMBEDDING,
    HEAD,
    POSITION_TABLES,
    VISION_PARTS,
    checkpoint_shapes,
)
from sglang_cohere.weights.shards import Shard, Stage

GIB = 2**30
QUANTISED_BITS = {"int8": 8.125, "int5": 5.25, "int4": 4.25, "fp8": 8.0}
_INT4_HEAD_BITS = 5.25
# SGLang's own ceiling on running requests.
MAX_REQUESTS = 4096
# On a CPU, a batch larger than this adds no throughput.
CPU_REQUESTS = 128
# A CPU's default KV pool takes at most this share of the memory that the weights leave.
CPU_POOL_SHARE = 0.5
_WHOLE_ON_EACH_RANK = ("mlp.gate.weight", *POSITION_TABLES)


@dataclass(frozen=True)
class Widths:
    """Bits for each weight, scales included."""

    matrix: float = 16
    vocabulary: float = 16
    vision: float = 16

    @classmethod
    def under(cls, quantization: str | None, cpu: bool, plain: float = 16) -> "Widths":
        """The widths when `--quantization` rounds the weights. None is below four bits."""
        if not quantization:
            return cls(plain, plain, plain)
        bits = QUANTISED_BITS.get(quantization, 4)
        # A CPU also rounds the vocabulary, and the tower to int8 under any flag.
        vocabulary = _INT4_HEAD_BITS if quantization == "int4" else bits
        return cls(bits, vocabulary, QUANTISED_BITS["int8"]) if cpu else cls(bits, plain, bits)


def weight_bytes(spec: ModelSpec, ranks: int, stage: Stage, widths: Widths) -> int:
    """The bytes of weights on each of the stage's devices."""
    shard = Shard.of(spec, 0, ranks)
    bits = 0.0
    for name, shape in checkpoint_shapes(spec).items():
        share = 1 / ranks
        each = widths.matrix
        if name in (EMBEDDING, HEAD):
            each = widths.vocabulary
        elif len(shape) != 2 or "norm" in name or name.endswith(_WHOLE_ON_EACH_RANK):
            share = 1
            each = 16
        elif name.startswith(VISION_PARTS):
            each = widths.vision
        elif name.endswith(("k_proj.weight", "v_proj.weight")):
            share = len(shard.kv_heads) / spec.kv_heads
        bits += stage.holds(name) * math.prod(shape) * share * each
    return round(bits / 8)


def cpu_pool_tokens(context: int) -> int:
    """The most tokens that a CPU's default KV pool is sized for."""
    return max(4 * context, 32768)


def gpu_reserve(
    spec: ModelSpec, memory: float, chunk_tokens: int, context: int, backend: str | None = None
) -> float:
    """The GiB of a GPU that SGLang's default memory fraction keeps from weights and KV cache."""
    # SGLang keeps this much free for activations and CUDA graphs.
    usable = memory - max(1.5 + 1.5 * chunk_tokens / 1024, 10 if memory > 60 else 0)
    if tower := spec.vision:
        # It holds back more as the tower outgrows one of 24 layers of 1,024.
        size = tower.layers * tower.hidden_size**2 / (24 * 1024**2)
        usable *= 0.95 * min(max(1.1 - 0.1 * size, 0.8), 1.05)
    if backend == "aiter" and context > 8192:
        usable *= 0.85
    # The driver takes about a gibibyte before SGLang looks.
    return memory - usable + 1


@dataclass(frozen=True)
class Deployment:
    spec: ModelSpec
    ranks: int
    stages: tuple[Stage, ...]
    needs: SlidingNeeds
    kv_bytes: int
    """The bytes of one value in the KV cache."""
    widths: Widths = field(default_factory=Widths)
    hybrid_pool: bool = True
    """False where the attention backend makes sliding layers keep every token."""
    shared_pool: bool = False
    """Whether the two kinds of layer draw on one budget."""

    @property
    def has_two_pools(self) -> bool:
        mixes = all(stage.sliding_layers and stage.global_layers for stage in self.stages)
        return self.hybrid_pool and mixes

    def weight_bytes(self, stage: Stage) -> int:
        return weight_bytes(self.spec, self.ranks, stage, self.widths)

    def sliding_tokens(self, requests: int, length: int) -> int:
        tokens = requests * length
        pools = self._pools(self.stages[0], requests) if self.has_two_pools else None
        return pools.sliding_tokens(tokens) if pools else tokens

    def cache_bytes(self, stage: Stage, requests: int, length: int, plain: bool = False) -> int:
        """The KV bytes on each device. In a `plain` pool every layer keeps every token."""
        if plain or not self.has_two_pools:
            return requests * length * len(stage.layers) * self._layer_token_bytes
        return self._pools(stage, requests).total_bytes(requests * length)

    def requests_that_fit(self, length: int, device_bytes: int, plain: bool = False) -> int:
        def requests_in(stage: Stage) -> int:
            return bisect.bisect_right(
                range(1, MAX_REQUESTS + 1),
                device_bytes - self.weight_bytes(stage),
                key=lambda requests: self.cache_bytes(stage, requests, length, plain),
            )

        return min(map(requests_in, self.stages))

    def requests_by_default(self, length: int, kv_bytes: int, max_tokens: int | None) -> int:
        """The requests that the KV cache holds when no flag sizes it."""

        def requests_in(stage: Stage) -> int:
            if not self.has_two_pools:
                tokens = kv_bytes // (len(stage.layers) * self._layer_token_bytes)
                return min(tokens, max_tokens or tokens) // length
            pools = self._pools(stage, None)
            tokens = pools.global_tokens(kv_bytes)
            tokens = min(tokens, max_tokens or tokens)

            def is_too_many(requests: int) -> bool:
                if self.shared_pool:
                    return self.cache_bytes(stage, requests, length) > pools.total_bytes(tokens)
                sliding = self.sliding_tokens(requests, length)
                return requests * length > tokens or sliding > pools.sliding_tokens(tokens)

            return bisect.bisect_left(range(1, MAX_REQUESTS + 1), True, key=is_too_many)

        return min(map(requests_in, self.stages))

    @property
    def _layer_token_bytes(self) -> int:
        heads = Shard.of(self.spec, 0, self.ranks).kv_heads
        return 2 * len(heads) * self.spec.head_dim * self.kv_bytes

    def _pools(self, stage: Stage, requests: int | None) -> PoolPlan:
        each = self._layer_token_bytes
        sliding = sum(s.sliding_layers for s in self.stages)
        ratio = short_request_ratio(len(self.spec.layers) - sliding, sliding)
        return PoolPlan(
            stage.global_layers * each, stage.sliding_layers * each, self.needs, ratio, requests
        )
