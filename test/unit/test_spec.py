import contextlib
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.spec import GLOBAL, SLIDING, ConfigError, NormSpec, parse_spec, with_overrides
from support.models import AYA_VISION, COMMAND_A_PLUS, COMMAND_R, COMPASS, MOE, without

BARE = without(SMALL, "sliding_window_pattern")


def kinds(spec):
    """S slides, G is global without positions, R is global and rotary."""
    return "".join("S" if layer.window else "R" if layer.rotary else "G" for layer in spec.layers)


@pytest.mark.parametrize(
    ("file", "layers", "shape", "theta", "context", "scale"),
    [
        ("aya-23-8B", "R" * 32, (4096, 32, 8), 1e4, 8192, 0.0625),
        ("c4ai-command-a-03-2025", "SSSG" * 16, (12288, 96, 8), 5e4, 131072, 0.25),
        ("c4ai-command-r7b-12-2024-mlx-4bit", "SSSG" * 8, (4096, 32, 8), 5e4, 8192, 0.25),
        ("aya-vision-8b.partial", "SSSG" * 8, (4096, 32, 8), 5e4, 8192, 0.25),
        ("command-a-plus-05-2026.partial", "SSSG" * 8, (4096, 128, 8), 5e4, 200000, 0.0625),
        ("North-Mini-Code-1.0.partial", "R" + "SSSG" * 12, (2048, 32, 4), 5e4, 8192, 1),
        ("tiny-aya-earth.partial", "SSSG" * 9, (2048, 16, 4), 5e4, 8192, 1),
    ],
)
def test_real_config_gives_its_spec(reference_data, file, layers, shape, theta, context, scale):
    config = json.loads((reference_data / "configs" / f"{file}.json").read_text())
    spec = parse_spec({"model_type": "cohere2", **config})
    assert kinds(spec) == layers
    assert (spec.hidden_size, spec.heads, spec.kv_heads, spec.head_dim) == (*shape, 128)
    assert (spec.rope_theta, spec.context_length, spec.logit_scale) == (theta, context, scale)
    assert spec.window == (4096 if "S" in layers else None)
    assert spec.norm == (NormSpec(1e-6, False) if "North" in file else NormSpec(1e-5, True))
    assert spec.tied_head
    assert not spec.qk_norm


@pytest.mark.parametrize("model_type", ["cohere", "cohere2", "cohere2_moe"])
def test_missing_keys_take_the_defaults_of_transformers(model_type):
    filled = AutoConfig.for_model(model_type).to_dict()
    assert parse_spec({"model_type": model_type}) == parse_spec(filled)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "SSSG"),
        ({"layer_switch": 2}, "SGSG"),
        ({"layer_switch": 2, "sliding_window_pattern": 3}, "SSGS"),
        ({"sliding_window_pattern": 3, "layer_types": [GLOBAL, SLIDING] * 2}, "GSGS"),
        ({"sliding_window_pattern": 1, "sliding_window": None}, "GGGG"),
    ],
)
def test_layer_kinds_come_from_the_strongest_spelling(keys, expected):
    assert kinds(parse_spec({**BARE, **keys})) == expected


def test_override_beats_the_file_in_any_spelling():
    file = {**BARE, "layer_types": [SLIDING] * 4, "model_max_length": 99}
    file["rope_parameters"] = {"rope_type": "default", "rope_theta": 7}
    overrides = {"layer_switch": 2, "max_position_embeddings": 77, "rope_theta": 5}
    spec = parse_spec(with_overrides(file, overrides))
    assert (kinds(spec), spec.context_length, spec.rope_theta) == ("SGSG", 77, 5)


@pytest.mark.parametrize("tied", [True, False])
def test_tie_flag_is_found_in_any_place(tied):
    inner = {**SMALL, "tie_word_embeddings": tied}
    outer = {"model_type": "aya_vision", "vision_config": {}}
    assert parse_spec({**outer, "text_config": inner}).tied_head == tied
    assert parse_spec({"tie_word_embeddings": tied, "text_config": SMALL}).tied_head == tied
    assert parse_spec({**SMALL, "use_embedding_sharing": tied}).tied_head == tied


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rotary scaling.*linear"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rotary scaling.*yarn"),
        ({"rope_parameters": {SLIDING: {"rope_theta": 1e4}}}, "rotary scaling"),
        ({"rotary_pct": 0.5}, "rotary_pct to 0.5"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": [SLIDING] * 3}, "3 layer_types for 4 layers"),
        ({"layer_types": ["chunked_attention"] * 4}, "'chunked_attention' in layer_types"),
        ({"sliding_window": None}, "sliding_window to None"),
        ({"sliding_window": "4096"}, "sliding_window to '4096'"),
        ({"num_key_value_heads": 4}, "6 attention heads.*4 KV heads"),
        ({"head_dim": 25}, "head_dim of 25"),
        ({"model_type": "llama"}, "model_type 'llama'"),
    ],
)
def test_config_that_we_would_compute_wrongly_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_spec({**SMALL, **keys})


