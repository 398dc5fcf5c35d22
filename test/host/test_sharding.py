import math
from collections import Counter

from support.host.resolving import in_fresh_process
from support.host.sharding import CONFIG, RANKS, SHAPES, load_each_rank
from support.models import write_config


def test_eight_ranks_take_each_weight_once(tmp_path):
    loaded = in_fresh_process(load_each_rank, str(write_config(tmp_path, CONFIG)))
    for held, size in loaded.values():
        assert size == sum(math.prod(shape) for _, shape in held.values())
    for name, shape in SHAPES.items():
        blocks = Counter(loaded[rank][0][name] for rank in range(RANKS))
        if len(shape) == 1:
            assert blocks == {((0, 0), shape): RANKS}
            continue
        by_input = name.endswith(("o_proj.weight", "down_proj.weight"))
        rows, columns = (shape[0], shape[1] // 8) if by_input else (shape[0] // 8, shape[1])
        corners = [(0, rank * columns) if by_input else (rank * rows, 0) for rank in range(RANKS)]
        assert list(blocks) == [(corner, (rows, columns)) for corner in corners]
