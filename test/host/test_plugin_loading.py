"""The ways into SGLang that are not its launcher. In each, our class must serve."""

import subprocess
import sys
from unittest import mock

import pytest
import sglang.srt

from sglang_cohere import plugin
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.host.attaching import find_problem
from sglang_cohere.host.manifest import Hook
from support.host.resolving import in_fresh_process, receive, resolve_and_pickle
from support.models import write_config, write_model

OURS = "sglang_cohere.models.cohere2"


def test_processes_that_load_no_plugins_still_get_our_class(tmp_path):
    """The first stands for an offline benchmark, and the second for its ranks or a Ray actor."""
    module, pickled = in_fresh_process(resolve_and_pickle, str(write_config(tmp_path, SMALL)))
    assert module == in_fresh_process(receive, pickled) == OURS


def test_platform_entry_point_watches_for_flags_beside_a_gpu_too(monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    with mock.patch("sglang_cohere.host.plugin_loading.watch_arguments") as watch:
        assert plugin.choose_platform() is None
    watch.assert_called_once_with()


def test_program_may_load_the_plugins_before_anything_else():
    code = "from sglang.srt.plugins import load_plugins; load_plugins()\n"
    code += "from sglang_cohere.host.attaching import require_attached; require_attached()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sglangs_offline_benchmark_runs_our_class(tmp_path):
    command = [sys.executable, "-m", "sglang.benchmark.one_batch", "--quantization", "int8"]
    command += [
        "--model-path",
        write_model(tmp_path, {**SMALL, "vocab_size": 10_000}),
        "--batch-size",
        "2",
    ]
    command += ["--input-len", "20", "--output-len", "3"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert f"sglang-cohere serves {OURS}" in run.stderr
    assert "median throughput" in run.stdout


def test_library_that_fails_to_import_shows_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "needs_cuda.py").write_text("raise ImportError('libcuda.so.1: no such file')")
    monkeypatch.setattr("sglang.srt.__path__", [*sglang.srt.__path__, str(tmp_path)])
    function = "model.registry:choose_model"
    with pytest.raises(ImportError, match=r"libcuda\.so\.1"):
        find_problem(Hook("before", "needs_cuda.Pool.size()", function))
    assert find_problem(Hook("before", "moved.size()", function)) == "this SGLang has no such name"
