import json

import pytest

from harness.speed.engines import OURS
from harness.speed.limits import Limits
from harness.speed.report import Report, table
from harness.speed.results import EngineResult, WidthResult
from sglang_cohere.evals.loads import CELLS
from sglang_cohere.evals.random_model import R7B_EIGHTH
from sglang_cohere.spec import parse_spec

SPEC = parse_spec(R7B_EIGHTH)
LIMITS = Limits(51e9, flops=371e9, integer_operations=642e9)


def result(width, ours, peer, **fields):
    def engine(medians):
        speeds = {cell: [1, median, 999] for cell, median in zip(CELLS, medians, strict=False)}
        return EngineResult("its settings", 3, 4 * 10**9, speeds)

    return WidthResult(width, {OURS: engine(ours), "peer": engine(peer)}, [LIMITS], **fields)


def test_limits_follow_from_the_work_per_token():
    def limits(width):
        return [LIMITS.speed(SPEC, cell, width) for cell in CELLS[:3]]

    assert limits("bf16") == pytest.approx([371 / 1.31, 51 / 2.007, 371 / 2.007], rel=2e-3)
    assert limits("int4") == pytest.approx([642 / 1.31, 51 / 0.533, 642 / 2.007], rel=2e-3)
    fast = Limits(51e9, 1e15, 1e15)
    assert fast.speed(SPEC, CELLS[2], "bf16") == pytest.approx(16 * limits("bf16")[1])


def test_each_kind_of_miss_is_reported():
    missed = result(
        "int8", (350, 38, 200), (200, 39, 90), model_bytes=1e9, idle_bytes=2_800_000_000
    )
    assert missed.misses(SPEC) == [
        "int8, prefill 512: 71% of the limit, not 75%",
        "int8, prefill 512: 1.75 times peer, not 1.96",
        "int8, decode, 1 stream: 0.97 times peer, not 1.00",
        "int8, memory: 1.20 times the weights and KV pool",
    ]
    assert result("bf16", (250, 22, 150), (200, 20, 140)).misses(SPEC) == [
        "bf16, geometric mean: 1.14 times the best peer, not 1.5"
    ]


def test_nearly_matching_a_peer_that_is_near_the_limit_is_enough():
    assert result("bf16", (250, 22, 150), (100, 22.5, 50)).misses(SPEC) == []


def test_table_file_and_plot_hold_the_medians(tmp_path):
    measured = result("int4", (432, 70, 250, 300), (216, 35, 125))
    text = table(measured, SPEC)
    assert "(mean 2.00x) | 2.00x | 2.00x | 2.00x |  |" in text
    assert "not timed" in text
    report = Report(
        "r7b-8", {"cpu": "Some CPU", "threads": "2", "instruction set": "avx2"}, [measured]
    )
    report.save(tmp_path / "speed.json")
    report.plot(tmp_path / "speed.svg")
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert saved["widths"][0]["engines"][OURS]["speeds"]["prefill 512"] == [1, 432, 999]
    assert all(word in (tmp_path / "speed.svg").read_text() for word in (">432<", "Some CPU"))
