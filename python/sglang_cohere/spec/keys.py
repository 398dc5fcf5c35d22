"""Reads single keys of a config, and applies overrides to it."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

# The most layers or experts that a config may state. No model comes near it.
MAX_PARTS = 4096

# Spellings of one setting, the strongest first.
_SPELLINGS = (
    ("layer_types", "sliding_window_pattern", "layer_switch"),
    ("mlp_layer_types", "first_k_dense_replace"),
    ("model_max_length", "max_position_embeddings"),
    ("tie_word_embeddings", "use_embedding_sharing"),
)
# The keys of a vision model's config that do not describe its text model.
_OUTER_KEY = re.compile(
    r"architectures|model_type|(text|vision|image|alignment|adapter|downsample)_"
)

# vLLM, transformers or SGLang compute something else where one of these is set. No published
# checkpoint sets any.
_UNSUPPORTED = {
    "swiglu_limit": "a clamp in every MLP",
    "final_logit_softcapping": "a cap on the logits",
    "per_layer_config": "settings that differ from layer to layer",
    "use_bidirectional_attention": "attention to later tokens",
    "mrope_section": "rotary positions on several axes",
    "xdrope_section": "rotary positions on several axes",
}


class ConfigError(ValueError):
    """config.json contradicts itself, or describes a model that we would compute wrongly."""


def with_overrides(config: Config, overrides: Config) -> dict[str, Any]:
    """Applies a user's overrides, which beat the file however either spells the setting."""
    merged = dict(config)
    if isinstance(config.get("text_config"), Mapping) and config["text_config"]:
        # A user who overrides the window of a vision model means its text model's.
        for_text = {key: value for key, value in overrides.items() if not _OUTER_KEY.match(key)}
        overrides = {
            **overrides,
            "text_config": {**for_text, **(overrides.get("text_config") or {})},
        }
    for spellings in _SPELLINGS:
        if any(key in overrides for key in spellings):
            merged = {key: value for key, value in merged.items() if key not in spellings}
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = with_overrides(merged[key], value) if nested else value
    if "rope_theta" in overrides and isinstance(merged.get("rope_parameters"), Mapping):
        theta = {"rope_theta": merged["rope_theta"]}
        # Compass has a rule for each kind of layer.
        rules = {
            k: {**v, **theta}
            for k, v in merged["rope_parameters"].items()
            if isinstance(v, Mapping)
        }
        merged["rope_parameters"] = {**merged["rope_parameters"], **(rules or theta)}
    return merged


def with_defaults(config: Config, defaults: Config) -> Config:
    """A key that is null counts as missing."""
    return {**defaults, **{key: value for key, value in config.items() if value is not None}}


def refuse_unsupported(config: Config, is_causal: bool = True) -> None:
    """Checks the keys that may stand in any part of a config: the outer, text or vision one."""
    for key, meaning in _UNSUPPORTED.items():
        value = config.get(key)
        if value is not False and value not in (None, {}):
            raise ConfigError(
                f"config.json sets {key} to {value!r}, which asks for {meaning}. That is not "
                "supported. Remove the key only if the model was trained without it."
            )
    read_choice(with_defaults(config, {}), "is_causal", is_causal)


def read_tower(outer: Config, defaults: Config) -> Config:
    if not isinstance(stated := outer.get("vision_config"), Mapping):
        raise ConfigError("config.json describes a vision model, but has no vision_config.")
    refuse_unsupported(stated, is_causal=False)
    return with_defaults(stated, defaults)


def read_count(
    config: Config, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31 - 1
) -> int:
    value = config.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise ConfigError(
            f"config.json sets {key} to {value!r}; expected a whole number from "
            f"{minimum} to {maximum}."
        )
    return value


def read_number(config: Config, key: str) -> float:
    value = config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ConfigError(f"config.json sets {key} to {value!r}; expected a positive number.")
    return float(value)


def read_flag(config: Config, key: str, default: bool) -> bool:
    value = config.get(key, default)
    if not isinstance(value, bool):
        raise ConfigError(f"config.json sets {key} to {value!r}; expected true or false.")
    return value


def read_choice(config: Config, key: str, *allowed: Any) -> Any:
    """Reads a key that has one of the `allowed` values, of which the first is the default."""
    value = config.get(key, allowed[0])
    if value not in allowed:
        supported = " or ".join(map(repr, allowed))
        raise ConfigError(
            f"config.json sets {key} to {value!r}, but only {supported} is supported."
        )
    return value


def read_list(
    config: Config, key: str, default: list[str], count: int, allowed: tuple[str, ...]
) -> list[str]:
    values = config.get(key, default)
    if not isinstance(values, list | tuple):
        raise ConfigError(f"config.json sets {key} to {values!r}; expected a list.")
    if len(values) != count:
        raise ConfigError(
            f"config.json has {len(values)} {key} for {count} layers. "
            "Download it again or correct the list."
        )
    for value in values:
        if value not in allowed:
            raise ConfigError(f"config.json has {value!r} in {key}; use {' or '.join(allowed)}.")
    return list(values)
