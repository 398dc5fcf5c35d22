"""Checks the launch flags against a Cohere model, before any weight is loaded."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang_cohere import settings
from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.attaching import require_attached
from sglang_cohere.host.launch.devices import CPU_BACKEND, uses_our_kernels
from sglang_cohere.host.launch.endings import check_port, stop_all_on_sigterm
from sglang_cohere.host.launch.plan import LaunchPlan, plan_of, stages_of
from sglang_cohere.host.launch.quantization import choose_load_format
from sglang_cohere.host.launch.speculation import check_speculation
from sglang_cohere.host.launch.windows import window_arguments
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.lora.adapters import check_adapter_path
from sglang_cohere.weights.shards import Shard

logger = logging.getLogger(__name__)


def check_arguments(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Refuses or corrects flags under which the model would be wrong, and handles SIGTERM.

    Why: some attention backends lose the window or miscount it, and nothing reports that. SGLang
    does not choose the loader for bitsandbytes. A SIGTERM before it serves leaves children running.
    It loads the model before it finds that the port is taken.
    Remove when: SGLang gives `sliding_window_size` one meaning on every backend, and does those.
    """
    from sglang.srt.arg_groups.model_override_base import (
        attention_backends_of,
        model_config_of,
        resolving_view,
    )

    previous(server_args)
    model_config = model_config_of(server_args)
    if not is_ours(model_config.hf_config):
        return
    require_attached()
    plan = plan_of(model_config)
    assert plan
    spec = plan.spec
    if spec.is_eagle_head:
        raise ValueError(
            "This checkpoint is an EAGLE head, which only drafts. Serve the model that it was made "
            "for, with --speculative-algorithm EAGLE and this as --speculative-draft-model-path."
        )
    settings.check_switches()
    flags = resolving_view(server_args)
    check_port(flags)
    backends = attention_backends_of(flags)
    Shard.of(spec, rank=0, ranks=flags.tp_size, expert_groups=flags.ep_size or 1)
    _refuse_what_the_model_lacks(flags)
    _check_adapters(flags.lora_paths or ())
    _check_stages(server_args, spec, flags.pp_size)
    _check_quantization(plan, model_config.quantization, backends)
    choose_load_format(server_args, plan)
    if spec.window:
        window_arguments(spec.window, *backends)
        check_speculation(flags, backends)
        _keep_window(server_args, backends)
    from sglang_cohere.host.launch.memory_check import check_memory

    check_memory(flags, model_config, plan)
    stop_all_on_sigterm()


def avoid_aiter(backend: str, _server_args: Any, _uses_mla: bool, model_config: Any) -> str:
    """Makes triton the default on AMD's GPUs, for a model with a sliding window.

    Why: only aiter's unified kernel has a window, and it is known to lose keys far back.
    Remove when: SGLang's `_hybrid_swa_memory_backend_disable` no longer names aiter.
    """
    plan = plan_of(model_config)
    return "triton" if backend == "aiter" and plan and plan.spec.window else backend


def _refuse_what_the_model_lacks(flags: Any) -> None:
    if flags.enable_torch_compile:
        raise ValueError(
            "sglang-cohere's kernels are fused already, and do not run under torch.compile. "
            "Drop --enable-torch-compile; CUDA graphs stay on."
        )
    if flags.weight_cache_mode != "off":
        raise ValueError(
            "SGLang's weight cache builds the model in a daemon that loads no plugin, so it "
            "would hold SGLang's own Cohere class. Drop --weight-cache-mode."
        )
    if flags.moe_a2a_backend != "none" or flags.enable_eplb or flags.ep_num_redundant_experts:
        raise ValueError(
            "A Cohere layer sums its experts in the all-reduce of its attention. Use --ep-size "
            "without --moe-a2a-backend, --enable-eplb or redundant experts."
        )
    for name in ("attn_dp_size", "attn_cp_size", "dcp_size", "moe_dp_size"):
        if (getattr(flags, name) or 1) > 1:
            raise ValueError(
                f"A Cohere layer sums attention and the MLP in one all-reduce, so "
                f"--{name.replace('_', '-')} cannot part them. Use --tp-size or --dp-size."
            )


def _check_adapters(entries: Any) -> None:
    """`sgl.Engine` also takes dictionaries. The scheduler checks any form that passes here."""
    for entry in entries.values() if isinstance(entries, dict) else entries:
        path = entry.get("lora_path") if isinstance(entry, dict) else entry
        if isinstance(path, str):
            check_adapter_path(path.split("=", 1)[-1])


def _check_stages(server_args: Any, spec: ModelSpec, count: int) -> None:
    if count == 1:
        return
    if count > len(spec.layers):
        raise ValueError(f"--pp-size {count} exceeds this model's {len(spec.layers)} layers.")

    stages = stages_of(spec, count)
    if (deep := len(getattr(spec.vision, "deep_layers", ()))) > len(stages[0].layers):
        raise ValueError(
            f"The first {deep} layers read the vision tower, so --pp-size {count} leaves the first "
            "stage too few."
        )
    if spec.mixes_layer_kinds and not all(s.sliding_layers and s.global_layers for s in stages):
        _drop_hybrid_pool(server_args, "a pipeline stage has only one kind of layer")


def _check_quantization(plan: LaunchPlan, sglangs: str | None, backends: tuple[str, str]) -> None:
    if uses_our_kernels(backends):
        if sglangs:
            raise ValueError(
                f"A CPU cannot quantise to {sglangs} while loading. Use --quantization int8, "
                "int5 or int4, or a checkpoint that is quantised already."
            )
    elif plan.rounding:
        raise ValueError(
            f"--quantization {plan.rounding} runs only on a CPU, with the {CPU_BACKEND} attention "
            "backend. On a GPU, use fp8 or a quantised checkpoint."
        )
    elif plan.reader and not sglangs:
        raise ValueError(
            f"On a CPU, a {plan.reader.name} checkpoint needs the {CPU_BACKEND} attention backend. "
            "Drop --attention-backend."
        )


def _keep_window(server_args: Any, backends: tuple[str, str]) -> None:
    if "aiter" in backends:
        # The schedulers inherit the launcher's environment.
        os.environ["SGLANG_USE_AITER_UNIFIED_ATTN"] = "1"
        logger.warning(
            "sglang-cohere sets SGLANG_USE_AITER_UNIFIED_ATTN=1, because aiter's other decode "
            "kernel has no window."
        )
        logger.warning(
            "SGLang reports that this kernel loses a key 32k tokens back. Drop the flag to get "
            "triton, or run `sglang-cohere check-gpu --only far-key --attention-backend aiter`."
        )
    if "torch_native" in backends:
        _drop_hybrid_pool(server_args, "torch_native reads wrong slots from the hybrid KV pool")


def _drop_hybrid_pool(server_args: Any, reason: str) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    logger.warning("sglang-cohere: %s, so sliding layers keep the whole context.", reason)
    declare_resolution(server_args, "sglang-cohere", disable_hybrid_swa_memory=True)
