"""SIGTERM goes to one process, and Ctrl-C to its whole group. Neither may leave any behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from sglang_cohere.evals.process_group import process_group
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import serve
from support.models import write_model
from support.warm_launcher import COLD

BENCHMARKS = Path(__file__).parents[2] / "benchmark"
COMMAND = Path(sys.executable).with_name("sglang-cohere")
SIGNALS = {
    "SIGTERM": lambda pid: os.kill(pid, signal.SIGTERM),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
}
slow = pytest.mark.slow


def wait_until(condition, seconds):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.1)
    return condition()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pid, name, children=1):
    """Signals once that many processes are below it."""
    parent = psutil.Process(pid)
    assert wait_until(lambda: len(parent.children(recursive=True)) >= children, 300)
    family = [parent, *parent.children(recursive=True)]
    SIGNALS[name](pid)
    wait_until(lambda: not any(map(is_running, family)), 90)
    assert not list(filter(is_running, family))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", SMALL)


@slow
@pytest.mark.parametrize("name", SIGNALS)
def test_serving_server_leaves_no_process(model, name):
    with serve(model, env=COLD) as server:
        assert_all_end(server.pid, name)


@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("Ctrl-C", marks=slow)])
def test_starting_server_leaves_no_process(model, name):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--port", "0"]
    with process_group(command) as launcher:
        # The scheduler and the detokenizer.
        assert_all_end(launcher.pid, name, children=2)


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize(
    "command",
    [
        pytest.param([COMMAND, "verify"], id="verify"),
        pytest.param([COMMAND, "demo", "model"], id="demo", marks=slow),
        pytest.param([sys.executable, BENCHMARKS / "soak/bench_soak.py"], id="soak", marks=slow),
    ],
)
def test_command_stops_its_server_and_removes_its_files(model, tmp_path, command, name):
    (temporary := tmp_path / "temporary").mkdir()
    env = {**os.environ, "TMPDIR": str(temporary), "SGLANG_COHERE_MMLU_DIR": "absent"}
    with process_group(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as process:
        assert wait_until(lambda: list(temporary.glob("sglang-*.log")), 300)
        assert_all_end(process.pid, name)
        assert process.wait() == 130
        assert process.stderr.read().endswith(b"Interrupted.\n")
    assert not [*temporary.glob("sglang-*.log"), *temporary.rglob("*.safetensors")]