FAMILY = {
    "cohere": COMMAND_R,
    "cohere2": SMALL,
    "experts": MOE,
    "eagle": {**MOE, "architectures": ["EagleCohereForCausalLM"]},
    "vision": COMMAND_A_PLUS,
    "aya vision": AYA_VISION,
    "compass": COMPASS,
}
OTHER_ARITHMETIC = {
    "swiglu_limit": 7.0,
    "final_logit_softcapping": 30.0,
    "is_causal": False,
    "use_bidirectional_attention": True,
    "per_layer_config": {"1": {"sliding_window": 2}},
    "rotary_emb_fraction": 0.5,
    "rotary_emb_base": 7,
    "mrope_section": [4, 4, 4],
}


def changed(config, part, **keys):
    return {**config, part: {**config[part], **keys}} if part in config else {**config, **keys}


@pytest.mark.parametrize("key", OTHER_ARITHMETIC)
@pytest.mark.parametrize("model", FAMILY)
def test_key_that_changes_the_arithmetic_elsewhere_is_refused_unless_null(model, key):
    config = FAMILY[model]
    setting = {key: OTHER_ARITHMETIC[key]}
    for refused in (changed(config, "text_config", **setting), with_overrides(config, setting)):
        with pytest.raises(ConfigError, match=f"sets {key} to"):
            parse_spec(refused)
    assert parse_spec(changed(config, "text_config", **{key: None})) == parse_spec(config)


@pytest.mark.parametrize("config", [COMMAND_A_PLUS, COMPASS], ids=["siglip", "compass"])
def test_other_attention_is_refused_in_the_outer_config_and_the_tower(config):
    for refused in (
        {**config, "is_causal": False},
        changed(config, "vision_config", is_causal=True),
    ):
        with pytest.raises(ConfigError, match="sets is_causal"):
            parse_spec(refused)


RULES = COMPASS["text_config"]["rope_parameters"]


@pytest.mark.parametrize("rule", [{"type": "yarn"}, {"rope_dim": 8}, {"rope_type": "linear"}])
@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_other_rotary_rule_of_compass_is_refused_in_either_spelling(key, rule):
    rules = {**RULES, SLIDING: RULES[SLIDING] | rule}
    with pytest.raises(ConfigError, match=f"sets {next(iter(rule))} to"):
        parse_spec(changed(COMPASS, "text_config", **{key: rules}))


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_rotary_rule_of_compass_is_written_back_under_the_newer_name(key):
    rules = {SLIDING: RULES[SLIDING] | {"rope_theta": 7.0}, GLOBAL: None}
    spec = parse_spec(changed(COMPASS, "text_config", **{key: rules}))
    assert spec.config_fields()["rope_parameters"] == rules
    assert parse_spec(changed(COMPASS, "text_config", **spec.config_fields())) == spec


@pytest.mark.parametrize(
    "keys", [{"rope_theta": 5.0}, {"rope_scaling": {"rope_theta": 7.0}}, {"num_attention_heads": 2}]
)
def test_tower_of_compass_takes_the_spellings_that_transformers_does(keys):
    config = changed(COMPASS, "vision_config", **keys)
    tower = parse_spec(config).vision
    theirs = AutoConfig.for_model(**copy.deepcopy(config)).vision_config
    assert tower != parse_spec(COMPASS).vision
    assert (tower.heads, tower.rope_theta) == (
        theirs.num_heads,
        theirs.rope_parameters["rope_theta"],
    )


def test_outer_config_of_compass_unties_the_head():
    assert not parse_spec({**COMPASS, "tie_word_embeddings": False}).tied_head


@pytest.mark.parametrize(
    ("config", "pattern"),
    [({**SMALL, "num_hidden_layers": 32}, "8 x (3 sliding, 1 global)"), (COMMAND_R, "3 global")],
)
def test_layer_pattern_is_short(config, pattern):
    assert parse_spec(config).layer_pattern == pattern


ODD_VALUES = st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=3)
KEYS = [*SMALL, "layer_types", "layer_switch", "rope_parameters", "rope_scaling", "rms_norm_eps"]


@given(st.dictionaries(st.sampled_from(KEYS), ODD_VALUES | st.lists(ODD_VALUES), max_size=2))
def test_any_config_is_refused_or_survives_being_written_back(changes):
    config = {**SMALL, **changes}
    spec = None
    with contextlib.suppress(ConfigError):
        spec = parse_spec(config)
    assert spec is None or parse_spec({**config, **spec.config_fields()}) == spec
