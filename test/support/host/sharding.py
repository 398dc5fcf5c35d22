"""Command A on eight ranks, with tensors that have shapes and places but no values."""

from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from sglang_cohere.host.launch.plan import plan_for_flags
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.names import checkpoint_shapes
from support.host.resolving import resolved_arguments
from support.models import COMMAND_A

RANKS = 8
# Every layer is cut alike.
CONFIG = {**COMMAND_A, "num_hidden_layers": 4, "use_qk_norm": True}
SHAPES = checkpoint_shapes(parse_spec(CONFIG))


class Copies(TorchFunctionMode):
    """Notes which block of each checkpoint tensor is copied."""

    def __init__(self):
        super().__init__()
        self.name = None
        self.blocks = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            assert args[0].shape == args[1].shape
            corner = divmod(args[1].storage_offset(), SHAPES[self.name][-1])
            self.blocks[self.name] = (corner, tuple(args[1].shape))
        return function(*args, **(kwargs or {}))

    def tensors(self):
        for self.name, shape in SHAPES.items():
            yield self.name, torch.empty(shape, device="meta")


def load_each_rank(path):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish

    load_plugins()
    arguments = resolved_arguments(path, ["--attention-backend", "triton", "--tp-size", "8"])
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    from sglang_cohere.host.model.runtime import current_runtime
    from sglang_cohere.host.model.weights.parameters import fill_parameters
    from sglang_cohere.models.cohere2 import CohereModel

    plan = plan_for_flags(arguments)
    spec = parse_spec(CONFIG)
    loaded = {}
    for rank in range(RANKS):
        group = SimpleNamespace(rank_in_group=rank, world_size=RANKS)
        place = {"tp_rank": rank, "attn_tp_rank": rank, "moe_tp_rank": rank, "tp_group": group}
        with get_parallel().override(**place), torch.device("meta"):
            runtime = current_runtime(plan, None)
            model = torch.nn.ModuleDict({"model": CohereModel(spec, runtime, "model")})
        with Copies() as copies:
            fill_parameters(model, spec, copies.tensors(), whole=True)
        loaded[rank] = copies.blocks, sum(p.numel() for p in model.parameters())
    return loaded
