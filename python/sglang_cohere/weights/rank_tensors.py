"""Converts between the tensors that one rank holds and the checkpoint's."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes, sources_of
from sglang_cohere.weights.shards import Shard


def split_merged(name: str, tensor: Tensor, spec: ModelSpec, shard: Shard) -> dict[str, Tensor]:
    """Views of a merged parameter, under the names of the checkpoint tensors that they are from."""
    sources = sources_of(name, spec)
    if name in sources:
        return {name: tensor}
    if tensor.dim() == 3:
        # Stacked experts. Where ranks part them, each stands in for those of the other ranks.
        halves = {"w1": (2, 0), "w3": (2, 1), "w2": (1, 0)}
        return {
            source: tensor[expert % len(tensor)].chunk(halves[part][0])[halves[part][1]]
            for source, (_, part, expert) in sources.items()
        }
    shapes = checkpoint_shapes(spec)
    axis = int(".joined_out." in name)
    widths = []
    for source in sources:
        part = source.split(".")[-2].removesuffix("_proj")
        whole = torch.empty(shapes.get(source, (0, 0)), device="meta")
        widths.append(shard.cut(whole, part, spec.head_dim).shape[axis])
    if tensor.dim() != 2 or tensor.shape[axis] != sum(widths):
        raise CheckpointError(
            f"{name} has shape {tuple(tensor.shape)}, but one of {shard.ranks} ranks holds "
            f"{sum(widths)} of its {('rows', 'columns')[axis]}. Use the --tp-size that saved it."
        )
    return dict(zip(sources, tensor.split(widths, axis), strict=True))


def as_checkpoint_tensors(
    tensors: Iterable[tuple[str, Tensor]], spec: ModelSpec, shard: Shard
) -> Iterator[tuple[str, Tensor]]:
    """Repeats each share to its tensor's full size, so that loading cuts the same share again."""
    shapes = checkpoint_shapes(spec)
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    for merged_name, merged in tensors:
        for name, tensor in split_merged(merged_name, merged, spec, shard).items():
            for axis, size in enumerate(shapes.get(name, ())[: tensor.dim()]):
                if tensor.shape[axis] < size:
                    tensor = torch.cat([tensor] * _copies(name, spec, shard), axis)
            # SGLang pads the vocabulary.
            yield name, tensor[: spec.vocab_size] if name in (EMBEDDING, HEAD) else tensor


def join_shares(name: str, shares: Sequence[Tensor], spec: ModelSpec) -> Tensor:
    """A checkpoint tensor's first rows, from the first rows of each rank's share."""
    shapes = checkpoint_shapes(spec)
    shape = shapes.get(name, shapes[EMBEDDING])
    if _follows_kv_heads(name):
        shares = shares[:: max(len(shares) // spec.kv_heads, 1)]
    axis = int(shares[0].shape[1:] != shape[1:])
    return torch.cat(list(shares), axis)[: shape[0]]


def _copies(name: str, spec: ModelSpec, shard: Shard) -> int:
    if ".mlp.experts." in name:
        return shard.ranks // shard.expert_groups
    return min(shard.ranks, spec.kv_heads) if _follows_kv_heads(name) else shard.ranks


def _follows_kv_heads(name: str) -> bool:
    """With more ranks than KV heads, neighbours hold the same share of these."""
    is_text = name.startswith("model.")
    return is_text and name.endswith(("k_proj.weight", "v_proj.weight", "k_norm.weight"))
