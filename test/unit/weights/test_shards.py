import pytest

from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.shards import Shard

SPEC = parse_spec(COMMAND_R7B)


@pytest.mark.parametrize("ranks", [1, 2, 8, 16, 32])
def test_each_rank_holds_the_kv_heads_that_its_queries_read(ranks):
    shards = [Shard.of(SPEC, rank, ranks) for rank in range(ranks)]
    assert [head for shard in shards for head in shard.heads] == list(range(32))
    assert [column for shard in shards for column in shard.share(14336)] == list(range(14336))
    for shard in shards:
        assert {head // 4 for head in shard.heads} == set(shard.kv_heads)


def test_rank_count_that_does_not_divide_is_refused_with_those_that_do():
    with pytest.raises(ValueError, match=r"--tp-size 3 .* 32 attention heads.* 1, 2, 4, 8, 16, 32"):
        Shard.of(SPEC, 0, 3)
