import json
import subprocess
import sys
from subprocess import PIPE

import pytest

from harness.peers.ik_llama import read_seconds
from harness.speed.engines import OURS
from harness.speed.limits import Limits
from harness.speed.memory import PeakMemory
from harness.speed.report import Report, read_quality, table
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
    assert limits("int4") == pytest.approx([642 / 1.31, 51 / 0.5496, 642 / 2.007], rel=2e-3)
    fast = Limits(51e9, 1e15, 1e15)
    assert fast.speed(SPEC, CELLS[2], "bf16") == pytest.approx(16 * limits("bf16")[1])


def test_ceiling_is_the_best_of_all_rounds():
    assert Limits.best([Limits(1, 5, 3), Limits(2, 4, 9), Limits(1, 1, 1)]) == Limits(2, 5, 9)


def test_each_kind_of_miss_is_reported():
    costs = {"model_bytes": 1e9, "idle_bytes": 2_800_000_000, "idle_start_seconds": 2}
    missed = result("int4", (350, 38, 220), (200, 39, 90), **costs)
    missed.engines[OURS].start_seconds = 13
    assert missed.misses(SPEC) == [
        "int4, decode, 1 stream: 41% of the ceiling, not 85%",
        "int4, decode, 1 stream: 0.97 times peer, not 1.00",
        "int4, geometric mean: 1.61 times the best peer, not 2.0",
        "int4, memory: 1.20 times the weights and KV pool",
        "int4, memory with a tiny model: 2.80 GB, not 1.5",
        "int4, second start: 11 s more than a tiny model's, not 10",
    ]
    assert result("bf16", (250, 22, 150), (200, 20, 140)).misses(SPEC) == [
        "bf16, geometric mean: 1.14 times the best peer, not 1.2"
    ]


def test_seconds_are_read_from_ik_llamas_table():
    table = """
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|     4 |     24 |   16 |    448 |    0.512 |   125.00 |    3.840 |   100.00 |    4.352 |   102.94 |
"""
    assert read_seconds(table) == (0.512, 3.84)
    with pytest.raises(RuntimeError, match="printed no result"):
        read_seconds("n_ctx_req = 9000 is greater than n_kv_max")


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
    report.plot(tmp_path / "speed.svg", {"int4": 0.0123})
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert saved["widths"][0]["engines"][OURS]["speeds"]["prefill 512"] == [1, 432, 999]
    shown = (">432<", ">0.0123<", ">not measured<", "Some CPU")
    assert all(word in (tmp_path / "speed.svg").read_text() for word in shown)
    with pytest.raises(ValueError, match="not a result of compare_formats"):
        read_quality(tmp_path / "speed.json")


def test_pages_that_a_fork_shares_count_once():
    memory = PeakMemory()
    code = "import os; held = b'x' * 10**8; os.fork() and print(flush=True); os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as process:
        process.stdout.readline()
        memory.sample()
        assert memory.bytes > 2e8
        memory.count_sharing()
    assert 1e8 < memory.bytes < 1.3e8
