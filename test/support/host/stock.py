"""Ties the tests in test/host/stock to the hooks, and gives them an SGLang without our plugin."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_TESTS = Path(__file__).parents[2] / "host" / "stock"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_PLUGINS": "none",
    "TRITON_INTERPRET": "1",
}
# Imports take most of the time, so they are done once, before the tests' processes are forked.
_IMPORTED = (
    "sglang.srt.constrained.xgrammar_backend",
    "sglang.srt.dllm.algorithm",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
    "pytest",
    "support.host.stock_engine",
)
_SECONDS_A_TEST = 120


def mended_at(*targets):
    """Names the targets, as the manifest spells them, of the hooks that a test's fault needs."""

    def mark(test):
        test.mended_at = targets
        return test

    return mark


def targets_with_a_test() -> set[str]:
    modules = (runpy.run_path(str(file)) for file in _TESTS.glob("test_*.py"))
    values = (value for module in modules for value in module.values())
    return {target for value in values for target in getattr(value, "mended_at", ())}


@contextlib.contextmanager
def stock_processes():
    """Yields a function that runs a test in a new process, and returns its traceback if any."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, _import_stock_sglang, (folder,)) as parent,
    ):
        yield lambda *test: parent.submit(_fork_and_run, *test).result()


def _import_stock_sglang(temporary_folder):
    tempfile.tempdir = temporary_folder
    os.environ.update(_ENVIRONMENT)
    import torch
    from sglang.srt import platforms
    from sglang.srt.platforms.cpu import CpuDeviceMixin
    from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

    class PlainCpu(CpuDeviceMixin, SRTPlatform):
        """A plugin's CPU platform, with no hook."""

        _enum = PlatformEnum.OOT

        def get_default_attention_backend(self):
            return "torch_native"

        def get_torch_profiler_activity_str(self):
            return "CPU"

        def get_torch_profiler_activity(self):
            return torch.profiler.ProfilerActivity.CPU

    platforms._current_platform = PlainCpu()
    for module in _IMPORTED:
        importlib.import_module(module)
    gc.freeze()


def _fork_and_run(*test):
    reading, writing = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: writing.send(_run(*test)))
    child.start()
    writing.close()
    try:
        return reading.recv() if reading.poll(_SECONDS_A_TEST) else "The test did not end."
    except EOFError:
        return "The test's process has died."
    finally:
        # A test may leave threads that never end.
        child.kill()
        child.join()


def _run(file, name, arguments):
    try:
        runpy.run_path(str(file))[name](**arguments)
        assert "sglang_cohere.plugin" not in sys.modules, "The test has loaded our plugin."
    except BaseException:  # pytest's own failures are no `Exception`, and cannot be pickled.
        return traceback.format_exc()
    return None
