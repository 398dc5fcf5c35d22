"""The tensors of a Cohere checkpoint, and the parameters that they go to."""

import re
from typing import Any

from sglang_cohere.spec import CompassTowerSpec, ModelSpec, VisionSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
VISION_PARTS = ("vision_tower.", "multi_modal_projector.")
# How the name of a tower's learned positions ends: in SigLIP, and in Compass.
POSITION_TABLES = ("position_embedding.weight", "pos_embed.weight")

Shapes = dict[str, tuple[int, ...]]
Sources = dict[str, tuple[Any, ...]]

# A merged module's sources, each with the id that its weight loader knows it by.
_MERGED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}
_JOINED = {"joined_in": ("qkv", ("gate", "up")), "joined_out": ("o", ("down",))}
_FUSED_EXPERTS = {"w13": {"gate_proj": "w1", "up_proj": "w3"}, "w2": {"down_proj": "w2"}}


def checkpoint_shapes(spec: ModelSpec) -> Shapes:
    """Every tensor of an unquantised checkpoint."""
    shapes: Shapes = {EMBEDDING: (spec.vocab_size, spec.hidden_size)}
    for index in range(len(spec.layers)):
        layer = _layer_shapes(spec, index)
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (spec.hidden_size,)
    if spec.is_eagle_head:
        del shapes[EMBEDDING]
        shapes["model.fc.weight"] = (spec.hidden_size, 2 * spec.hidden_size)
        shapes["model.fc.bias"] = (spec.hidden_size,)
    elif not spec.tied_head:
        shapes[HEAD] = shapes[EMBEDDING]
    if isinstance(spec.vision, CompassTowerSpec):
        return shapes | _compass_tower_shapes(spec.vision, spec.hidden_size)
    return shapes | (_vision_shapes(spec.vision, spec.hidden_size) if spec.vision else {})


def mlp_name(spec: ModelSpec, layer: int) -> str:
    """The module name of the MLP that every token passes."""
    return "mlp.shared_experts" if spec.experts_in(layer) else "mlp"


def layer_of(name: str) -> int | None:
    found = re.match(r"model\.layers\.(\d+)\.", name)
    return int(found[1]) if found else None


def expert_of(name: str) -> int | None:
    found = re.search(r"\.mlp\.experts\.(\d+)\.", name)
    return int(found[1]) if found else None


def sources_of(parameter: str, spec: ModelSpec) -> Sources:
    """The checkpoint names that fill a parameter, each with its loader's further arguments."""
    module, _, leaf = parameter.rpartition(".")
    parent, _, own = module.rpartition(".")
    if own in _MERGED:
        return {f"{parent}.{name}.{leaf}": (part,) for name, part in _MERGED[own].items()}
    if own in _JOINED:
        (attention, mlp) = _JOINED[own]
        layer = layer_of(parameter) or 0
        owners = dict.fromkeys(attention, "self_attn")
        owners |= dict.fromkeys(mlp if spec.mlp_width(layer) else (), mlp_name(spec, layer))
        return {f"{parent}.{owner}.{part}_proj.{leaf}": (part,) for part, owner in owners.items()}
    matrix, _, kind = leaf.partition("_")
    if own == "experts" and matrix in _FUSED_EXPERTS and spec.experts:
        return {
            f"{module}.{expert}.{name}.{kind}": (parameter, part, expert)
            for expert in range(spec.experts.count)
            for name, part in _FUSED_EXPERTS[matrix].items()
        }
    return {parameter: ()}


def _layer_shapes(spec: ModelSpec, index: int) -> Shapes:
    hidden = spec.hidden_size
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    shapes: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    widths = {mlp_name(spec, index): spec.mlp_width(index)} if spec.mlp_width(index) else {}
    if experts := spec.experts_in(index):
        shapes["mlp.gate"] = (experts.count, hidden)
        widths |= {f"mlp.experts.{n}": spec.intermediate_size for n in range(experts.count)}
    for mlp, width in widths.items():
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = (width, hidden)
        shapes[f"{mlp}.down_proj"] = (hidden, width)
    if spec.qk_norm:
        shapes["self_attn.q_norm"] = (spec.heads, spec.head_dim)
        shapes["self_attn.k_norm"] = (spec.kv_heads, spec.head_dim)
    return shapes


def _vision_shapes(spec: VisionSpec, text_hidden: int) -> Shapes:
    hidden = spec.hidden_size
    mlp = spec.intermediate_size
    (tower, projector) = VISION_PARTS
    shuffled = hidden * spec.downsample**2
    layer: Shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (mlp, hidden), "mlp.fc2": (hidden, mlp)}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    modules: Shapes = {
        f"{tower}embeddings.patch_embedding": (hidden, 3, spec.patch_size, spec.patch_size),
        **{
            f"{tower}encoder.layers.{index}.{name}": shape
            for index in range(spec.layers)
            for name, shape in layer.items()
        },
        f"{tower}post_layernorm": (hidden,),
        **({f"{projector}layernorm": (shuffled,)} if spec.projector_eps else {}),
        f"{projector}linear_1": (2 * spec.projector_width, shuffled),
        f"{projector}linear_2": (text_hidden, spec.projector_width),
    }
    positions: Shapes = {f"{tower}embeddings.position_embedding.weight": (spec.grid**2, hidden)}
    return positions | _with_biases(modules)


def _compass_tower_shapes(spec: CompassTowerSpec, text_hidden: int) -> Shapes:
    hidden = spec.hidden_size
    mlp = spec.intermediate_size
    square = spec.projector_width
    layer: Shapes = {
        "norm1": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
    }
    layer |= {"norm2": (hidden,), "mlp.linear_fc1": (mlp, hidden), "mlp.linear_fc2": (hidden, mlp)}
    modules: Shapes = {
        "patch_embed.proj": (hidden, 3, spec.frames, spec.patch_size, spec.patch_size)
    }
    modules |= {
        f"blocks.{n}.{name}": shape for n in range(spec.layers) for name, shape in layer.items()
    }
    mergers = {f"deepstack_merger_list.{n}": square for n in range(len(spec.deep_layers))}
    for merger, normed in {"merger": hidden, **mergers}.items():
        modules[f"{merger}.norm"] = (normed,)
        modules[f"{merger}.linear_fc1"] = (square, square)
        modules[f"{merger}.linear_fc2"] = (text_hidden, square)
    shapes = {"pos_embed.weight": (spec.grid**2, hidden), **_with_biases(modules)}
    return {VISION_PARTS[0] + name: shape for name, shape in shapes.items()}


def _with_biases(modules: Shapes) -> Shapes:
    shapes: Shapes = {}
    for module, shape in modules.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    return shapes
