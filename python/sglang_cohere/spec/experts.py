"""The routed experts of an MoE model."""

from dataclasses import dataclass

from sglang_cohere.spec.keys import (
    MAX_PARTS,
    Config,
    ConfigError,
    read_choice,
    read_count,
    read_flag,
    read_list,
)

DENSE = "dense"
SPARSE = "sparse"


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    active: int
    """How many routed experts each token uses."""
    sigmoid: bool
    """Whether an expert's weight is a sigmoid of its score, or a softmax over the chosen ones."""
    normalise: bool
    """Whether a token's weights sum to one."""
    shared: int
    scale: float
    """The factor on the sum of routed and shared experts: a half where the two are averaged."""
    dense_layers: frozenset[int]
    dense_width: int


def parse_experts(config: Config) -> ExpertsSpec:
    layers = read_count(config, "num_hidden_layers", maximum=MAX_PARTS)
    count = read_count(config, "num_experts", 8, maximum=MAX_PARTS)
    active = read_count(config, "num_experts_per_tok", 2)
    if active > count:
        raise ConfigError(f"config.json routes each token to {active} of only {count} experts.")
    prefix = read_count(config, "first_k_dense_replace", 0, minimum=0, maximum=layers)
    usual = [DENSE] * prefix + [SPARSE] * (layers - prefix)
    kinds = read_list(config, "mlp_layer_types", usual, layers, (DENSE, SPARSE))
    sigmoid = read_choice(config, "expert_selection_fn", "softmax", "sigmoid") == "sigmoid"
    shared = read_count(config, "num_shared_experts", 0, minimum=0)
    rule = read_choice(config, "shared_expert_combination_strategy", "average", "sum")
    return ExpertsSpec(
        count=count,
        active=active,
        sigmoid=sigmoid,
        normalise=read_flag(config, "norm_topk_prob", True) or not sigmoid,
        shared=shared,
        scale=0.5 if shared and rule == "average" else 1,
        dense_layers=frozenset(index for index, kind in enumerate(kinds) if kind == DENSE),
        dense_width=read_count(
            config, "prefix_dense_intermediate_size", config["intermediate_size"]
        ),
    )
