"""How weights reach a model, at the start and in an update."""

import inspect

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from support.host.stock import mended_at
from support.host.stock_engine import TINY, Engine
from support.models import write_model

_LOADER = "model_loader.loader.DefaultModelLoader"
_UPDATES = "model_executor.model_runner_components.weight_updater"
_NORM = "model.norm.weight"


class Joined(torch.nn.Module):
    """Like our blocks, it knows where a tensor goes, and has no parameter of that name."""

    def __init__(self):
        super().__init__()
        self.joined = torch.nn.Parameter(torch.zeros(2), requires_grad=False)

    def load_weights(self, weights):
        self.joined.copy_(dict(weights)["o_proj"])


def update_from(engine, folder):
    return engine.administer("/update_weights_from_disk", {"model_path": str(folder)})


@mended_at(f"{_LOADER}._get_weights_iterator")
def test_error_does_not_name_the_file_that_is_cut_off(tmp_path):
    file = min(write_model(tmp_path, TINY).glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SafetensorError) as error:
        Engine(tmp_path)
    assert file.name not in str(error.value)


@mended_at(f"{_LOADER}._get_all_weights")
def test_model_is_given_its_tensors_and_not_their_files(tmp_path):
    from sglang.srt.models.commandr import Cohere2ForCausalLM

    calls = []
    Cohere2ForCausalLM.load_weights = lambda _, *given, **named: calls.append((given, named))
    Engine(tmp_path)
    [((tensors,), named)] = calls
    assert not named
    assert inspect.isgenerator(tensors)


@mended_at("model_loader.loader.get_model_loader")
def test_sharded_state_is_copied_by_name_without_asking_the_model(tmp_path):
    from sglang.srt.model_loader import loader

    write_model(tmp_path, TINY)
    save_file({"o_proj": torch.ones(2)}, tmp_path / "model-rank-0-part-0.safetensors")
    loader._initialize_model = lambda *_, **__: Joined()
    with pytest.raises(KeyError, match="o_proj"):
        Engine(tmp_path, load_format="sharded_state")


@mended_at(f"{_UPDATES}._model_load_weights_direct")
def test_direct_update_is_copied_by_name_without_asking_the_model():
    from sglang.srt.model_executor.model_runner_components import weight_updater

    with pytest.raises(KeyError, match="o_proj"):
        weight_updater._model_load_weights_direct(Joined(), [("o_proj", torch.ones(2))])


@mended_at(f"{_UPDATES}.WeightUpdater.update_weights_from_disk")
def test_incomplete_checkpoint_is_mixed_into_the_model(tmp_path):
    def keep_only_a_new_norm(tensors):
        norm = torch.full_like(tensors[_NORM], 2)
        tensors.clear()
        tensors[_NORM] = norm

    engine = Engine(tmp_path / "first")
    assert update_from(
        engine, write_model(tmp_path / "part", TINY, keep_only_a_new_norm)
    ).is_success
    assert (engine.runner.model.get_parameter(_NORM) == 2).all()


@mended_at(f"{_UPDATES}.WeightUpdater.update_weights_from_disk")
def test_failed_update_undoes_an_earlier_one_from_tensors(tmp_path):
    engine = Engine(tmp_path / "first")
    norm = engine.runner.model.get_parameter(_NORM)
    original = norm.clone()
    assert engine.runner.weight_updater.update_weights_from_tensor([(_NORM, 2 * original)])[0]
    assert not norm.equal(original)
    wider = write_model(tmp_path / "wider", {**TINY, "hidden_size": 64})
    assert not update_from(engine, wider).is_success
    assert norm.equal(original)
