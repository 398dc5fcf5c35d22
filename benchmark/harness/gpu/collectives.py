"""Counts the all-reduces of one forward pass, in a trace from SGLang's own profiler."""

import gzip
import json
import re
import tempfile
from pathlib import Path

from sglang_cohere.evals.client import Client

_ON_GPU = re.compile("all_?reduce|cross_device_reduce", re.IGNORECASE)


def count_all_reduces(server: Client, prompt: list[int]) -> int:
    """Counts on the first rank of a server on this machine, for a prompt of one chunk."""
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = server.get("/server_info")["device"] == "cpu"
        settings = {"activities": ["CPU" if on_cpu else "GPU"], "record_shapes": True}
        server.text("/start_profile", {"output_dir": folder, "with_stack": False, **settings})
        server.generate(prompt, 1)
        server.text("/stop_profile", {})
        events = json.loads(gzip.decompress(min(Path(folder).glob("*.gz")).read_bytes()))
    if on_cpu:
        # The scheduler's own agreements are whole numbers.
        sums = [event for event in events["traceEvents"] if event["name"] == "gloo:all_reduce"]
        return sum(len(event["args"]["Input Dims"][0]) == 2 for event in sums)
    kernels = [event["name"] for event in events["traceEvents"] if event.get("cat") == "kernel"]
    return sum(bool(_ON_GPU.search(name)) for name in kernels)
