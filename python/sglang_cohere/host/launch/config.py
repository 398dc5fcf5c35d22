"""Makes a Cohere model's plan, and SGLang's view of its config agree with our spec."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.architectures import is_ours
from sglang_cohere.host.attaching import require_attached
from sglang_cohere.host.launch.plan import LaunchPlan
from sglang_cohere.host.launch.quantization import plain_modules, settings_of, take_rounding
from sglang_cohere.host.launch.quiet import hide_misleading_lines
from sglang_cohere.spec import ModelSpec, parse_spec, with_overrides


def make_plan(derive: Callable[..., None], model_config: Any, requested: int | None) -> None:
    """Parses the raw config and writes the result back before SGLang derives anything from it.

    Why: transformers ignores `layer_switch` and fills in a period of 4, and SGLang refuses a
    `--context-length` above the 8,192 positions that early Command R7B copies state.
    Remove when: Cohere2Config reads `layer_switch`, and a model can vouch for a longer context.
    """
    if not is_ours(model_config.hf_config):
        derive(model_config, requested)
        return
    require_attached()
    hide_misleading_lines()
    overrides = model_config.model_override_args
    config = with_overrides(_raw_config(model_config), overrides)
    spec = parse_spec(config)
    # SGLang has put a vision model's top-level overrides on the outer config only.
    text = config.get("text_config") or {}
    model_config.hf_text_config.update({key: text[key] for key in overrides if key in text})
    stated_context_length = spec.context_length
    if requested and spec.rotary_only_in_window:
        spec = _covering(spec, requested)
    model_config.hf_config.tie_word_embeddings = spec.tied_head
    model_config.hf_text_config.update(spec.config_fields())
    if spec.rotary_sections:
        # SGLang looks for one rotary rule, and Compass has one for each kind of layer.
        model_config.model_is_mrope = True
    derive(model_config, requested)
    # SGLang's own switch can lift the context too, and the rotary table must cover it.
    spec = _covering(spec, model_config.context_len)
    model_config.hf_text_config.update(spec.config_fields())
    stored = settings_of(model_config)
    model_config.cohere_plan = LaunchPlan(
        spec=spec,
        stated_context_length=stated_context_length,
        is_draft=model_config.is_draft_model,
        rounding=take_rounding(model_config, spec),
        stored_quantization=stored,
        plain_modules=plain_modules(model_config) if stored and spec.vision else frozenset(),
    )


def drop_empty_text_config(config: Any) -> None:
    """Lets a text model be one, although mlx-vlm has given it `"text_config": {}`.

    Why: SGLang takes any `text_config` for the text model's, and fails on one that is empty.
    Remove when: `get_hf_text_config` passes over an empty one.
    """
    if is_ours(config) and vars(config).get("text_config") == {}:
        del config.text_config


def _covering(spec: ModelSpec, tokens: int) -> ModelSpec:
    return dataclasses.replace(spec, context_length=max(spec.context_length, tokens))


def _raw_config(model_config: Any) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    location = model_config.hf_config.name_or_path or model_config.model_path
    # SGLang has just read this file, so the Hub need not be asked again.
    options = {"revision": model_config.revision, "local_files_only": True}
    return PreTrainedConfig.get_config_dict(location, **options)[0]
