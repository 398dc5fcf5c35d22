import os
import re
import signal
import time

import psutil
import pytest
import torch

from sglang_cohere.cpu.library import active_library
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import StartError, serve
from support.models import write_model
from support.parity import ask, assert_parity, prompt
from support.servers import serving


def test_one_line_says_that_our_class_serves_and_how(plain):
    (line,) = re.findall("sglang-cohere serves .*", plain.server.log)
    assert "sglang_cohere.models.cohere2.Cohere2ForCausalLM" in line
    assert "layers 3 sliding, 1 global; window 8; attention backend cohere_cpu" in line
    assert f"instruction set {active_library().instruction_set} " in line


def test_start_warns_only_of_what_concerns_the_user(plain):
    start = plain.server.log.partition("fired up")[0]
    warnings = re.findall(r"(?:Warning: |\[transformers\] |Applied \d hook).*", start)
    assert [line for line in warnings if "'sglang serve' is the recommended" not in line] == []


def test_idle_server_leaves_the_cores_alone(plain):
    def busy_seconds():
        children = psutil.Process(plain.server.pid).children(recursive=True)
        return sum(sum(child.cpu_times()[:2]) for child in children)

    before = busy_seconds()
    time.sleep(3)
    assert busy_seconds() - before < 1.5


def test_missing_half_of_a_merged_matrix_stops_the_start(tmp_path):
    name = "model.layers.3.mlp.up_proj.weight"
    path = write_model(tmp_path, SMALL, lambda tensors: tensors.pop(name))
    with pytest.raises(StartError, match=f"The checkpoint lacks {name}"), serve(path):
        pass


def test_server_that_stops_later_has_its_log_in_the_error(tmp_path):
    def ask_a_stopped_server():
        with serve(write_model(tmp_path, SMALL), "--skip-server-warmup") as server:
            os.killpg(server.pid, signal.SIGKILL)
            server.generate([5, 6], 1)

    with pytest.raises(RequestError, match=r"(?s)No answer.*log ends.*fired up"):
        ask_a_stopped_server()


def test_weights_are_replaced_while_serving_by_a_whole_checkpoint_only(tmp_path):
    def change(tensors):
        tensors["model.layers.2.mlp.down_proj.weight"] *= -1

    first = write_model(tmp_path / "a", SMALL)
    second = write_model(tmp_path / "b", SMALL, change)
    damages = {
        "lacks model.norm.weight": lambda tensors: tensors.pop("model.norm.weight"),
        "has shape": lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
        "not finite": lambda tensors: tensors["model.norm.weight"].fill_(torch.nan),
    }
    with serving(first, "float32") as served:
        for place, (cause, damage) in enumerate(damages.items()):
            broken = write_model(
                tmp_path / str(place), SMALL, lambda t, d=damage: (change(t), d(t))
            )
            with pytest.raises(RequestError, match=f"400.*{cause}"):
                served.server.post("/update_weights_from_disk", {"model_path": str(broken)})
            assert_parity(served, ask(served.server, [prompt(20 + place)]))
        assert served.server.post("/update_weights_from_disk", {"model_path": str(second)})[
            "success"
        ]
        served.reference = Reference(second)
        assert_parity(served, ask(served.server, [prompt(40)]))


@pytest.mark.slow
def test_llama_is_served_by_sglang_and_matches_transformers():
    from sglang_cohere.evals.twin import DEFAULT_SOURCE

    with serving(DEFAULT_SOURCE, "float32") as served:
        assert "sglang-cohere serves" not in served.server.log
        assert_parity(served, ask(served.server, [prompt(40)], prompt_logprobs=True))
