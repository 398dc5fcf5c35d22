"""config.json, read once into a frozen description of the model."""

from sglang_cohere.spec.compass import CompassTowerSpec
from sglang_cohere.spec.experts import ExpertsSpec
from sglang_cohere.spec.keys import ConfigError, with_overrides
from sglang_cohere.spec.text import GLOBAL, SLIDING, LayerSpec, ModelSpec, NormSpec, parse_spec
from sglang_cohere.spec.vision import VisionSpec

__all__ = [
    "GLOBAL",
    "SLIDING",
    "CompassTowerSpec",
    "ConfigError",
    "ExpertsSpec",
    "LayerSpec",
    "ModelSpec",
    "NormSpec",
    "VisionSpec",
    "parse_spec",
    "with_overrides",
]
