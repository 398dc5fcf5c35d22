"""What a launch has decided about one Cohere checkpoint, before any weight is read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sglang_cohere.host.attaching import require_attached
from sglang_cohere.host.launch.quiet import hide_misleading_lines
from sglang_cohere.spec import ModelSpec

if TYPE_CHECKING:
    from sglang_cohere.weights.formats.reader import Reader
    from sglang_cohere.weights.shards import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class LaunchPlan:
    spec: ModelSpec
    stated_context_length: int
    """The length in config.json, which --context-length may have lifted in `spec`."""
    is_draft: bool
    rounding: str | None
    """int8, int5 or int4, if our CPU kernels round the weights while they load."""
    stored_quantization: Mapping[str, Any] | None
    """The checkpoint's own settings, if it is quantised."""
    plain_modules: frozenset[str]
    """The modules that the checkpoint leaves unquantised, whatever those settings say."""

    @property
    def reader(self) -> "Reader | None":
        from sglang_cohere.weights.formats.choice import reader_for

        return reader_for(self.stored_quantization) if self.stored_quantization else None

    def __reduce__(self) -> tuple[Callable[..., "LaunchPlan"], tuple[Any, ...]]:
        return _arrive, tuple(vars(self).values())


def plan_of(model_config: Any) -> LaunchPlan | None:
    """The plan that goes with SGLang's ModelConfig. A model that is not Cohere's has none."""
    return getattr(model_config, "cohere_plan", None)


def plan_for_flags(server_args: Any) -> LaunchPlan | None:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return plan_of(model_config_of(server_args))


def stages_of(spec: ModelSpec, count: int) -> tuple["Stage", ...]:
    """The layers that SGLang gives to each stage of a pipeline."""
    from sglang.srt.distributed import get_pp_indices

    from sglang_cohere.weights.shards import Stage

    layers = len(spec.layers)
    return tuple(Stage(spec, range(*get_pp_indices(layers, i, count))) for i in range(count))


def _arrive(*fields: Any) -> LaunchPlan:
    """A plan travels with the flags. Ray's actors and the offline benchmarks load no plugins."""
    from sglang.srt.plugins import load_plugins

    hide_misleading_lines()
    load_plugins()
    require_attached()
    return LaunchPlan(*fields)
