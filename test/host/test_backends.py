"""The flags that are changed or refused. test/parity/test_gpu_backends.py runs the backends."""

from types import SimpleNamespace

import pytest

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.host.launch.speculation import check_speculation
from sglang_cohere.host.launch.windows import window_arguments
from support.host.resolving import backend_on_amd, in_fresh_process, resolve
from support.models import COMMAND_R, write_config

NGRAM = ["--speculative-algorithm", "NGRAM"]


@pytest.mark.parametrize("pair", [("flashinfer", "triton"), ("aiter", "triton"), ("fa3", "aiter")])
def test_backends_that_count_differently_are_not_paired(pair):
    with pytest.raises(ValueError, match=f"--attention-backend {pair[1]} for both"):
        window_arguments(8, *pair)


def test_torch_native_never_gets_the_hybrid_pool(tmp_path):
    resolved = resolve(write_config(tmp_path, SMALL), "--attention-backend", "torch_native")
    assert resolved["sliding_layers"] is None


def test_aiter_uses_its_unified_kernel(tmp_path):
    resolved = resolve(write_config(tmp_path, SMALL), "--attention-backend", "aiter")
    assert resolved["environment"]["SGLANG_USE_AITER_UNIFIED_ATTN"] == "1"


@pytest.mark.parametrize(
    ("config", "flags", "backend"),
    [
        (SMALL, [], "triton"),
        (SMALL, ["--attention-backend", "aiter"], "aiter"),
        (COMMAND_R, [], "aiter"),
    ],
    ids=["a window", "named", "no window"],
)
def test_amds_gpus_get_triton_for_a_sliding_window(tmp_path, config, flags, backend):
    assert in_fresh_process(backend_on_amd, str(write_config(tmp_path, config)), flags) == backend


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--enable-torch-compile"], "Drop --enable-torch-compile"),
        (["--tp-size", 2, "--attn-dp-size", 2], "--attn-dp-size cannot part them"),
        (["--pp-size", 5], "exceeds this model's 4 layers"),
        (["--attention-backend", "torch_native", *NGRAM], "torch_native cannot verify drafts"),
    ],
)
def test_flags_under_which_the_model_would_be_wrong_are_refused(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        resolve(write_config(tmp_path, SMALL), *flags)


def test_flashinfer_may_verify_trees():
    flags = SimpleNamespace(speculative_algorithm="NGRAM", speculative_eagle_topk=4)
    check_speculation(flags, ("flashinfer", "flashinfer"))


@pytest.mark.parametrize("backend", ["triton", "aiter"])
def test_eagle_tree_is_refused_where_it_would_lose_keys(backend):
    flags = SimpleNamespace(speculative_algorithm="EAGLE3", speculative_eagle_topk=4)
    with pytest.raises(ValueError, match="--speculative-eagle-topk 1"):
        check_speculation(flags, (backend, backend))
