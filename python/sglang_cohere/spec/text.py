"""The text model, which also holds the other parts of a spec."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sglang_cohere.spec import compass
from sglang_cohere.spec.experts import DENSE, SPARSE, ExpertsSpec, parse_experts
from sglang_cohere.spec.keys import (
    MAX_PARTS,
    Config,
    ConfigError,
    read_choice,
    read_count,
    read_flag,
    read_list,
    read_number,
    refuse_unsupported,
)
from sglang_cohere.spec.vision import VisionSpec, parse_vision

SLIDING = "sliding_attention"
GLOBAL = "full_attention"
_MODEL_TYPES = ("cohere", "cohere2", "cohere2_moe")
_EAGLE_HEAD = "EagleCohereForCausalLM"
_VISION_TYPES = ("cohere2_vision", "aya_vision")
_UNREAD_BY_COMPASS = ("position_embedding_type", "rms_norm_eps", "rope_parameters", "rope_scaling")

# What transformers assumes for a missing key.
_DEFAULTS: Config = {
    "vocab_size": 256000,
    "hidden_size": 8192,
    "intermediate_size": 22528,
    "num_hidden_layers": 40,
    "num_attention_heads": 64,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
}

# Keys that could describe another architecture, with the only value that we compute.
_FIXED: Config = {
    "attention_bias": False,
    "hidden_act": "silu",
    "order_of_interleaved_layers": "local_attn_first",
    "partial_rotary_factor": 1.0,
    "position_embedding_type": "rope_gptj",
    "rotary_emb_fraction": 1.0,
    "rotary_pct": 1.0,
    "use_gated_activation": True,
    "use_parallel_block": True,
}


@dataclass(frozen=True)
class LayerSpec:
    window: int | None
    """The keys that a token sees before its own; None in a global layer."""
    rotary: bool


@dataclass(frozen=True)
class NormSpec:
    eps: float
    subtract_mean: bool


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    qk_norm: bool
    rope_theta: float
    context_length: int
    logit_scale: float
    tied_head: bool
    experts: ExpertsSpec | None = None
    vision: VisionSpec | compass.CompassTowerSpec | None = None
    is_eagle_head: bool = False
    """Such a draft reads another model's final states, and uses its embedding and head."""
    rotary_sections: tuple[int, ...] = ()
    """With these, a pair lies half a head apart, and turns by a token's time, row or column."""

    @property
    def rotary_axes(self) -> list[int]:
        """Rows and columns each take every third pair, for as long as their section lasts."""
        return [
            pair % 3 if pair < 3 * self.rotary_sections[pair % 3] else 0
            for pair in range(sum(self.rotary_sections))
        ]

    def experts_in(self, layer: int) -> ExpertsSpec | None:
        return None if self.experts and layer in self.experts.dense_layers else self.experts

    def mlp_width(self, layer: int) -> int:
        """The width of the MLP that every token passes: the dense one, the shared experts, or 0."""
        if experts := self.experts_in(layer):
            return experts.shared * self.intermediate_size
        return self.experts.dense_width if self.experts else self.intermediate_size

    @property
    def window(self) -> int | None:
        """The window of the sliding layers, if there are any."""
        return next((layer.window for layer in self.layers if layer.window), None)

    @property
    def mixes_layer_kinds(self) -> bool:
        return len({layer.window for layer in self.layers}) > 1

    @property
    def rotary_only_in_window(self) -> bool:
        """Whether a longer context shows the model no new distance between positions."""
        return all(layer.window or not layer.rotary for layer in self.layers)

    @property
    def layer_pattern(self) -> str:
        """The shortest repeating run of layer kinds, such as `8 x (3 sliding, 1 global)`."""
        kinds = ["sliding" if layer.window else "global" for layer in self.layers]
        count = len(kinds)
        period = next(n for n in range(1, count + 1) if kinds[:n] * (count // n) == kinds)
        if period == 1:
            return f"{count} {kinds[0]}"
        runs = ", ".join(f"{len(list(run))} {k}" for k, run in itertools.groupby(kinds[:period]))
        return runs if period == count else f"{count // period} x ({runs})"

    def config_fields(self) -> dict[str, Any]:
        """The keys that make transformers' config object, which SGLang reads, agree with us."""
        kinds = [SLIDING if layer.window else GLOBAL for layer in self.layers]
        rule = {"rope_type": "default", "rope_theta": self.rope_theta}
        fields: dict[str, Any] = {
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context_length,
            "model_max_length": self.context_length,
            "rope_parameters": rule,
            "tie_word_embeddings": self.tied_head,
        }
        if self.rotary_sections:
            # Compass has a rule for each kind of layer.
            rule = {**rule, "mrope_interleaved": True, "mrope_section": list(self.rotary_sections)}
            fields["rope_parameters"] = {
                kind: rule if layer.rotary else None
                for kind, layer in zip(kinds, self.layers, strict=True)
            }
        if self.model_type != "cohere":
            fields["layer_types"] = kinds
        if self.experts:
            layers = range(len(self.layers))
            fields["mlp_layer_types"] = [SPARSE if self.experts_in(i) else DENSE for i in layers]
        return fields


def parse_spec(config: Config) -> ModelSpec:
    refuse_unsupported(config)
    if config.get("model_type") == compass.MODEL_TYPE:
        return _parse_compass(config)
    outer = config
    # mlx-vlm gives a text model empty sub-configs.
    if isinstance(config.get("text_config"), Mapping) and (
        config["text_config"] or config.get("model_type") not in _MODEL_TYPES
    ):
        outer_tie = config.get("tie_word_embeddings")
        config = {
            "model_type": "cohere2",
            "tie_word_embeddings": outer_tie,
            **config["text_config"],
        }
        refuse_unsupported(config)
    # A null means "not set", except that a null window contradicts a sliding layer.
    stated = {k: v for k, v in config.items() if v is not None or k == "sliding_window"}
    config = {**_DEFAULTS, **stated}

    model_type = config.get("model_type")
    if model_type not in _MODEL_TYPES:
        raise ConfigError(
            f"config.json has model_type {model_type!r}; expected one of {', '.join(_MODEL_TYPES)}."
        )
    for key, supported in _FIXED.items():
        read_choice(config, key, supported)

    hidden_size = read_count(config, "hidden_size")
    heads = read_count(config, "num_attention_heads")
    kv_heads = read_count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(
            f"config.json has {heads} attention heads, which its {kv_heads} KV heads do not divide."
        )
    usual_head_dim = 128 if model_type == "cohere2_moe" else hidden_size // heads
    head_dim = read_count(config, "head_dim", usual_head_dim)
    if head_dim % 2:
        raise ConfigError(f"config.json gives a head_dim of {head_dim}; rotary needs an even one.")

    is_eagle_head = _EAGLE_HEAD in str(config.get("architectures"))
    if is_eagle_head and (model_type == "cohere2_moe" or "layer_types" in config):
        # Its layers are dense and of the kinds that it lists, whichever type it names.
        model_type = config["model_type"] = "cohere2"
    experts = parse_experts(config) if model_type == "cohere2_moe" else None
    is_rms = "rms_norm_eps" in config
    positions = read_count(config, "max_position_embeddings")
    return ModelSpec(
        model_type=model_type,
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=_layers(config, experts),
        norm=NormSpec(
            read_number(config, "rms_norm_eps" if is_rms else "layer_norm_eps"), not is_rms
        ),
        qk_norm=read_flag(config, "use_qk_norm", False),
        rope_theta=_rope_theta(config),
        context_length=read_count(config, "model_max_length", positions),
        logit_scale=read_number(config, "logit_scale"),
        tied_head=read_flag(
            config, "tie_word_embeddings", read_flag(config, "use_embedding_sharing", True)
        ),
        experts=experts,
        vision=parse_vision(outer, hidden_size)
        if outer.get("model_type") in _VISION_TYPES
        else None,
        is_eagle_head=is_eagle_head,
    )


def _parse_compass(outer: Config) -> ModelSpec:
    """Its text model is Cohere2's, but for rotary, the window's count and some defaults."""
    if not isinstance(stated := outer.get("text_config"), Mapping):
        raise ConfigError("config.json describes a vision model, but has no text_config.")
    text = {key: value for key, value in stated.items() if value is not None}
    read_choice(text, "norm_type", "layer_norm")
    read_choice(text, "transformer_block_type", "parallel")
    plain = {key: value for key, value in text.items() if key not in _UNREAD_BY_COMPASS}
    defaults = {"logit_scale": 1.0, "tie_word_embeddings": outer.get("tie_word_embeddings")}
    spec = parse_spec({**defaults, **plain, "model_type": "cohere2", "sliding_window_pattern": 1})
    kinds = [SLIDING if layer.window else GLOBAL for layer in spec.layers]
    rotary = compass.parse_rotary(text, kinds, spec.head_dim)
    # Here `sliding_window` counts a token's own key, in vLLM as in transformers.
    window = spec.window and read_count({**_DEFAULTS, **stated}, "sliding_window", minimum=2) - 1
    return dataclasses.replace(
        spec,
        model_type=compass.TEXT_TYPE,
        layers=tuple(LayerSpec(window if k == SLIDING else None, k in rotary.kinds) for k in kinds),
        rope_theta=rotary.theta,
        rotary_sections=rotary.sections,
        vision=compass.parse_tower(outer, spec.hidden_size, len(kinds)),
    )


def _layers(config: Config, experts: ExpertsSpec | None) -> tuple[LayerSpec, ...]:
    count = read_count(config, "num_hidden_layers", maximum=MAX_PARTS)
    if config["model_type"] == "cohere":
        return (LayerSpec(window=None, rotary=True),) * count

    # An MoE model may open with dense layers, which have a period and a rotary rule of their own.
    prefix = read_count(config, "first_k_dense_replace", 0, minimum=0) if experts else 0
    dense_period = read_count(config, "prefix_dense_sliding_window_pattern", 1)
    rotary_globals = experts.dense_layers if experts and dense_period == 1 else ()
    usual = []
    if "layer_types" not in config:
        period = read_count(config, "sliding_window_pattern", read_count(config, "layer_switch", 4))
        usual = _every(dense_period, prefix) + _every(period, count - prefix)
    return tuple(
        LayerSpec(window=read_count(config, "sliding_window"), rotary=True)
        if kind == SLIDING
        else LayerSpec(window=None, rotary=index in rotary_globals)
        for index, kind in enumerate(
            read_list(config, "layer_types", usual, count, (SLIDING, GLOBAL))
        )
    )


def _every(period: int, count: int) -> list[str]:
    return [SLIDING if (index + 1) % period else GLOBAL for index in range(count)]


def _rope_theta(config: Config) -> float:
    theta = config.get("rope_theta", 500000.0 if config["model_type"] == "cohere" else 10000.0)
    for key in ("rope_parameters", "rope_scaling"):
        parameters = config.get(key, {})
        if not isinstance(parameters, Mapping):
            raise ConfigError(f"config.json sets {key} to {parameters!r}; expected an object.")
        plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1.0}
        changes = {
            name: value
            for name, value in parameters.items()
            if name != "rope_theta" and value not in (None, plain.get(name))
        }
        if changes:
            raise ConfigError(
                f"config.json asks for rotary scaling ({key}: {changes}), which is not supported: "
                "Cohere's models are trained without it. Remove it, and use --context-length "
                "for a longer context."
            )
        theta = parameters.get("rope_theta") or theta
    # vLLM knows this older name too, and transformers does not.
    read_choice(config, "rotary_emb_base", theta)
    return read_number({"rope_theta": theta}, "rope_theta")
