"""A checkpoint's config as transformers reads it. Nothing here may come from `spec`.

A reference that took its settings from our parser would repeat that parser's mistakes.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# transformers ignores each older key, and knows the same setting by the newer one.
_NEWER_KEYS = {
    "layer_switch": "sliding_window_pattern",
    "use_embedding_sharing": "tie_word_embeddings",
}
# transformers works out each list from its key only where the file has no such list.
_DERIVED_LISTS = {
    "sliding_window_pattern": "layer_types",
    "first_k_dense_replace": "mlp_layer_types",
}


def reference_config(model: str | Path, overrides: Mapping[str, Any]) -> Any:
    """`overrides` are a user's, and reach the text model of a vision model too."""
    import transformers

    outer = transformers.PreTrainedConfig.get_config_dict(model)[0]
    changes = {**overrides.get("text_config", {}), **overrides}
    changes.pop("text_config", None)
    if stated := outer.pop("text_config", None):
        outer["vision_config"] |= changes.pop("vision_config", {})
        outer |= {key: value for key, value in changes.items() if key in outer}
        usual = "cohere_compass_text" if outer["model_type"] == "cohere_compass" else "cohere2"
        outer["text_config"] = _text_config({"model_type": usual, **stated}, changes)
        return transformers.CONFIG_MAPPING[outer["model_type"]].from_dict(outer)
    return _text_config(outer, changes)


def window_of(config: Any) -> int | None:
    """The keys that a token sees before its own, if any layer slides."""
    text = config.get_text_config()
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ())
    return text.sliding_window - (config.model_type == "cohere_compass") if slides else None


def _text_config(stated: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    import transformers

    keys = _with_newer_keys(stated)
    changes = _with_newer_keys(changes)
    for key in changes.keys() & _DERIVED_LISTS.keys():
        keys.pop(_DERIVED_LISTS[key], None)
    if "rope_theta" in changes:
        keys.pop("rope_parameters", None)
    keys |= changes
    if keys["model_type"] == "cohere2_moe":
        # Importing SGLang registers another class for this type, which transformers cannot run.
        return transformers.Cohere2MoeConfig.from_dict(keys)
    return transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(keys)


def _with_newer_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    newer = {new: keys[old] for old, new in _NEWER_KEYS.items() if keys.get(old) is not None}
    return {**keys, **{key: value for key, value in newer.items() if keys.get(key) is None}}
