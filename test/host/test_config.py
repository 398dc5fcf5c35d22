"""Each test also shows what stock SGLang does, which is why the hook exists."""

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.spec import GLOBAL, SLIDING
from support.host.resolving import resolve
from support.models import COMMAND_R, without, write_config


def test_layer_switch_reaches_sglang_and_its_pool(tmp_path):
    path = write_config(tmp_path, {**without(SMALL, "sliding_window_pattern"), "layer_switch": 2})
    ours = resolve(path)
    stock = resolve(path, plugin=False)
    assert ours["config"]["layer_types"] == [SLIDING, GLOBAL] * 2
    assert ours["sliding_layers"] == [0, 2]
    assert stock["sliding_layers"] == [0, 1, 2]


def test_users_overrides_reach_the_spec(tmp_path):
    overrides = '{"sliding_window": 7, "sliding_window_pattern": 2}'
    resolved = resolve(write_config(tmp_path, SMALL), "--json-model-override-args", overrides)
    assert (resolved["config"]["sliding_window"], resolved["sliding_layers"]) == (7, [0, 2])


def test_context_length_alone_lifts_an_understated_context(tmp_path):
    path = write_config(tmp_path, {**SMALL, "max_position_embeddings": 8192})
    assert resolve(path)["context"] == 8192
    assert resolve(path, "--context-length", 131072)["context"] == 131072
    with pytest.raises(ValueError, match="greater than the derived"):
        resolve(path, "--context-length", 131072, plugin=False)


def test_model_with_rotary_global_layers_is_not_lifted_without_sglangs_switch(tmp_path):
    with pytest.raises(ValueError, match="SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"):
        resolve(write_config(tmp_path, COMMAND_R), "--context-length", 4096)


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, [], "rotary scaling"),
        ({}, ["--tp-size", 4], "--tp-size 4 does not divide this model's 6 attention heads"),
        ({}, ["--quantization", "fp8"], "cannot quantise to fp8"),
        ({}, ["--attention-backend", "flex_attention"], "not known to apply"),
    ],
)
def test_launch_that_would_be_wrong_is_refused_before_loading(tmp_path, keys, flags, message):
    with pytest.raises(ValueError, match=message):
        resolve(write_config(tmp_path, {**SMALL, **keys}), *flags)


def test_switch_with_a_value_that_means_nothing_stops_the_start(tmp_path):
    with pytest.raises(ValueError, match="TRUST_CONTROL_TOKENS is 'no'"):
        resolve(write_config(tmp_path, SMALL), env={"SGLANG_COHERE_TRUST_CONTROL_TOKENS": "no"})
