"""The text models: Command R and Aya (Cohere), Command R7B and A (Cohere2), and the MoE ones."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from torch import Tensor, nn

from sglang_cohere.host.model.outputs import captured_layers, is_prompt
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.host.model.served import ServedModel
from sglang_cohere.layers import last_layer
from sglang_cohere.layers.block import can_run_as_one, make_blocks
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.packed.block import PackedBlock
from sglang_cohere.layers.stream import Stream
from sglang_cohere.layers.vocabulary import make_embedding, make_head, table_for_draft
from sglang_cohere.spec import ModelSpec


class CohereModel(nn.Module):
    def __init__(self, spec: ModelSpec, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        self._stage = runtime.stage
        self.embed_tokens = make_embedding(spec, runtime, f"{prefix}.embed_tokens")
        self.layers = make_blocks(spec, runtime, f"{prefix}.layers")
        if runtime.stage.is_last:
            self.norm = Norm(
                spec.norm,
                spec.hidden_size,
                dtype=runtime.exact_dtype,
                triton=runtime.triton,
                packed=bool(runtime.packed),
            )
        self.captured_layers: list[int] = []
        self._split_layer = len(spec.layers) - 1 if runtime.splits_last_layer else None

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: Any = None,
        input_deepstack_embeds: Tensor | None = None,
    ) -> Any:
        """The final states with any captured ones, a half-done last layer, or a stage's result."""
        if self._stage.is_first:
            if input_embeds is None:
                input_embeds = self.embed(input_ids, forward_batch)
            stream = Stream(input_embeds)
        else:
            stream = Stream(pp_proxy_tensors["hidden_states"])
        captured: dict[int, Tensor] = {}
        deep: tuple[Tensor, ...] = ()
        if input_deepstack_embeds is not None:
            deep = input_deepstack_embeds.split(stream.residual.shape[1], dim=1)
        layers = self._stage.layers
        blocks: list[Any] = list(self.layers)[layers.start : layers.stop]
        if not (is_prompt(forward_batch) or self.captured_layers or deep) and can_run_as_one(
            blocks
        ):
            return self._hand_on(PackedBlock.forward_all(blocks, stream, positions), captured)
        for index, block in zip(layers, blocks, strict=True):
            if index == self._split_layer and is_prompt(forward_batch) and not self.captured_layers:
                return last_layer.begin(block, stream, positions, forward_batch)
            stream = block(stream, positions, forward_batch)
            if index < len(deep):
                stream.residual.add_(deep[index])
            if index in self.captured_layers:
                captured[index] = stream.total()
        return self._hand_on(stream, captured)

    def embed(self, input_ids: Tensor, forward_batch: Any) -> Tensor:
        return self.embed_tokens(input_ids)

    def _hand_on(self, stream: Stream, captured: dict[int, Tensor]) -> Any:
        if not self._stage.is_last:
            return PPProxyTensors({"hidden_states": stream.total()})
        _, final = self.norm.of_stream(stream)
        return (final, [captured[index] for index in self.captured_layers]) if captured else final


class CohereForCausalLM(ServedModel):
    body = CohereModel

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config)
        prefix = prefix and f"{prefix}."
        self.model = self.body(self.spec, self.runtime, f"{prefix}model")
        embedding = self.model.embed_tokens
        self.lm_head = make_head(self.spec, self.runtime, f"{prefix}lm_head", embedding)
        self.logits_processor = LogitsProcessor(
            config.get_text_config(), logit_scale=self.spec.logit_scale
        )
        self.pooler = Pooler(PoolingType.LAST, normalize=True)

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
        return self.finish(result, input_ids, forward_batch, get_embedding)

    def finish(
        self, result: Any, input_ids: Tensor, forward_batch: Any, get_embedding: bool
    ) -> Any:
        if not self.runtime.stage.is_last:
            return result
        hidden, captured = result if self.model.captured_layers else (result, None)
        if isinstance(hidden, last_layer.HalfDone):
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
        self.model.captured_layers = captured_layers(self.runtime.stage, layer_ids)

    set_dflash_layers_to_capture = set_eagle3_layers_to_capture


class Cohere2ForCausalLM(CohereForCausalLM):
    """Command R7B and A. The spec says which layers slide and which are rotary."""


class Cohere2MoeForCausalLM(CohereForCausalLM):
    """The MoE model. Its spec says which layers have experts."""
