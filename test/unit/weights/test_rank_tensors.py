import pytest
import torch

from sglang_cohere.evals.random_model import SMALL, random_tensors
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.rank_tensors import as_checkpoint_tensors
from sglang_cohere.weights.shards import Shard
from support.models import MOE

LAYER = "model.layers.1"


@pytest.mark.parametrize("rank", [0, 1])
def test_state_that_a_joined_block_saved_gives_its_rank_the_same_shares(rank):
    spec = parse_spec(SMALL)
    tensors = dict(random_tensors(SMALL))
    shard = Shard.of(spec, rank, 2)

    def shares(source, parts):
        owner = {part: "mlp" if len(part) > 1 else "self_attn" for part in parts}
        whole = (source[f"{LAYER}.{owner[part]}.{part}_proj.weight"] for part in parts)
        return [shard.cut(w, part, spec.head_dim) for w, part in zip(whole, parts, strict=True)]

    first = ("q", "k", "v", "gate", "up")
    second = ("o", "down")
    saved = {
        f"{LAYER}.joined_in.weight": torch.cat(shares(tensors, first)),
        f"{LAYER}.joined_out.weight": torch.cat(shares(tensors, second), dim=1),
    }
    loaded = dict(as_checkpoint_tensors(saved.items(), spec, shard))
    assert all(tensor.shape == tensors[name].shape for name, tensor in loaded.items())
    torch.testing.assert_close(shares(loaded, first + second), shares(tensors, first + second))


def test_stacked_experts_of_the_second_rank_get_their_own_numbers():
    spec = parse_spec(MOE)
    tensors = dict(random_tensors(MOE))
    names = [
        [f"{LAYER}.mlp.experts.{n}.{p}_proj.weight" for p in ("gate", "up")] for n in (3, 4, 5)
    ]
    stacked = torch.stack([torch.cat([tensors[name] for name in pair]) for pair in names])
    saved = [(f"{LAYER}.mlp.experts.w13_weight", stacked)]
    loaded = dict(as_checkpoint_tensors(saved, spec, Shard.of(spec, 1, 2, expert_groups=2)))
    assert all(torch.equal(loaded[name], tensors[name]) for pair in names for name in pair)
