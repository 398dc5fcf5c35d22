"""The entry points of the emulated GPU."""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from sglang_cohere import plugin
from support.emulated_gpu import graphs, libraries
from support.emulated_gpu.corpus import BranchingCorpus

_ATTENTION = "sglang.srt.layers.attention"
_SPECULATION = "sglang.kernels.ops.speculative"


def choose_platform():
    return "support.emulated_gpu.platform.EmulatedGpu"


def register():
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # Naming another platform has switched the package's own entry point off.
    if not os.environ.get("SGLANG_PLUGINS"):
        plugin.register()
    FAULTS[os.environ["EMULATED_FAULT"]]()
    register_resolution_hook("handle_attention_backend_compatibility")(_as_on_blackwell)
    register_resolution_hook("handle_missing_default_values")(_default_to_few_graphs)
    _fill("sglang.srt.arg_groups.speculative_hook", _disable_overlap_schedule_for_cpu=id)
    _fill(
        "sglang.srt.model_executor.cuda_graph_config", default_prefill_backend=lambda: "breakable"
    )
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register(f"{scheduler}.__init__", _replace_libraries, HookType.BEFORE)


def _as_on_blackwell(server_args, previous):
    with mock.patch("sglang.srt.arg_groups.attention_hook.get_platform") as platform:
        platform().configure_mock(is_hip=False, is_sm100=True, is_sm120=False)
        previous(server_args)


def _default_to_few_graphs(server_args, previous):
    """Each graph costs three passes in the interpreter. These sizes leave most batches padded."""
    from sglang.srt.arg_groups.overrides import declare_resolution

    from sglang_cohere.host.cpu.launching import declare_unset

    declare_unset(
        server_args,
        device="cpu",
        chunked_prefill_size=512,
        attention_backend="triton",
        cuda_graph_bs_decode=[1, 3],
        cuda_graph_bs_prefill=[16, 32],
        mem_fraction_static=0.95,
    )
    declare_resolution(server_args, __name__, sleep_on_idle=True)
    previous(server_args)


def _replace_libraries(*_, **__):
    from sglang.srt.runtime_context import attention_backends, get_spec

    _OnCpu().__enter__()
    graphs.install()
    backend = attention_backends()[1]
    _fill(
        "sglang.srt.mem_cache.kv_cache_configurator", reject_out_of_tree_path=lambda *_, **__: None
    )
    # They cannot be imported without CUDA. Calling anything else of them fails.
    library = SimpleNamespace(**libraries.FLASH_ATTENTION, reconstruct_indices_from_tree_mask=None)
    names = ("sgl_fa3", "sgl_kernel", "sgl_kernel.speculative")
    sys.modules.update(dict.fromkeys(names, library))
    if backend in ("flashinfer", "trtllm_mha"):
        _fill(f"{_ATTENTION}.flashinfer_backend", **libraries.FLASHINFER)
    if backend == "trtllm_mha":
        _fill(f"{_ATTENTION}.trtllm_mha_backend", **libraries.TRTLLM)
        _fill(f"{_ATTENTION}.trtllm_mla_backend", _multi_ctas_kv_counter_bytes=lambda *_: 1)
    if backend == "fa3":
        _fill(f"{_ATTENTION}.flashattention_backend", **libraries.FLASH_ATTENTION)
        _fill("sglang.kernels.ops.attention.flash_attention_v3", **libraries.FLASH_ATTENTION)
        _fill(f"{_ATTENTION}.attention_registry", get_device_capability=lambda: (9, 0))
    if backend == "aiter":
        _fill(f"{_ATTENTION}.aiter_backend", **libraries.AITER)
    # A CPU's streams do nothing, but the code that forks and joins them runs.
    _fill("sglang_cohere.host.model.side_stream", is_cuda=lambda: True)
    _fill("sglang.kernels.ops.lora.dense.lora_tuning_config", get_device_name=lambda: "none")
    _fill("sglang_cohere.host.scheduler.non_finite", _is_known_finite=lambda _: False)
    if os.environ.get("EMULATED_HOPPER"):
        _use_our_products()
    _run_experts_as_a_gpu_does()
    if get_spec().speculative_algorithm:
        # These have Triton forms, which SGLang takes on Intel's GPUs.
        _fill(f"{_SPECULATION}.spec_tree", _is_xpu=True)
        _fill(f"{_SPECULATION}.reconstruct_tree", _is_xpu=True)
    if get_spec().speculative_algorithm == "DFLASH":
        # It passes a CPU's stream, which PyTorch refuses before `_OnCpu` is asked.
        torch.Tensor.record_stream = lambda *_: None
    if get_spec().speculative_algorithm == "NGRAM":
        _fill("sglang.srt.speculative.ngram_worker", NgramCorpus=BranchingCorpus)


def _run_experts_as_a_gpu_does():
    """SGLang's PyTorch form waits for its routing, and does not skip another rank's experts."""
    from sglang.srt.layers.moe import fused_moe_native

    stock = fused_moe_native.moe_forward_native

    @graphs.kernel
    def forward(layer, x, routing, *others):
        ids = routing.topk_ids
        weights = routing.topk_weights
        # It also needs a token's experts to differ, so each choice becomes a row.
        rows = routing._replace(
            topk_ids=ids.clamp(min=0).view(-1, 1), topk_weights=(weights * (ids >= 0)).view(-1, 1)
        )
        return (
            stock(layer, x.repeat_interleave(ids.shape[1], 0), rows, *others)
            .unflatten(0, ids.shape)
            .sum(1)
        )

    fused_moe_native.moe_forward_native = forward


def _fill(module, **names):
    vars(importlib.import_module(module)).update(names)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.pin_memory, torch.Tensor.record_stream, torch.Tensor.cuda):
            return args[0]
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def _tell_triton_decode(window):
    from sglang_cohere.host.launch import windows

    windows.window_arguments = lambda right, *_: windows.WindowArguments(right, window or right)


def _allow_trees():
    from sglang_cohere.host.launch import speculation

    speculation.verifies_trees = lambda _: True


def _break_rotary():
    from sglang_cohere.gpu import heads

    right = heads.prepare_heads
    heads.prepare_heads = lambda *arguments: 1.001 * right(*arguments)


def _use_our_products():
    """As in a graph on an H100. The interpreter is too slow to do so in every test."""

    from sglang_cohere.gpu import product

    def multiply(x, weight):
        print(f"our product of {len(x)} tokens", flush=True)
        return product.multiply(x, weight)

    _fill("sglang_cohere.host.model.runtime", product_pays=lambda *_: True)
    _fill("sglang_cohere.layers.linear", multiply=multiply)


FAULTS = {
    "": lambda: None,
    "no window in decode": lambda: _tell_triton_decode(400),
    "short window in decode": lambda: _tell_triton_decode(None),
    "trees": _allow_trees,
    "wrong kernel": _break_rotary,
}
