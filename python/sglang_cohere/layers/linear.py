"""How we build SGLang's linear layers."""

from typing import Any

from sglang_cohere.host.model.runtime import Runtime


def linear_options(
    runtime: Runtime, prefix: str, name: str, stored_as: str | None = None
) -> dict[str, Any]:
    """A merged layer is quantised as the checkpoint's `stored_as`, one of its parts, is."""
    method = runtime.quant_config_for(f"{prefix}.{stored_as or name}")
    return {"bias": False, "quant_config": method, "prefix": f"{prefix}.{name}"}
