"""The SigLIP tower and the projector of a vision model."""

from dataclasses import dataclass

from sglang_cohere.spec.keys import (
    MAX_PARTS,
    Config,
    ConfigError,
    read_choice,
    read_count,
    read_number,
    read_tower,
    with_defaults,
)

# What transformers assumes for a missing key.
_TOWER_DEFAULTS: Config = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
_DEFAULTS: Config = {"adapter_layer_norm_eps": 1e-6, "image_token_id": 255036}


@dataclass(frozen=True)
class VisionSpec:
    hidden_size: int
    intermediate_size: int
    heads: int
    layers: int
    eps: float
    tile_size: int
    patch_size: int
    depth: int
    """The projector reads the result of this many layers."""
    final_norm: bool
    downsample: int
    projector_width: int
    """The projector's inner width, after SwiGLU has halved it."""
    projector_eps: float | None
    """The epsilon of the norm before the projector, which only Aya Vision has."""
    image_token_id: int

    @property
    def grid(self) -> int:
        """The patches along a tile's side."""
        return self.tile_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.grid // self.downsample) ** 2


def parse_vision(outer: Config, text_hidden_size: int) -> VisionSpec:
    config = with_defaults(outer, _DEFAULTS)
    tower = read_tower(outer, _TOWER_DEFAULTS)
    read_choice(tower, "model_type", "siglip_vision_model")
    read_choice(tower, "hidden_act", "gelu_pytorch_tanh")
    read_choice(tower, "num_channels", 3)
    read_choice(config, "alignment_activation_fn", "swiglu")
    is_aya = config["model_type"] == "aya_vision"
    layers = read_count(tower, "num_hidden_layers", maximum=MAX_PARTS)
    usual_width = text_hidden_size if is_aya else 36864
    width = read_count(config, "alignment_intermediate_size", usual_width, minimum=2)
    token_key = "image_token_index" if "image_token_index" in config else "image_token_id"
    spec = VisionSpec(
        hidden_size=read_count(tower, "hidden_size"),
        intermediate_size=read_count(tower, "intermediate_size"),
        heads=read_count(tower, "num_attention_heads"),
        layers=layers,
        eps=read_number(tower, "layer_norm_eps"),
        tile_size=read_count(tower, "image_size"),
        patch_size=read_count(tower, "patch_size"),
        depth=_feature_depth(config, layers) if is_aya else layers,
        final_norm=not is_aya,
        downsample=read_count(config, "downsample_factor", 2),
        projector_width=width // 2,
        projector_eps=read_number(config, "adapter_layer_norm_eps") if is_aya else None,
        image_token_id=read_count(config, token_key, minimum=0),
    )
    if spec.hidden_size % spec.heads or spec.grid % spec.downsample or not spec.grid:
        raise ConfigError(
            f"config.json gives the vision tower {spec.heads} heads for a width of "
            f"{spec.hidden_size}, and a downsample_factor of {spec.downsample} for {spec.grid} "
            "patches a side. Each must divide the other."
        )
    return spec


def _feature_depth(config: Config, layers: int) -> int:
    read_choice(config, "vision_feature_select_strategy", "full")
    # It counts among the tower's hidden states, of which the first is the embedding.
    layer = config.get("vision_feature_layer", -1)
    if not isinstance(layer, int) or not -layers - 1 <= layer <= layers:
        raise ConfigError(
            f"config.json sets vision_feature_layer to {layer!r}; expected one of the tower's "
            f"{layers} layers."
        )
    return layer % (layers + 1)
