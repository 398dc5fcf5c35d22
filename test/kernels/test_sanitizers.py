"""Shows that scripts/sanitize can fail."""

import subprocess
import sys

import pytest

# The row is said to be longer than it is. It ends where a vector does, since the sanitizer has no
# name for a load that is only partly outside.
OVERRUN = """
import sys, torch
from sglang_cohere.cpu.abi import DTYPES, Library, Rows
row, draw, token = torch.ones(1024), torch.ones(4).double(), torch.zeros(1).long()
rows = Rows(row.data_ptr(), 1, 1100, 1100, DTYPES[torch.float32])
Library("sanitized", sys.argv[1]).call("sc_sample", rows, draw.data_ptr(), token.data_ptr())
"""


@pytest.mark.skipif("not config.getoption('sanitize')", reason="scripts/sanitize runs this")
def test_read_past_a_tensor_is_caught(library):
    command = [sys.executable, "-c", OVERRUN, library.handle._name]
    run = subprocess.run(command, capture_output=True, text=True)
    assert "AddressSanitizer: heap-buffer-overflow" in run.stderr
    assert "sample.h" in run.stderr
