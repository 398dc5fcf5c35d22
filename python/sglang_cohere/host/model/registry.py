"""Puts our model classes in the place of SGLang's."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang_cohere.host.architectures import ARCHITECTURES, OUR_IMPLEMENTATIONS, is_ours
from sglang_cohere.host.attaching import require_attached
from sglang_cohere.host.launch.plan import plan_of


def choose_model(stock: Callable[[Any], tuple[type, str]], model_config: Any) -> tuple[type, str]:
    """Answers for a Cohere model, unless the user asked for another implementation.

    Why: SGLang's own Cohere class would serve, and its registry imports every built-in model,
    which takes seconds.
    Remove when: SGLang has an entry-point group for models.
    """
    if not is_ours(model_config.hf_config) or model_config.model_impl not in OUR_IMPLEMENTATIONS:
        return stock(model_config)
    require_attached()
    name = next(name for name in model_config.hf_config.architectures if name in ARCHITECTURES)
    module = f"sglang_cohere.models.{ARCHITECTURES[name]}"
    # SGLang passes a model only transformers' config, so the class brings the plan along.
    fields = {"plan": plan_of(model_config), "__module__": module}
    return type(name, (pkgutil.resolve_name(f"{module}:{name}"),), fields), name
