"""Refuses a model whose weights cannot fit, before they are downloaded or loaded."""

from pathlib import Path
from typing import Any

from sglang_cohere import settings
from sglang_cohere.cpu.container import free_memory
from sglang_cohere.host.launch.devices import uses_our_kernels
from sglang_cohere.host.launch.plan import LaunchPlan, stages_of
from sglang_cohere.host.launch.quantization import METHODS, find_file
from sglang_cohere.sizing.capacity import GIB, Widths, weight_bytes
from sglang_cohere.weights.gguf.folder import stands_for_gguf, stored_bytes
from sglang_cohere.weights.quantization import fewest_bits

# Less than a scheduler takes beside its weights, so that nothing that fits is refused.
_RANK_BYTES = GIB // 8


def check_memory(flags: Any, model_config: Any, plan: LaunchPlan) -> None:
    from sglang.srt import utils
    from sglang.srt.arg_groups.model_override_base import attention_backends_of

    if not settings.CHECK_MEMORY.is_on() or flags.cpu_offload_gb:
        return
    if uses_our_kernels(attention_backends_of(flags)):
        _check_cpu(flags, model_config, plan, free_memory())
    elif flags.device == "cuda" and (mebibytes := utils.get_device_memory_capacity("cuda")):
        _check_gpu(flags, model_config, plan, mebibytes * 2**20)


def loaded_bytes(model_config: Any, plan: LaunchPlan, cpu: bool) -> int:
    """The size of one copy of the weights in memory."""
    quantization = plan.rounding if cpu else model_config.quantization
    widths = _widths(model_config, plan, quantization, cpu)
    size = weight_bytes(plan.spec, 1, stages_of(plan.spec, 1)[0], widths)
    return max(size, _file_bytes(model_config)) if plan.stored_quantization else size


def _check_cpu(flags: Any, model_config: Any, plan: LaunchPlan, free: float) -> None:
    spec = plan.spec

    def needed(quantization: str | None) -> float:
        widths = _widths(model_config, plan, quantization, cpu=True)
        stages = stages_of(spec, flags.pp_size)
        total = flags.tp_size * sum(weight_bytes(spec, flags.tp_size, s, widths) for s in stages)
        if plan.stored_quantization and not quantization:
            total = max(total, _file_bytes(model_config))
        return total * flags.dp_size / flags.nnodes

    room = free - _RANK_BYTES * flags.tp_size * flags.pp_size * flags.dp_size / flags.nnodes
    if (size := needed(plan.rounding)) <= room:
        return
    ways = [
        f"--quantization {method} ({needed(method) / GIB:.1f} GiB)"
        for method in METHODS
        if needed(method) <= room and not plan.stored_quantization
    ]
    advice = f"Start with {' or '.join(ways)}" if ways else "Free memory, or take a smaller model"
    raise _refusal(size, f"this machine has room for {max(room, 0) / GIB:.1f} GiB", advice)


def _check_gpu(flags: Any, model_config: Any, plan: LaunchPlan, capacity: float) -> None:
    spec = plan.spec
    widths = _widths(model_config, plan, model_config.quantization, cpu=False)
    size = max(weight_bytes(spec, flags.tp_size, s, widths) for s in stages_of(spec, flags.pp_size))
    if size > capacity:
        advice = "Raise --tp-size or --pp-size, or take --quantization fp8 or a 4-bit checkpoint"
        raise _refusal(size, f"each GPU has {capacity / GIB:.1f} GiB for its share", advice)


def _widths(model_config: Any, plan: LaunchPlan, quantization: str | None, cpu: bool) -> Widths:
    """The narrowest widths that the flag and the checkpoint's settings allow."""
    plain = 8 * model_config.dtype.itemsize
    if plan.stored_quantization:
        bits = fewest_bits(plan.stored_quantization)
        return Widths(bits, bits, bits)
    return Widths.under(quantization, cpu, plain)


def _file_bytes(model_config: Any) -> int:
    """The size of those of the checkpoint's weight files that are on this machine."""
    folder = (find_file(model_config, "config.json") or Path(model_config.model_path)).parent
    if stands_for_gguf(folder):
        return stored_bytes(folder)
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors") if file.exists())


def _refusal(size: float, room: str, advice: str) -> ValueError:
    return ValueError(
        f"This model's weights take at least {size / GIB:.1f} GiB, but {room}. {advice}. "
        f"`sglang-cohere plan` says what fits, and {settings.CHECK_MEMORY.name}=0 skips this check."
    )
