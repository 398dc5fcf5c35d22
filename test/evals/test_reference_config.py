import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference_config import reference_config, window_of
from sglang_cohere.spec import GLOBAL, SLIDING
from support.models import AYA_VISION, COMMAND_R, without, write_config

LISTED = {**SMALL, "layer_types": [GLOBAL, SLIDING, SLIDING, SLIDING]}


@pytest.mark.parametrize(
    ("config", "overrides", "kinds"),
    [
        (SMALL, {}, "sssf"),
        ({**without(SMALL, "sliding_window_pattern"), "layer_switch": 3}, {}, "ssfs"),
        ({**SMALL, "layer_switch": 3}, {}, "sssf"),
        (LISTED, {}, "fsss"),
        (LISTED, {"layer_switch": 2}, "sfsf"),
        (AYA_VISION, {"text_config": {"sliding_window_pattern": 2}}, "sfsf"),
    ],
)
def test_layer_kinds_come_from_the_file_and_the_overrides(tmp_path, config, overrides, kinds):
    found = reference_config(write_config(tmp_path, config), overrides)
    assert "".join(kind[0] for kind in found.get_text_config().layer_types) == kinds
    assert window_of(found) == 8


def test_override_of_theta_beats_the_newer_spelling(tmp_path):
    config = {**COMMAND_R, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    found = reference_config(write_config(tmp_path, config), {"rope_theta": 9.0})
    assert (found.rope_parameters["rope_theta"], window_of(found)) == (9, None)
