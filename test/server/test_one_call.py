"""A decode step crosses from Python once for all layers, unless a hook watches one."""

import json

import pytest

from sglang_cohere.evals.server import serve
from support.models import MOE, write_model
from support.parity import ask, prompt

LAYERS = MOE["num_hidden_layers"]


@pytest.mark.parametrize(
    ("watched", "crossings"),
    # The final norm is a call too.
    [("model", 2), pytest.param("model.layers.1", LAYERS + 1, marks=pytest.mark.slow)],
)
def test_crossings_of_a_decode_step(tmp_path, watched, crossings):
    log = tmp_path / "crossings"
    hook = {"target_modules": [watched], "hook_factory": "support.crossings:start_counting"}
    flags = ["--forward-hooks", json.dumps([{**hook, "config": {"log": str(log)}}])]
    with serve(write_model(tmp_path / "model", MOE), *flags) as server:
        ask(server, [prompt(9)], 4)
    # From one step's hook to the next, the head is multiplied too.
    assert log.read_text().split()[-1] == str(crossings + 1)
