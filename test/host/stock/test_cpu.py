"""A plugin's platform on a CPU."""

import io
import os
from pathlib import Path

import pytest

from support.host.stock import mended_at
from support.host.stock_engine import (
    TINY,
    Engine,
    SchedulerStoppedError,
    flags_of,
    forbid_triton,
    resolved,
)

_GIB = 2**30


@mended_at("handle_missing_default_values")
def test_start_without_a_device_takes_the_platforms_for_a_string(tmp_path):
    with pytest.raises(AttributeError, match=r"'torch.device' object has no attribute"):
        resolved(tmp_path, device=None)


@mended_at("handle_missing_default_values")
@pytest.mark.parametrize(
    "flags", [{"device": "cuda"}, {"enable_hierarchical_cache": True}, {"kv_canary": "log"}]
)
def test_flag_that_needs_a_gpu_passes_the_checks(tmp_path, flags):
    found = flags_of(tmp_path, **flags)
    assert {name: getattr(found, name) for name in flags} == flags


@mended_at("handle_missing_default_values")
def test_attention_backend_is_chosen_without_asking_the_platform(tmp_path):
    from sglang.srt.platforms import current_platform

    current_platform.get_default_attention_backend = lambda: "own"
    backend = flags_of(tmp_path, attention_backend=None).attention_backend
    assert backend in ("intel_amx", "torch_native")


@mended_at("handle_missing_default_values")
def test_scheduler_spins_when_idle_and_overlaps_with_no_gpu(tmp_path):
    from sglang.srt.server_args import ServerArgs

    default = ServerArgs(model_path="dummy").disable_overlap_schedule
    flags = flags_of(tmp_path, disable_overlap_schedule=default)
    assert not flags.sleep_on_idle
    assert not flags.disable_overlap_schedule


@mended_at("server_args.ServerArgs.check_server_args")
def test_gpus_attention_backend_fails_only_at_the_first_request(tmp_path):
    engine = Engine(tmp_path, attention_backend="triton")
    forbid_triton()
    with pytest.raises(SchedulerStoppedError, match="NeedsGpuError"):
        engine.generate()


@mended_at("utils.numa_utils.init_threads_binding")
def test_more_ranks_than_numa_nodes_are_refused():
    from sglang.srt.utils.numa_utils import init_threads_binding

    os.environ.pop("SGLANG_CPU_OMP_THREADS_BIND", None)
    with pytest.raises(AssertionError, match="SGLANG_CPU_OMP_THREADS_BIND"):
        init_threads_binding(numa_index=0, world_size=1000)


@mended_at("distributed.bootstrap._init_cpu_threads_env")
def test_start_on_arm_calls_sgl_kernel(tmp_path):
    from sglang.srt.distributed import bootstrap

    bootstrap._is_cpu_arm64 = True
    with pytest.raises(AttributeError, match=r"sgl_kernel.*init_cpu_threads_env"):
        Engine(tmp_path)


@mended_at("configs.update_config.adjust_config_with_unaligned_cpu_tp")
def test_config_is_padded_past_the_checkpoint(tmp_path):
    config = Engine(tmp_path, load_format="dummy").runner.model_config.hf_config
    assert config.intermediate_size > TINY["intermediate_size"]


@mended_at("utils.get_available_gpu_memory")
def test_page_cache_of_a_container_counts_as_used():
    from sglang.srt.utils import device

    files = {"memory.max": str(_GIB), "memory.current": str(_GIB)}
    files["memory.stat"] = f"anon 0\nfile {_GIB}\nactive_file 0\ninactive_file {_GIB}"
    device.open = lambda path, *_, **__: io.StringIO(files[Path(path).name])
    assert device.get_free_cpu_memory() == 0


@mended_at("utils.get_available_gpu_memory")
def test_single_rank_gets_the_memory_of_one_numa_node():
    from sglang.srt.utils import device

    device.get_free_cpu_memory = lambda: 8 * _GIB
    device.get_cpu_ids_by_node = lambda: ["0", "1", "2", "3"]
    assert device.get_available_gpu_memory("cpu", 0) == 2


@mended_at("model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode")
def test_deterministic_inference_asks_for_an_accelerator():
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args(enable_deterministic_inference=True).install()
    with pytest.raises(RuntimeError, match="No supported accelerator"):
        ModelRunner.maybe_enable_batch_invariant_mode(None)


@mended_at("layers.sampler.Sampler._sample_from_probs")
def test_request_with_a_seed_stops_the_scheduler_for_lack_of_sgl_kernel(tmp_path):
    with pytest.raises(SchedulerStoppedError, match="sgl_kernel"):
        Engine(tmp_path).generate(sampling_params={"temperature": 1, "sampling_seed": 3})


@mended_at("handle_int8_kv_cache_compatibility")
def test_int8_cache_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Ascend NPUs only"):
        Engine(tmp_path, kv_cache_dtype="int8")
