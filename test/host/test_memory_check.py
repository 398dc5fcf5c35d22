"""A model that cannot fit is refused from its config alone: these folders hold no weights."""

import psutil
import pytest

from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.host.launch.memory_check import SETTING
from support.host.resolving import resolve
from support.models import write_config

# In the 32 MLPs, for each unit of their width.
BYTES = 32 * 3 * 4096 * 2


def model_of(folder, share):
    """Its bf16 weights take this share of the machine's free memory."""
    width = 64 * round(share * psutil.virtual_memory().available / BYTES / 64)
    sizes = {"vocab_size": 1024, "head_dim": 2, "intermediate_size": width}
    return write_config(folder, {**COMMAND_R7B, **sizes})


def test_refusal_gives_the_sizes_and_only_a_flag_that_helps(tmp_path):
    sizes = r"take at least [\d.]+ GiB, but this machine has room for [\d.]+ GiB"
    with pytest.raises(ValueError, match=rf"{sizes}. Start with --quantization int4 \([\d.]+ GiB"):
        resolve(model_of(tmp_path, 3.2))
    assert resolve(tmp_path, "--quantization", "int4")["device"] == "cpu"


def test_model_that_no_flag_would_fit_says_so(tmp_path):
    with pytest.raises(ValueError, match="take a smaller model"):
        resolve(model_of(tmp_path, 8))


def test_each_replica_counts(tmp_path):
    resolve(model_of(tmp_path, 0.6))
    with pytest.raises(ValueError, match="take at least"):
        resolve(tmp_path, "--dp-size", 3)


def test_setting_skips_the_check(tmp_path):
    assert resolve(model_of(tmp_path, 8), env={SETTING: "0"})["device"] == "cpu"
