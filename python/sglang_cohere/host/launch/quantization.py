"""Decides who applies a quantisation: our CPU kernels, or one of SGLang's methods."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS
from sglang_cohere.host.launch.devices import on_our_cpu
from sglang_cohere.host.launch.plan import LaunchPlan, plan_of
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.config_file import checkpoint_file
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.quantization import method_of, stored_quantization
from sglang_cohere.weights.text_files import read_object

logger = logging.getLogger(__name__)

METHODS = ("int8", "int5", "int4")
_ONLY_ON_A_CPU = frozenset({"MXFP4", "NVFP4", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0"})


@functools.cache
def offer_methods() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices

    add_quantization_method_choices(list(METHODS))


def settings_of(model_config: Any) -> Mapping[str, Any] | None:
    """How the checkpoint is quantised, if it is."""
    from sglang_cohere.weights.spellings import with_usual_names

    config = model_config.hf_config.to_dict()
    return with_usual_names(
        stored_quantization(config, model_config.model_path, model_config.revision)
    )


def take_rounding(model_config: Any, spec: ModelSpec) -> str | None:
    """Takes --quantization out of SGLang's sight, if it names one of our `METHODS`."""
    if (method := model_config.quantization) not in METHODS:
        return None
    model_config.quantization = None
    if method != "int8" and spec.is_eagle_head:
        logger.info("sglang-cohere rounds the EAGLE head to int8: it cannot read a passage alone.")
        return "int8"
    return method


def choose_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    """Leaves a quantised checkpoint to our kernels on a CPU, and presents it to SGLang on a GPU.

    Why: SGLang's methods need a GPU and its linear layers, and it has none for MLX.
    Remove when: a model class can declare the quantisation methods that it applies itself.
    """
    flag = model_config.quantization
    plan = plan_of(model_config)
    if flag in METHODS:
        raise ValueError(f"--quantization {flag} is for Cohere's models only.")
    if plan and model_config.model_impl not in OUR_IMPLEMENTATIONS:
        _refuse_for_other_classes(plan)
    if plan and (stored := plan.stored_quantization):
        if on_our_cpu():
            _check_for_cpu(stored, flag)
            model_config.quantization = None
            return
        _present_to_sglang(model_config.hf_config, plan, stored)
    verify(model_config)


def _refuse_for_other_classes(plan: LaunchPlan) -> None:
    """Another implementation's class would take these weights for unquantised ones."""
    advice = "Drop --model-impl, so that sglang-cohere's own class serves."
    if plan.rounding:
        raise ValueError(f"That class has no --quantization {plan.rounding}. {advice}")
    if (reader := plan.reader) and (on_our_cpu() or reader.name in ("GGUF", "MLX")):
        raise ValueError(f"That class cannot read this {reader.name} checkpoint. {advice}")


def plain_modules(model_config: Any) -> frozenset[str]:
    """Exporters often leave the tower and the projector in 16 bits, and do not say so."""
    from safetensors import safe_open

    from sglang_cohere.weights.names import VISION_PARTS
    from sglang_cohere.weights.spellings import usual_name

    if on_our_cpu():
        return frozenset()  # On a CPU each matrix takes the form that it arrives in.
    names = []
    if index := find_file(model_config, "model.safetensors.index.json"):
        names = read_object(index)["weight_map"]
    elif file := find_file(model_config, "model.safetensors"):
        names = safe_open(file, "pt").keys()
    leaves: dict[str, set[str]] = {}
    for name in map(usual_name, names):
        # bitsandbytes keeps its scales under the weight.
        module, _, leaf = name.replace(".weight.", ".weight_", 1).rpartition(".")
        leaves.setdefault(module, set()).add(leaf)
    return frozenset(
        module
        for module, own in leaves.items()
        if module.startswith(VISION_PARTS) and own <= {"weight", "bias"}
    )


def find_file(model_config: Any, name: str) -> Path | None:
    return checkpoint_file(model_config.model_path, name, model_config.revision)


def _check_for_cpu(settings: Mapping[str, Any], flag: str | None) -> None:
    from sglang_cohere.weights.formats.choice import READERS, naming_format, reader_for

    if not (reader := reader_for(settings)):
        raise CheckpointError(
            f"This checkpoint is quantised with {method_of(settings)}, which a CPU does not run. "
            f"It runs {', '.join(READERS)}."
        )
    if flag and flag not in reader.flags:
        raise ValueError(
            f"--quantization {flag} contradicts this {reader.name} checkpoint. Drop it."
        )
    with naming_format(reader):
        reader.check()


def _present_to_sglang(config: Any, plan: LaunchPlan, settings: Mapping[str, Any]) -> None:
    from sglang_cohere.weights.mlx_on_gpu import gpu_settings
    from sglang_cohere.weights.spellings import with_usual_names

    for own in (config, config.text_config) if plan.spec.vision else ():
        if stated := getattr(own, "quantization_config", None):
            config.quantization_config = own.quantization_config = with_usual_names(stated)
    if (method := method_of(settings)) == "mlx":
        config.quantization_config = gpu_settings(settings)
    elif method == "gguf":
        if lacking := sorted(_ONLY_ON_A_CPU.intersection(settings["types"].values())):
            raise CheckpointError(
                f"This GGUF file has {' and '.join(lacking)} tensors, which SGLang does not run on "
                "a GPU. Take another of the model's files, or serve this one on a CPU."
            )
    elif method in ("gptq", "awq") and not getattr(config, "quantization_config", None):
        config.quantization_config = dict(settings)


def choose_load_format(server_args: Any, plan: LaunchPlan) -> None:
    """SGLang needs --load-format bitsandbytes for such a checkpoint, and that loader a GPU."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    chosen = resolving_view(server_args).load_format
    if plan.reader and plan.reader.name == "bitsandbytes" and chosen in ("auto", "bitsandbytes"):
        if not on_our_cpu():
            _check_for_sglangs_bitsandbytes(plan.spec)
        load_format = "auto" if on_our_cpu() else "bitsandbytes"
        declare_resolution(server_args, __name__, load_format=load_format)


def _check_for_sglangs_bitsandbytes(spec: ModelSpec) -> None:
    """That loader finds each matrix's scales by a name that only a dense text model has."""
    if spec.vision or spec.experts:
        raise CheckpointError(
            f"On a GPU, SGLang cannot load a bitsandbytes checkpoint of "
            f"{'a vision' if spec.vision else 'an MoE'} model. Use an AWQ, FP8 or "
            "compressed-tensors one, or serve this one on a CPU."
        )
