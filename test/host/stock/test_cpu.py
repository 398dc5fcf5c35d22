"""What SGLang does without our hooks. A failure here means that a hook may be removable."""

from types import SimpleNamespace

import psutil
import pytest

from sglang_cohere.evals.random_model import SMALL
from support.models import write_config


def test_platforms_device_is_not_the_string_that_the_flags_need():
    from sglang.srt.utils import get_device

    assert not isinstance(get_device(), str)


def test_cpu_attention_backend_is_chosen_without_asking_the_platform():
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.platform_hook import handle_cpu_backends

    flags = SimpleNamespace(device="cpu", attention_backend=None)
    handle_cpu_backends(flags)
    assert resolving_view(flags).attention_backend in ("intel_amx", "torch_native")


def test_more_ranks_than_numa_nodes_are_refused(monkeypatch):
    from sglang.srt.utils.numa_utils import init_threads_binding

    monkeypatch.delenv("SGLANG_CPU_OMP_THREADS_BIND", raising=False)
    with pytest.raises(AssertionError, match="SGLANG_CPU_OMP_THREADS_BIND"):
        init_threads_binding(numa_index=0, world_size=1000)


def test_config_is_padded_past_the_checkpoint_on_a_cpu(tmp_path, monkeypatch):
    from sglang.srt.configs import update_config
    from sglang.srt.configs.model_config import ModelConfig

    monkeypatch.setattr(update_config, "may_get_weight_block_size", lambda *_: None)
    config = ModelConfig(str(write_config(tmp_path, SMALL)))
    padded = update_config.adjust_config_with_unaligned_cpu_tp(config, None, 1)
    assert padded.hf_config.intermediate_size > SMALL["intermediate_size"]


def test_sliding_pool_is_not_sized_from_requests_beside_the_prefix_cache(monkeypatch):
    from sglang.srt.model_executor import pool_configurator as pools

    flags = SimpleNamespace(max_running_requests=1, disable_radix_cache=False)
    monkeypatch.setattr(pools, "get_schedule", lambda: flags)
    monkeypatch.setattr(pools, "get_memory", lambda: flags)
    assert not pools.SWARequestCapPoolConfigurator.is_applicable(None)


def test_pytorchs_store_listens_on_every_address_whichever_it_is_given():
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True)
    sockets = psutil.Process().net_connections()
    addresses = {one.laddr for one in sockets if one.status == psutil.CONN_LISTEN}
    assert addresses & {("::", store.port), ("0.0.0.0", store.port)}


def test_sglangs_own_class_would_serve():
    from sglang.srt.models.registry import ModelRegistry

    model, _ = ModelRegistry.resolve_model_cls(["Cohere2ForCausalLM"])
    assert model.__module__ == "sglang.srt.models.commandr"
