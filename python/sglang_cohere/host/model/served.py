"""What SGLang asks of a model class beside its forward pass."""

from collections.abc import Iterable
from typing import Any, ClassVar

from sglang.srt.runtime_context import get_spec
from torch import Tensor, nn

from sglang_cohere.host import manifest
from sglang_cohere.host.attaching import attach_now
from sglang_cohere.host.launch.plan import LaunchPlan
from sglang_cohere.host.model.banner import announce
from sglang_cohere.host.model.runtime import Runtime, current_runtime, current_window
from sglang_cohere.host.model.weights.calibration import skip_calibration
from sglang_cohere.host.model.weights.loading import WeightLoader
from sglang_cohere.host.model.weights.reading import read_rows
from sglang_cohere.weights.rank_tensors import as_checkpoint_tensors


class ServedModel(nn.Module):
    """A subclass builds `model` and `lm_head` from `spec` and `runtime`."""

    plan: ClassVar[LaunchPlan]
    """`choose_model` sets this, on a subclass for each checkpoint."""
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    bitsandbytes_stacked_params_mapping: ClassVar[dict[str, tuple[str, int]]] = {
        part: (merged, index)
        for merged, parts in packed_modules_mapping.items()
        for index, part in enumerate(parts)
    }
    # Despite the name, SGLang's bitsandbytes loader wants the row-parallel layers here.
    column_parallel_weights_modules = (
        ".o_proj.",
        ".down_proj.",
        ".out_proj.",
        ".fc2.",
        ".linear_2.",
    )

    def __init__(self, config: Any, quant_config: Any) -> None:
        super().__init__()
        self.config = config
        self.quant_config = quant_config
        self.spec = self.plan.spec
        self.runtime = current_runtime(self.plan, quant_config)
        self.start_layer = self.runtime.stage.layers.start
        self.end_layer = self.runtime.stage.layers.stop
        self.loader = WeightLoader(self.runtime)
        attach_now(*_hooks_for(self.runtime))
        announce(type(self), self.runtime)

    def get_attention_sliding_window_size(self) -> int | None:
        return self.sliding_layer_window_size(self.config)

    @classmethod
    def sliding_layer_window_size(cls, _config: Any) -> int | None:
        """The model runner's window, which SGLang also asks for before the model is built."""
        window = current_window(cls.plan.spec)
        return window.runner if window else None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.loader.load(self, weights)

    def load_rank_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes this rank's shares, under SGLang's names for them or the checkpoint's."""
        self.load_weights(as_checkpoint_tensors(weights, self.spec, self.runtime.shard))

    def post_load_weights(self) -> None:
        """SGLang calls this after a loader that fills the parameters itself."""
        skip_calibration(self)
        self.loader.has_loaded = True

    def get_weights_by_name(self, name: str, truncate_size: int = 100, tp_size: int = 1) -> Any:
        return read_rows(self, self.runtime, name, truncate_size).tolist()


def _hooks_for(runtime: Runtime) -> tuple[manifest.Hook, ...]:
    """These hooks wait until a Cohere model is built, so that other models never load them."""
    flags = get_spec()
    wants_chains = flags.speculative_algorithm == "NGRAM" and flags.speculative_eagle_topk == 1
    return (
        *manifest.MODEL,
        *(manifest.LORA if runtime.lora else ()),
        *(manifest.NGRAM_CHAINS if wants_chains else ()),
    )
