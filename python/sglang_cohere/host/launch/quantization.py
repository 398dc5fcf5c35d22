"""Decides who applies a quantisation: our CPU kernels, or one of SGLang's methods."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang_cohere.host.architectures import OUR_IMPLEMENTATIONS, is_ours
from sglang_cohere.host.launch.config import spec_of
from sglang_cohere.weights.config_file import checkpoint_file
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.quantization import method_of, stored_quantization
from sglang_cohere.weights.text_files import read_object

if TYPE_CHECKING:
    from sglang_cohere.weights.formats.reader import Reader

logger = logging.getLogger(__name__)

METHODS = ("int8", "int5", "int4")
_ONLY_ON_A_CPU = frozenset({"MXFP4", "NVFP4", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0"})


@functools.cache
def offer_methods() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices

    add_quantization_method_choices(list(METHODS))


def choose_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    """On a CPU, takes the method out of SGLang's sight and leaves it in the config for the model.

    Why: SGLang's methods need a GPU and its linear layers, and it has none for MLX.
    Remove when: a model class can declare the quantisation methods that it applies itself.
    """
    config = model_config.hf_config
    flag = model_config.quantization
    if not is_ours(config):
        if flag in METHODS:
            raise ValueError(f"--quantization {flag} is for Cohere's models only.")
        verify(model_config)
        return
    if not hasattr(config, "checkpoint_quantization"):
        from sglang_cohere.weights.spellings import with_usual_names

        config.checkpoint_quantization = stored_quantization(
            config.to_dict(), model_config.model_path, model_config.revision
        )
        config.checkpoint_quantization = with_usual_names(config.checkpoint_quantization)
        if config.checkpoint_quantization and model_config.hf_text_config is not config:
            _settle_for_vision(model_config)
    if model_config.model_impl not in OUR_IMPLEMENTATIONS:
        _refuse_for_other_classes(model_config)
    if flag in METHODS:
        if flag != "int8" and spec_of(config).is_eagle_head:
            logger.info(
                "sglang-cohere rounds the EAGLE head to int8: it cannot read a passage alone."
            )
            flag = "int8"
        config.packed_quantization = flag
        model_config.quantization = None
    if settings := config.checkpoint_quantization:
        if on_our_cpu_platform():
            _check_for_cpu(settings, model_config.quantization)
            model_config.quantization = None
            return
        _present_to_sglang(config, settings)
    verify(model_config)


def _refuse_for_other_classes(model_config: Any) -> None:
    """Another implementation's class would take these weights for unquantised ones."""
    advice = "Drop --model-impl, so that sglang-cohere's own class serves."
    if model_config.quantization in METHODS:
        raise ValueError(f"That class has no --quantization {model_config.quantization}. {advice}")
    reader = reader_of(model_config.hf_config)
    if reader and (on_our_cpu_platform() or reader.name in ("GGUF", "MLX")):
        raise ValueError(f"That class cannot read this {reader.name} checkpoint. {advice}")


def quantization_of(hf_config: Any) -> str | None:
    """The one of `METHODS` that the user asked for."""
    return getattr(hf_config, "packed_quantization", None)


def reader_of(hf_config: Any) -> "Reader | None":
    from sglang_cohere.weights.formats.choice import reader_for

    settings = getattr(hf_config, "checkpoint_quantization", None)
    return reader_for(settings) if settings else None


def _settle_for_vision(model_config: Any) -> None:
    """Exporters often leave the tower and the projector in 16 bits, and do not say so."""
    from safetensors import safe_open

    from sglang_cohere.weights.names import VISION_PARTS
    from sglang_cohere.weights.spellings import usual_name, with_usual_names

    config = model_config.hf_config
    names = []
    if on_our_cpu_platform():
        return  # On a CPU each matrix takes the form that it arrives in.
    for own in (config, config.text_config):
        if stated := getattr(own, "quantization_config", None):
            config.quantization_config = own.quantization_config = with_usual_names(stated)
    if index := find_file(model_config, "model.safetensors.index.json"):
        names = read_object(index)["weight_map"]
    elif file := find_file(model_config, "model.safetensors"):
        names = safe_open(file, "pt").keys()
    leaves: dict[str, set[str]] = {}
    for name in map(usual_name, names):
        # bitsandbytes keeps its scales under the weight.
        module, _, leaf = name.replace(".weight.", ".weight_", 1).rpartition(".")
        leaves.setdefault(module, set()).add(leaf)
    config.plain_modules = [
        module
        for module, own in leaves.items()
        if module.startswith(VISION_PARTS) and own <= {"weight", "bias"}
    ]


def find_file(model_config: Any, name: str) -> Path | None:
    return checkpoint_file(model_config.model_path, name, model_config.revision)


def on_our_cpu_platform() -> bool:
    from sglang.srt import platforms

    return type(platforms.current_platform).__module__.startswith("sglang_cohere.")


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


def _present_to_sglang(config: Any, settings: Mapping[str, Any]) -> None:
    from sglang_cohere.weights.mlx_on_gpu import gpu_settings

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


def choose_load_format(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Gives a bitsandbytes checkpoint SGLang's loader for it on a GPU, and the plain one on a CPU.

    Why: SGLang needs --load-format bitsandbytes, and that loader needs a GPU.
    Remove when: `get_model_loader` looks at the checkpoint's method.
    """
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(server_args)
    reader = reader_of(model_config_of(server_args).hf_config)
    chosen = resolving_view(server_args).load_format
    if reader and reader.name == "bitsandbytes" and chosen in ("auto", "bitsandbytes"):
        if not on_our_cpu_platform():
            _check_for_sglangs_bitsandbytes(model_config_of(server_args).hf_config)
        load_format = "auto" if on_our_cpu_platform() else "bitsandbytes"
        declare_resolution(server_args, __name__, load_format=load_format)


def _check_for_sglangs_bitsandbytes(hf_config: Any) -> None:
    """That loader finds each matrix's scales by a name that only a dense text model has."""
    spec = spec_of(hf_config)
    if spec.vision or spec.experts:
        raise CheckpointError(
            f"On a GPU, SGLang cannot load a bitsandbytes checkpoint of "
            f"{'a vision' if spec.vision else 'an MoE'} model. Use an AWQ, FP8 or "
            "compressed-tensors one, or serve this one on a CPU."
        )
