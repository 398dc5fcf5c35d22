"""`sglang-cohere check-gpu`, rehearsed on the emulated GPU."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from sglang_cohere import read_results
from sglang_cohere.cli.main import run
from sglang_cohere.evals.gpu_check import device, speed
from sglang_cohere.evals.gpu_check.engines import OURS, STOCK
from sglang_cohere.evals.gpu_check.steps import MEASURING, STEPS, run_step
from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.sizing.capacity import GIB
from sglang_cohere.spec import parse_spec
from support.emulated_gpu import emulating

# PyTorch stands in for this backend, and is far quicker than Triton's interpreter.
FLAGS = ["--attention-backend", "fa3", "--dtype", "float32"]


@pytest.fixture
def emulated(monkeypatch):
    def emulated(fault=""):
        for name, value in emulating(fault).items():
            monkeypatch.setenv(name, value)
        # The steps look for other plugins than ours, to leave them on for SGLang's own class.
        monkeypatch.syspath_prepend(os.environ["PYTHONPATH"].split(os.pathsep)[0])

    return emulated


def results_of(outcome):
    print(*outcome.checks, sep="\n")
    return {check.name: check.result for check in outcome.checks}


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(step, marks=[pytest.mark.slow] * (step != "moe"))
        for step in STEPS
        if step not in {"kernels", *MEASURING}
    ],
)
def test_step_passes(emulated, tmp_path, step):
    emulated()
    results = results_of(run_step(step, tmp_path, FLAGS))
    assert set(results.values()) == {"passed"}
    assert step == "far-key" or {"mixed batch", "reused slots"} <= results.keys()


@pytest.mark.slow
@pytest.mark.parametrize("step", ["r7b-speed", "north-speed"])
def test_both_servers_take_every_load_and_a_rehearsal_claims_no_speed(emulated, tmp_path, step):
    emulated()
    outcome = run_step(step, tmp_path, FLAGS)
    cells = [load.prefill_cell or load.decode_cell for load in speed._LOADS]
    for server in (OURS, STOCK):
        speeds = outcome.figures["speeds"][server]
        assert {cell: len(rounds) for cell, rounds in speeds.items()} == dict.fromkeys(cells, 1)
    # A model with experts has no goal for its share of the bandwidth.
    goals = cells + ["bandwidth"] * (step == "r7b-speed")
    assert results_of(outcome) == dict.fromkeys(goals, "skipped")


def test_pools_hold_more_long_requests_than_a_plain_pool_of_their_size(emulated, tmp_path):
    emulated()
    # The step plans for two bytes a value, so the server's pools must have that type.
    outcome = run_step("32k-requests", tmp_path, [*FLAGS, "--dtype", "bfloat16"])
    # The step has 256 MiB. A request takes 16 MiB in the one global layer, and almost nothing in
    # the one sliding layer. A plain pool gives it 16 MiB in each.
    assert (outcome.figures["ours"], outcome.figures["plain"]) == (15, 7)
    # The goal is set for Command R7B, and a rehearsal does not judge it.
    assert results_of(outcome) == {"requests": "skipped"}


def test_eagle_head_drafts_right_from_a_prefill_graph_and_a_token_map(emulated, tmp_path):
    emulated()
    torch.save(list(range(511, 2, -1)), tmp_path / "map.pt")
    flags = ["--speculative-token-map", str(tmp_path / "map.pt")]
    results = results_of(run_step("eagle", tmp_path, [*FLAGS, *flags]))
    assert results["drafts"] == results["decode past the window"] == "passed"


@pytest.mark.slow
def test_far_key_is_lost_where_no_layer_sees_past_the_window(emulated, tmp_path):
    emulated()
    flags = ["--json-model-override-args", '{"sliding_window_pattern": 3}']
    assert results_of(run_step("far-key", tmp_path, [*FLAGS, *flags])) == {"found": "failed"}


@pytest.mark.slow
def test_step_fails_on_a_window_that_is_one_key_short(emulated, tmp_path):
    emulated("short window in decode")
    results = results_of(run_step("dense", tmp_path, [*FLAGS, "--attention-backend", "triton"]))
    assert results["prefill past the window"] == "passed"
    assert results["decode past the window"] == results["reused slots"] == "failed"


def test_command_carries_on_after_a_failing_step_and_leaves_one_report(emulated, tmp_path):
    emulated()
    command = [sys.executable, "-m", "sglang_cohere", "check-gpu", "--minutes", "30"]
    command += ["--only", "kernels", "dense", "--no-such-flag"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    (file,) = tmp_path.rglob("*.json")
    (report,) = read_results(file)
    assert {check["result"] for check in report["steps"]["kernels"]["checks"]} == {"passed"}
    assert "unrecognized arguments: --no-such-flag" in "".join(
        report["steps"]["dense"]["figures"]["log"]
    )
    assert "rehearsal" in report["machine"]["GPU"]
    assert not report["passed"]


def test_step_that_runs_out_of_time_fails_and_leaves_no_process(emulated, tmp_path, capsys):
    emulated()
    before = set(psutil.Process().children(recursive=True))
    flags = ["--only", "dense", "--minutes", "0.02", "--output", str(tmp_path / "report.json")]
    assert run(["check-gpu", *flags]) == 1
    assert "ran out of time" in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= before


def test_command_says_so_where_there_is_no_gpu(tmp_path):
    with pytest.raises(RuntimeError, match="sees no GPU"):
        run(["check-gpu", "--output", str(tmp_path / "report.json")])


@pytest.mark.parametrize(("gibibytes", "r7b", "north"), [(78, 32, 49), (15, 20, None)])
def test_models_are_as_deep_as_the_card_allows(monkeypatch, gibibytes, r7b, north):
    monkeypatch.setattr(device, "is_rehearsal", lambda: False)
    monkeypatch.setattr(device, "free_bytes", lambda: gibibytes * GIB)
    assert speed._fitted(COMMAND_R7B, speed._WEIGHT_SHARE)["num_hidden_layers"] == r7b
    if north:
        assert speed._fitted(speed._NORTH, speed._WEIGHT_SHARE)["num_hidden_layers"] == north
    assert speed._target("cell", 1.1, 1.15, "").result == "missed"
    assert speed._bytes_read(parse_spec(COMMAND_R7B)) == pytest.approx(2 * 8.03e9, rel=0.001)
