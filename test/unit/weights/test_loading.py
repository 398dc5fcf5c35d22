import re

import pytest
import torch
from torch import nn

from sglang_cohere.evals.random_model import SMALL, random_tensors
from sglang_cohere.host.model.weights.parameters import fill_parameters
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import EMBEDDING, HEAD

FORMS = {
    "separate": ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"],
    "joined": ["joined_in", "joined_out"],
}
UP = "model.layers.3.mlp.up_proj.weight"


@pytest.fixture(params=FORMS)
def load(request):
    """Loads into parameters named as the model's, and returns what each was given."""
    modules = ["input_layernorm", *FORMS[request.param]]
    names = [f"model.layers.{index}.{module}.weight" for index in range(4) for module in modules]

    def load(change, whole=True):
        received = []
        model = nn.Module()
        parameters = {name: torch.zeros(1) for name in [*names, EMBEDDING, "model.norm.weight"]}
        for name, parameter in parameters.items():
            parameter.weight_loader = lambda _, tensor, *part, name=name: received.append(
                (name, *part)
            )
        model.named_parameters = parameters.items
        tensors = dict(random_tensors(SMALL))
        change(tensors)
        fill_parameters(model, parse_spec(SMALL), tensors.items(), whole=whole)
        return received

    return load


def test_each_tensor_goes_to_a_place_of_its_own_and_no_bias_is_asked_for(load):
    assert len(set(load(lambda _: None))) == 2 + 4 * 8


@pytest.mark.parametrize(
    "name", [UP, "model.layers.0.self_attn.k_proj.weight", "model.norm.weight", EMBEDDING]
)
def test_missing_tensor_is_named(load, name):
    with pytest.raises(CheckpointError, match=f"lacks {name}\\."):
        load(lambda tensors: tensors.pop(name))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.4.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.gate_up_proj.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.0.self_attn.q_proj.bias",
    ],
)
def test_unknown_tensor_is_named(load, name):
    with pytest.raises(CheckpointError, match=f"holds {name},"):
        load(lambda tensors: tensors.update({name: torch.ones(108)}))


@pytest.mark.parametrize("shape", [(201, 108), (203, 108), (108, 202), (202 * 108,)])
def test_misshapen_half_of_a_merged_matrix_is_named(load, shape):
    with pytest.raises(CheckpointError, match=re.escape(f"{UP} has shape {shape}") + r".*202, 108"):
        load(lambda tensors: tensors.update({UP: torch.ones(shape)}))


def test_quantised_tensor_in_a_plain_checkpoint_is_refused(load):
    with pytest.raises(CheckpointError, match=f"{UP} is stored as torch.int8"):
        load(lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}))


def test_leftovers_that_change_nothing_are_accepted(load):
    def add_leftovers(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors["model.layers.0.self_attn.q_proj.bias"] = torch.zeros(144)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(12)

    assert load(add_leftovers) == load(lambda _: None)


def test_calibration_leftovers_are_ignored_unless_they_scale_the_inputs(load):
    module = "model.layers.0.mlp.up_proj"
    leftovers = {
        f"{module}.{leaf}": torch.ones(1) for leaf in ("input_quantizer._amax", "input_scale")
    }
    assert load(lambda tensors: tensors.update(leftovers)) == load(lambda _: None)
    scale = f"{module}.input_quantizer._pre_quant_scale"
    with pytest.raises(CheckpointError, match=f"holds {scale},"):
        load(lambda tensors: tensors.update({scale: torch.ones(108)}))


def test_head_that_differs_from_its_tied_embedding_is_not_dropped(load):
    with pytest.raises(CheckpointError, match=r"lm_head\.weight differs"):
        load(lambda tensors: tensors.update({HEAD: -tensors[EMBEDDING]}))


def test_update_of_a_running_model_may_be_partial(load):
    assert len(load(lambda tensors: tensors.pop(UP), whole=False)) == 1 + 4 * 8
