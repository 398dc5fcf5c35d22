"""A model that cannot fit is refused from its config alone: these folders hold no weights."""

import pytest

from sglang_cohere.cpu.container import free_memory
from sglang_cohere.evals.random_model import COMMAND_R7B
from sglang_cohere.settings import CHECK_MEMORY
from support.host import cgroups
from support.host.resolving import in_fresh_process, resolve
from support.models import write_config

# In the 32 MLPs, for each unit of their width.
BYTES = 32 * 3 * 4096 * 2


def model_of(folder, share):
    """Its bf16 weights take this share of the machine's free memory."""
    width = 64 * round(share * free_memory() / BYTES / 64)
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
    assert resolve(model_of(tmp_path, 8), env={CHECK_MEMORY.name: "0"})["device"] == "cpu"


@pytest.mark.parametrize("version", [1, 2])
def test_limit_on_a_nested_group_bounds_the_weights_and_the_pool(tmp_path, version):
    groups = {"job": cgroups.memory(version, 1, used=0.5), "job/step": cgroups.memory(version)}
    folder = cgroups.write_groups(tmp_path, version, "/job/step", groups)
    assert in_fresh_process(cgroups.free_memory_as_sglang_sees_it, folder) == 0.5
    with pytest.raises(ValueError, match=r"has room for 0\.4 GiB"):
        in_fresh_process(cgroups.resolve_within, folder, model_of(tmp_path / "model", 0.6))
