"""What Cohere Compass (North-Micro-Vision) has that the other models lack."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_cohere.spec.keys import (
    MAX_PARTS,
    Config,
    ConfigError,
    read_choice,
    read_count,
    read_number,
    read_tower,
)

MODEL_TYPE = "cohere_compass"
TEXT_TYPE = "cohere_compass_text"
_USUAL_SECTIONS = (24, 20, 20)
# What transformers assumes for a missing key.
_TOWER_DEFAULTS: Config = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
    "rope_theta": 10000.0,
}


@dataclass(frozen=True)
class CompassTowerSpec:
    """It takes an image at its own resolution, as patches in squares that become one token each."""

    hidden_size: int
    intermediate_size: int
    heads: int
    layers: int
    patch_size: int
    frames: int
    """A patch repeats its pixels this often, because the tower was made for video too."""
    downsample: int
    grid: int
    """The learned positions along a side, which are stretched over an image."""
    rope_theta: float
    deep_layers: tuple[int, ...]
    """The layers whose results are added after the text model's first layers, in this order."""
    image_token_id: int

    @property
    def projector_width(self) -> int:
        return self.hidden_size * self.downsample**2


@dataclass(frozen=True)
class CompassRotary:
    kinds: tuple[str, ...]
    """The kinds of layer that rotate."""
    theta: float
    sections: tuple[int, ...]


def parse_rotary(config: Config, kinds: Sequence[str], head_dim: int) -> CompassRotary:
    """`rope_parameters` has an entry for each kind of layer, which is null where none rotates."""
    # transformers lets the older name replace the newer.
    stated = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(stated, Mapping) or not stated.keys() >= set(kinds):
        raise ConfigError(
            f"config.json's rope_parameters needs an entry for each of {sorted(set(kinds))}."
        )
    rules = {kind: stated[kind] for kind in dict.fromkeys(kinds) if stated[kind] is not None}
    rule = next(iter(rules.values()), None)
    if not isinstance(rule, Mapping) or any(other != rule for other in rules.values()):
        raise ConfigError(
            "config.json's rope_parameters must give the layers that rotate one rule."
        )
    read_choice(rule, "rope_type", "default")
    read_choice(rule, "type", "default", "mrope")
    read_choice(rule, "mrope_interleaved", True)
    read_choice(rule, "partial_rotary_factor", 1.0)
    read_choice(rule, "rope_dim", head_dim, None)
    sections = _counts(rule.get("mrope_section", _USUAL_SECTIONS), "mrope_section", head_dim)
    if len(sections) != 3 or sum(sections) != head_dim // 2:
        raise ConfigError(
            f"config.json sets mrope_section to {sections}; expected three shares of a head's "
            f"{head_dim // 2} pairs."
        )
    return CompassRotary(
        tuple(rules), read_number({"rope_theta": None, **rule}, "rope_theta"), sections
    )


def parse_tower(outer: Config, text_hidden_size: int, text_layers: int) -> CompassTowerSpec:
    tower = read_tower(outer, _TOWER_DEFAULTS)
    read_choice(tower, "hidden_act", "gelu_pytorch_tanh")
    read_choice(tower, "in_channels", 3)
    read_choice(tower, "out_hidden_size", text_hidden_size)
    rotary = tower.get("rope_scaling") or tower.get("rope_parameters", {})
    if not isinstance(rotary, Mapping):
        raise ConfigError(f"config.json sets the tower's rope_parameters to {rotary!r}.")
    for key in ("rope_type", "type"):
        read_choice(rotary, key, "axial", "default")
    layers = read_count(tower, "depth", maximum=MAX_PARTS)
    positions = read_count(tower, "num_position_embeddings")
    deep_layers = _counts(tower["deepstack_visual_indexes"], "deepstack_visual_indexes", layers - 1)
    spec = CompassTowerSpec(
        hidden_size=read_count(tower, "hidden_size"),
        intermediate_size=read_count(tower, "intermediate_size"),
        heads=read_count(tower, "num_attention_heads", read_count(tower, "num_heads")),
        layers=layers,
        patch_size=read_count(tower, "patch_size"),
        frames=read_count(tower, "temporal_patch_size"),
        downsample=read_count(tower, "spatial_merge_size"),
        grid=math.isqrt(positions),
        rope_theta=read_number({**tower, **rotary}, "rope_theta"),
        deep_layers=deep_layers,
        image_token_id=read_count(outer, "image_token_id", 255031, minimum=0),
    )
    if spec.hidden_size % (4 * spec.heads) or spec.grid**2 != positions:
        raise ConfigError(
            f"config.json gives the vision tower {spec.heads} heads for a width of "
            f"{spec.hidden_size}, and {positions} positions. A head's width must be a multiple of "
            "four, and the positions a square."
        )
    if len(deep_layers) >= text_layers or list(deep_layers) != sorted(set(deep_layers)):
        raise ConfigError(
            f"config.json's deepstack_visual_indexes must rise, and be fewer than the "
            f"{text_layers} layers of the text model."
        )
    return spec


def _counts(values: Any, key: str, maximum: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise ConfigError(f"config.json sets {key} to {values!r}; expected a list.")
    return tuple(read_count({key: value}, key, minimum=0, maximum=maximum) for value in values)
