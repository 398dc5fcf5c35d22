"""The launch's settings that decide how a model is built."""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.runtime_context import (
    attention_backends,
    get_device,
    get_exec,
    get_lora,
    get_parallel,
)

from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.gpu.product import product_pays
from sglang_cohere.host.launch.devices import uses_our_kernels
from sglang_cohere.host.launch.plan import LaunchPlan, stages_of
from sglang_cohere.host.launch.windows import WindowArguments, window_arguments
from sglang_cohere.host.model.triton_choice import uses_triton
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.formats.reader import Reader
from sglang_cohere.weights.shards import Shard, Stage


class BlockForm(enum.Enum):
    PLAIN = "SGLang's linear layers"
    PACKED = "two joined products, on our CPU kernels"
    PACKED_LORA = "the same, with LoRA's updates around each product"


@dataclass(frozen=True, eq=False)
class Runtime:
    plan: LaunchPlan
    shard: Shard
    stage: Stage
    backends: tuple[str, str]
    """The attention backends for prefill and for decode."""
    window: WindowArguments | None
    packed: Storage | None
    """How the weights are packed for our CPU kernels, if they are."""
    reader: Reader | None = None
    """The reader of the checkpoint's format, if it is quantised."""
    quant_config: Any = None
    """One of SGLang's quantisation methods, if it and not our kernels does the arithmetic."""
    triton: bool = False
    """Whether our Triton kernels do what lies between the products."""
    triton_products: bool = False
    """Whether they also do the unquantised products of a few tokens."""
    lora: bool = False
    splits_last_layer: bool = False
    """Whether a prompt's last layer stops after attention, and goes on for the tokens read."""

    @property
    def block_form(self) -> BlockForm:
        """The fastest form of the block that this launch allows."""
        if self.packed:
            return BlockForm.PACKED_LORA if self.lora else BlockForm.PACKED
        return BlockForm.PLAIN

    @property
    def decoder(self) -> Reader | None:
        """The reader, where we decode the checkpoint: on a CPU, and for MLX, which SGLang lacks."""
        return self.reader if self.reader and (self.packed or self.reader.name == "MLX") else None

    def holds(self, name: str) -> bool:
        """Whether this rank loads the tensor. SGLang's fused experts pick their own from all."""
        is_elsewhere = self.packed and not self.shard.holds_expert(name, self.stage.spec)
        return not is_elsewhere and self.stage.holds(name)

    @property
    def exact_dtype(self) -> torch.dtype | None:
        """The dtype of norms and rotary tables. Our CPU kernels read those as float32."""
        return torch.float32 if self.packed else None

    def can_merge(self, *modules: str) -> bool:
        """Whether one linear layer can hold these modules, which must be quantised alike."""
        alike = not self.reader or len({self.reader.scheme(module) for module in modules}) == 1
        if self.lora and not alike:
            raise ValueError(
                f"This checkpoint quantises {' and '.join(modules)} differently, and on a GPU "
                "SGLang's LoRA needs them as one matrix. Merge the adapter into the weights."
            )
        return alike

    def quant_config_for(self, module: str) -> Any:
        is_left_out = self.reader and self.reader.scheme(module) is None
        return None if is_left_out or module in self.plan.plain_modules else self.quant_config


def current_runtime(plan: LaunchPlan, quant_config: Any) -> Runtime:
    spec = plan.spec
    backends = attention_backends()
    parallel = get_parallel()
    dtype = torch.get_default_dtype()
    reader = plan.reader
    if reader and reader.name == "MLX" and hasattr(quant_config, "set_checkpoint_tensor_names"):
        # SGLang takes a stored `.weight` for an unquantised one, but MLX names its codes so.
        quant_config.set_checkpoint_tensor_names(None)
    shard = current_shard(spec)
    invariant = get_exec().deterministic.enable_deterministic_inference
    storage = Storage(dtype, plan.rounding, reader.name if reader else None, invariant)
    is_packed = uses_our_kernels(backends)
    lora = bool(get_lora().enable_lora) and not (is_packed and plan.is_draft)
    device = get_device().device
    triton = not is_packed and uses_triton(spec, shard, dtype, device)
    # The user names SGLang's products, or needs the same bits in any batch.
    keeps_products = invariant or get_exec().kernel.bf16_gemm_backend != "auto"
    return Runtime(
        plan=plan,
        shard=shard,
        stage=stages_of(spec, parallel.pp_size)[parallel.pp_rank],
        backends=backends,
        window=current_window(spec),
        packed=storage if is_packed else None,
        reader=reader,
        quant_config=quant_config,
        triton=triton,
        triton_products=triton and product_pays(dtype, device) and not keeps_products,
        lora=lora,
        splits_last_layer=not (is_packed or lora or _watches_whole_layers()),
    )


def current_shard(spec: ModelSpec) -> Shard:
    parallel = get_parallel()
    return Shard.of(spec, parallel.tp_rank, parallel.tp_size, parallel.moe_ep_size)


def _watches_whole_layers() -> bool:
    """Offloading wraps a block's `forward`, and the recorders want every token's experts."""
    flags = get_exec()
    return bool(
        flags.offload.cpu_offload_gb
        or flags.offload.offload_group_size > 0
        or flags.features.enable_return_routed_experts
        or flags.moe.expert_distribution_recorder_mode
    )


def current_window(spec: ModelSpec) -> WindowArguments | None:
    return window_arguments(spec.window, *attention_backends()) if spec.window else None
