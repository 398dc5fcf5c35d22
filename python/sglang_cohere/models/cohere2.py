"""The text models: Command R and Aya (Cohere), Command R7B and A (Cohere2), and the MoE ones."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from torch import Tensor, nn

from sglang_cohere.cpu.memory import release_freed_memory
from sglang_cohere.host.launch.banner import announce
from sglang_cohere.host.launch.config import spec_of
from sglang_cohere.host.model.calibration import calibrating, skip_calibration
from sglang_cohere.host.model.outputs import captured_layers, is_prompt
from sglang_cohere.host.model.runtime import Runtime, current_runtime, current_window
from sglang_cohere.host.model.served import attach_for
from sglang_cohere.host.model.weight_reading import read_rows
from sglang_cohere.host.model.weight_stream import for_runtime, forget_mlx_names, stack_gguf_experts
from sglang_cohere.layers import last_layer
from sglang_cohere.layers.block import make_blocks
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.stream import Stream
from sglang_cohere.layers.vocabulary import make_embedding, make_head, table_for_draft
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.loading import load_checkpoint
from sglang_cohere.weights.rank_tensors import as_checkpoint_tensors


class CohereModel(nn.Module):
    def __init__(self, spec: ModelSpec, runtime: Runtime, quant_config: Any, prefix: str) -> None:
        super().__init__()
        self._stage = runtime.stage
        self.embed_tokens = make_embedding(spec, runtime, quant_config, f"{prefix}.embed_tokens")
        self.layers = make_blocks(spec, runtime, quant_config, f"{prefix}.layers")
        if runtime.stage.is_last:
            self.norm = Norm(
                spec.norm, spec.hidden_size, dtype=runtime.exact_dtype, triton=runtime.triton
            )
        self.captured_layers: list[int] = []
        self._split_layer = len(spec.layers) - 1 if runtime.splits_last_layer else None

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        """The final states with any captured ones, a half-done last layer, or a stage's result."""
        if self._stage.is_first:
            stream = Stream(self.embed_tokens(input_ids) if input_embeds is None else input_embeds)
        else:
            stream = Stream(pp_proxy_tensors["hidden_states"])
        captured = {}
        for index in self._stage.layers:
            if index == self._split_layer and is_prompt(forward_batch) and not self.captured_layers:
                return last_layer.begin(self.layers[index], stream, positions, forward_batch)
            stream = self.layers[index](stream, positions, forward_batch)
            if index in self.captured_layers:
                captured[index] = stream.total()
        if not self._stage.is_last:
            return PPProxyTensors({"hidden_states": stream.total()})
        _, final = self.norm.of_stream(stream)
        return (final, [captured[index] for index in self.captured_layers]) if captured else final


class CohereForCausalLM(nn.Module):
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    bitsandbytes_stacked_params_mapping: ClassVar[dict[str, tuple[str, int]]] = {
        part: (merged, index)
        for merged, parts in packed_modules_mapping.items()
        for index, part in enumerate(parts)
    }
    # By this name SGLang's bitsandbytes loader means the matrices that ranks share by input.
    column_parallel_weights_modules = (
        ".o_proj.",
        ".down_proj.",
        ".out_proj.",
        ".fc2.",
        ".linear_2.",
    )

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__()
        self.config, self.quant_config = config, quant_config
        self.spec = spec = spec_of(config)
        self._runtime = runtime = current_runtime(spec, config)
        attach_for(runtime)
        forget_mlx_names(runtime, quant_config)
        prefix = prefix and f"{prefix}."
        self.start_layer, self.end_layer = runtime.stage.layers.start, runtime.stage.layers.stop
        self.model = CohereModel(spec, runtime, quant_config, f"{prefix}model")
        self.lm_head = make_head(
            spec, runtime, quant_config, f"{prefix}lm_head", self.model.embed_tokens
        )
        self.logits_processor = LogitsProcessor(
            config.get_text_config(), logit_scale=spec.logit_scale
        )
        self.pooler = Pooler(PoolingType.LAST, normalize=True)
        self._has_weights = False
        announce(self, config, spec, runtime)

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: Any = None,
        get_embedding: bool = False,
    ) -> Any:
        result = self.model(input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors)
        if not self._runtime.stage.is_last:
            return result
        hidden, captured = result if self.model.captured_layers else (result, None)
        if hidden.shape[1] != self.spec.hidden_size:
            hidden = last_layer.finish(
                self.model.layers[-1], self.model.norm, hidden, forward_batch
            )
        if get_embedding:
            return self.pooler(hidden, forward_batch)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch, captured)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_embed_and_head(self) -> tuple[Tensor | None, Tensor | None]:
        return table_for_draft(self.model.embed_tokens), table_for_draft(self.lm_head)

    def set_eagle3_layers_to_capture(self, layer_ids: Sequence[int] | None = None) -> None:
        self.model.captured_layers = captured_layers(self._runtime.stage, layer_ids)

    def get_attention_sliding_window_size(self) -> int | None:
        return self.sliding_layer_window_size(self.config)

    @staticmethod
    def sliding_layer_window_size(config: Any) -> int | None:
        """The same number, for when SGLang needs it before the model is built."""
        window = current_window(spec_of(config))
        return window.runner if window else None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        runtime, is_first = self._runtime, not self._has_weights
        stream = for_runtime(weights, self.spec, runtime)
        if runtime.packed and runtime.packed.calibrated and is_first:
            stream = calibrating(stream, self.model, self.lm_head, runtime)
        # A running server may be sent new weights a few at a time.
        load_checkpoint(self, self.spec, stream, whole=is_first, reader=runtime.reader)
        stack_gguf_experts(self)
        self._has_weights = True
        release_freed_memory()

    def load_rank_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes this rank's shares, under SGLang's names for them or the checkpoint's."""
        self.load_weights(as_checkpoint_tensors(weights, self.spec, self._runtime.shard))

    def post_load_weights(self) -> None:
        """SGLang calls this after a loader that fills the parameters itself."""
        skip_calibration(self)
        self._has_weights = True

    def get_weights_by_name(self, name: str, truncate_size: int = 100, tp_size: int = 1) -> Any:
        return read_rows(self, self._runtime, name, truncate_size).tolist()


class Cohere2ForCausalLM(CohereForCausalLM):
    """The generations differ only in what the spec says of each layer."""


class Cohere2MoeForCausalLM(CohereForCausalLM):
    """The MoE model. Its spec says which layers have experts."""
