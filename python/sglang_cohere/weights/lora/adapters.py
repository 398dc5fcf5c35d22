"""Reads a PEFT adapter, checks it against the model, and completes it for merged layers."""

import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import EMBEDDING, HEAD, VISION_PARTS, checkpoint_shapes
from sglang_cohere.weights.spellings import usual_name
from sglang_cohere.weights.text_files import read_object

_FACTOR = re.compile(r"\.lora_(?:embedding_)?([AB])(?:\.weight)?$")
_TABLE = re.compile(r"\b(embed_tokens|unembed_tokens|lm_head)(?:\.base_layer)?\.weight$")
_MERGED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_MODULE = re.compile(
    r"(?:\blayers\.\d+\.(?:self_attn|mlp)\.(?:q|k|v|o|gate|up|down)_proj"
    r"|\b(?:embed_tokens|unembed_tokens|lm_head))$"
)
_CONFIG = "adapter_config.json"
# Each of these keys changes what an adapter computes, and SGLang would ignore it.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# PiSSA, OLoRA and the other ways to initialise an adapter also change the base weights.
_PLAIN_INITIALISATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterError(ValueError):
    """The adapter is not for this model, or would be applied wrongly."""


def check_adapter_path(path: str) -> None:
    """Refuses what can be neither the folder of a PEFT adapter nor the id of one on the Hub."""
    local = Path(path)
    if (local.exists() or local.suffix.lower() == ".gguf") and not (local / _CONFIG).is_file():
        raise _not_peft(path)


def adapter_folder(path: str) -> Path:
    """`path` is a folder, or an id on the Hub."""
    check_adapter_path(path)
    if Path(path).is_dir():
        return Path(path)
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(path, allow_patterns=[_CONFIG, "adapter_model.*"]))
    except (OSError, ValueError) as error:
        raise AdapterError(f"{path} is no folder, and could not be downloaded: {error}") from error
    if not (folder / _CONFIG).is_file():
        raise _not_peft(path)
    return folder


def read_adapter_config(folder: Path) -> dict[str, Any]:
    config = read_object(file := folder / _CONFIG)
    rank = config.get("r")
    alpha = config.get("lora_alpha")
    for key, is_right, wanted in (
        ("r", type(rank) is int and 0 < rank < 2**20, "a positive whole number"),
        ("lora_alpha", type(alpha) in (int, float) and abs(alpha or 0) < 1e9, "a number"),
        ("target_modules", isinstance(config.get("target_modules"), list | str), "a list"),
        ("use_rslora", isinstance(config.get("use_rslora"), bool | None), "true or false"),
    ):
        if not is_right:
            raise AdapterError(f"{file} sets {key} to {config.get(key)!r}; expected {wanted}.")
    return with_listed_targets(config, read_adapter_tensors(folder))


def read_adapter_tensors(folder: Path) -> dict[str, Tensor]:
    if files := sorted(folder.glob("*.safetensors")):
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    if (file := folder / "adapter_model.bin").is_file():
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    raise AdapterError(f"{folder} lacks adapter_model.safetensors, the adapter's weights.")


def with_listed_targets(config: dict[str, Any], tensor_names: Iterable[str]) -> dict[str, Any]:
    """The tensors decide the targets, and one that would not be applied is refused.

    `target_modules` may be a pattern, and does not list the head that PEFT ties to an embedding.
    """
    _check_method(config)
    modules = set()
    for name in tensor_names:
        if table_of(name):
            continue
        module, is_factor = _FACTOR.subn("", name)
        if not is_factor or not _MODULE.search(module) or "vision_tower." in usual_name(name):
            raise _no_place(name)
        modules.add(module.rpartition(".")[2])
    return {**config, "target_modules": sorted(modules)}


def table_of(name: str) -> str | None:
    """The checkpoint's name for a whole embedding or head that PEFT has saved."""
    found = _TABLE.search(name)
    return (EMBEDDING if found[1] == "embed_tokens" else HEAD) if found else None


def scaling_of(config: Mapping[str, Any]) -> float:
    """The factor on an adapter's update, from its adapter_config.json."""
    return config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)


def complete(tensors: dict[str, Tensor], spec: ModelSpec, rank: int) -> None:
    """Checks each factor, and adds zeros for the parts of a merged layer that it leaves out."""
    shapes = checkpoint_shapes(spec)
    shapes = {name: shape for name, shape in shapes.items() if _takes_adapters(name, spec)}
    shapes |= {HEAD: shapes[EMBEDDING], EMBEDDING: shapes[EMBEDDING][::-1]}

    def shape_of(name: str) -> tuple[int, int]:
        factor = _FACTOR.search(name)
        module = usual_name(name[: factor.start()]) if factor else ""
        found = (shape for own, shape in shapes.items() if f".{module}.weight".endswith(f".{own}"))
        if not factor or len(shape := next(found, ())) != 2:
            raise _no_place(name)
        return (rank, shape[1]) if factor[1] == "A" else (shape[0], rank)

    # `check_saved_tables` compares these with the model's.
    for name in list(filter(table_of, tensors)):
        del tensors[name]
    for name, tensor in dict(tensors).items():
        if tensor.shape != shape_of(name):
            raise AdapterError(
                f"The adapter's {name} has shape {tuple(tensor.shape)}, but this model and a rank "
                f"of {rank} need {shape_of(name)}. Was it trained on another model?"
            )
        if (partner := _other_factor(name)) not in tensors:
            raise AdapterError(f"The adapter lacks {partner}.")
    for name, tensor in dict(tensors).items():
        for parts in _MERGED:
            for own in (part for part in parts if f".{part}." in name):
                for other in (name.replace(own, part) for part in parts):
                    tensors.setdefault(other, torch.zeros(shape_of(other), dtype=tensor.dtype))


def _check_method(config: Mapping[str, Any]) -> None:
    if used := [key for key in _UNSUPPORTED if config.get(key)]:
        raise AdapterError(
            f"The adapter sets {', '.join(used)}, which SGLang does not apply. "
            "Merge it into the weights instead."
        )
    if str(method := config.get("init_lora_weights")).lower() not in _PLAIN_INITIALISATIONS:
        raise AdapterError(
            f"The adapter sets init_lora_weights to {method!r}, so it was trained over changed "
            "base weights. Merge it into those, or save it as a plain LoRA adapter with PEFT's "
            "path_initial_model_for_weight_conversion. If the served weights are the changed "
            "ones, set the key to true."
        )


def _not_peft(path: str) -> AdapterError:
    return AdapterError(
        f"{path} is not a folder with an {_CONFIG}. Only PEFT adapters load, and not GGUF ones: "
        "give the folder that PEFT saved, or merge the adapter into the weights."
    )


def _no_place(name: str) -> AdapterError:
    return AdapterError(
        f"The adapter holds {name}, for which this model has no place. Only LoRA factors load, "
        "and none for a vision tower or an MoE model's MLPs: merge it into the weights instead."
    )


def _takes_adapters(name: str, spec: ModelSpec) -> bool:
    return not name.startswith(VISION_PARTS) and not (spec.experts and ".mlp." in name)


def _other_factor(name: str) -> str:
    return _FACTOR.sub(lambda factor: factor[0].translate(str.maketrans("AB", "BA")), name)
