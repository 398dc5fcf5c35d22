"""Runs SGLang's GPU attention backends in a real server on a CPU.

Triton kernels, SGLang's and ours, run in Triton's interpreter. The libraries that SGLang hands
its tables to are replaced by `libraries.py`. As on a GPU, SGLang's graph runners
(`graphs.py`) and its overlap loop are on by default.
"""

import os
import re
from pathlib import Path

_HERE = Path(__file__).parent


def emulating(fault=""):
    """The environment for a launch. `fault` is a key of `plugin.FAULTS`."""
    # The first folder holds the entry points.
    folders = [_HERE / "installed", _HERE.parents[1], *filter(None, [os.getenv("PYTHONPATH")])]
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "EMULATED_FAULT": fault,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "SGLANG_PLATFORM": "emulated_gpu",
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_SWA_EVICTION_INTERVAL": "4",
        "TRITON_INTERPRET": "1",
    }


def assert_real_loop(server, *runners):
    """The overlap loop serves, and these graph runners have replayed a graph."""
    assert not server.get("/server_info")["disable_overlap_schedule"]
    assert set(runners) <= set(re.findall(r"replayed by (.+)CudaGraphRunner", server.log))
