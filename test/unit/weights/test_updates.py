"""A refused update must reach no parameter."""

from types import SimpleNamespace

import pytest
import torch

from sglang_cohere.evals.random_model import SMALL, random_tensors
from sglang_cohere.host.model.weights.loading import WeightLoader
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.choice import reader_for
from sglang_cohere.weights.names import EMBEDDING, HEAD, checkpoint_shapes
from sglang_cohere.weights.updates import check_update

SPEC = parse_spec(SMALL)
NORM = "model.norm.weight"
UP = "model.layers.3.mlp.up_proj"


def test_number_that_overflows_the_served_dtype_is_refused():
    tensors = {NORM: torch.full([108], 1e5)}
    check_update(tensors, SPEC, torch.bfloat16)
    with pytest.raises(CheckpointError, match=r"not finite in torch\.float16"):
        check_update(tensors, SPEC, torch.float16)


def in_fp8():
    tensors = dict(random_tensors(SMALL))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(1)
    return tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.weight": torch.full([202, 108], torch.nan).to(torch.float8_e4m3fn)}, "not finite"),
        ({f"{UP}.weight": torch.ones(200, 108).to(torch.float8_e4m3fn)}, "up_proj"),
        ({f"{UP}.weight_scale": None}, "up_proj"),
        ({NORM: torch.ones(3)}, "has shape"),
        ({HEAD: torch.ones(checkpoint_shapes(SPEC)[EMBEDDING])}, "differs"),
    ],
)
def test_refused_update_of_a_quantised_checkpoint_loads_nothing(change, message):
    reader = reader_for({"quant_method": "fp8", "activation_scheme": "dynamic"})
    runtime = SimpleNamespace(stage=SimpleNamespace(spec=SPEC), reader=reader, decoder=reader)
    vars(runtime).update(quant_config=None, packed=SimpleNamespace(calibrated=False))
    vars(runtime).update(holds=lambda _: True, shard=SimpleNamespace(rank=1))
    loaded = []
    parameters = {name: torch.zeros(1) for name in checkpoint_shapes(SPEC)}
    for parameter in parameters.values():
        parameter.weight_loader = lambda _, weights: loaded.append(weights)
    model = SimpleNamespace(named_parameters=parameters.items, modules=list)
    loader = WeightLoader(runtime)
    for _ in ("start", "update"):
        loader.load(model, in_fp8().items())
    assert len(loaded) == 2 * len(parameters)

    tensors = [(name, t) for name, t in (in_fp8() | change).items() if t is not None]
    with pytest.raises(CheckpointError, match=message):
        loader.load(model, tensors)
    assert len(loaded) == 2 * len(parameters)
