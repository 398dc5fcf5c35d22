"""What one rank holds: a part of each layer, for the layers of its pipeline stage."""

from dataclasses import dataclass
from typing import Any

from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import VISION_PARTS, expert_of, layer_of


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int
    heads: range
    kv_heads: range
    expert_groups: int = 1
    """How many groups of ranks part the experts among them."""

    @classmethod
    def of(cls, spec: ModelSpec, rank: int, ranks: int, expert_groups: int = 1) -> "Shard":
        if problem := _indivisible(spec, ranks):
            usable = [str(n) for n in range(1, spec.heads + 1) if not _indivisible(spec, n)]
            raise ValueError(
                f"--tp-size {ranks} does not divide this model's {problem}. "
                f"Use one of {', '.join(usable)}."
            )

        if expert_groups > 1 and (not spec.experts or spec.experts.count % expert_groups):
            count = spec.experts.count if spec.experts else 0
            raise ValueError(
                f"--ep-size {expert_groups} does not divide this model's {count} experts."
            )
        heads, kv_heads = (_share(total, rank, ranks) for total in (spec.heads, spec.kv_heads))
        return cls(rank, ranks, heads, kv_heads, expert_groups)

    def share(self, total: int) -> range:
        return _share(total, self.rank, self.ranks) if total else range(0)

    def experts(self, count: int) -> range:
        """The routed experts of which this rank holds a part."""
        return _share(count, self.rank * self.expert_groups // self.ranks, self.expert_groups)

    def holds_expert(self, name: str, spec: ModelSpec) -> bool:
        """False only for a tensor of another rank's expert."""
        expert = expert_of(name)
        if not spec.experts or expert is None or expert >= spec.experts.count:
            return True
        return expert in self.experts(spec.experts.count)

    def expert_columns(self, width: int) -> range:
        ranks = self.ranks // self.expert_groups
        return _share(width, self.rank % ranks, ranks)

    def cut(self, weight: Any, source: str, head_dim: int) -> Any:
        """This rank's part of a layer's q, k, v, o, gate, up or down."""
        heads = self.kv_heads if source in ("k", "v") else self.heads
        mine = slice(heads.start * head_dim, heads.stop * head_dim)
        if source in ("gate", "up", "down"):
            columns = self.share(weight.shape[source == "down"])
            mine = slice(columns.start, columns.stop)
        return weight[:, mine] if source in ("o", "down") else weight[mine]


@dataclass(frozen=True)
class Stage:
    spec: ModelSpec
    layers: range

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.spec.layers)

    @property
    def sliding_layers(self) -> int:
        return sum(self.spec.layers[index].window is not None for index in self.layers)

    @property
    def global_layers(self) -> int:
        return len(self.layers) - self.sliding_layers

    def holds(self, name: str) -> bool:
        """Whether this stage loads the tensor.

        An unknown one counts, so that loading refuses it.
        """
        if (layer := layer_of(name)) is not None:
            return layer in self.layers or layer >= len(self.spec.layers)
        if name.startswith(VISION_PARTS):
            return self.is_first
        if name.startswith("model.embed_tokens."):
            return self.is_first or (self.is_last and self.spec.tied_head)
        return self.is_last or not name.startswith(("model.norm.", "lm_head."))


def _share(total: int, rank: int, ranks: int) -> range:
    # With fewer KV heads than ranks, neighbouring ranks hold the same one.
    first = rank * total // ranks
    return range(first, first + max(total // ranks, 1))


def _indivisible(spec: ModelSpec, ranks: int) -> str | None:
    if spec.heads % ranks:
        return f"{spec.heads} attention heads"
    if spec.kv_heads % ranks and ranks % spec.kv_heads:
        return f"{spec.kv_heads} KV heads"
    widths = [spec.intermediate_size, *map(spec.mlp_width, range(len(spec.layers)))]
    if vision := spec.vision:
        widths += [vision.intermediate_size, vision.projector_width]
        if vision.heads % ranks:
            return f"{vision.heads} vision heads"
    return next((f"MLP width of {width}" for width in widths if width % ranks), None)
