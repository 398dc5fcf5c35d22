"""Runs a draft model on keys and values of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import get_model
from sglang.srt.runtime_context import get_model as get_model_flags
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from sglang_cohere.cpu.attention import CurrentBatch, PagedBatch, bind_attention
from sglang_cohere.cpu.calls import Step
from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.memory import huge_zeros, release_pages
from sglang_cohere.host.cpu.drafting.flags import draft_config
from sglang_cohere.host.cpu.drafting.lanes import Feed
from sglang_cohere.host.model.stages import gather_columns

# A lane that is far behind catches up in pieces, which bounds the activations.
_CHUNK_TOKENS = 256


class DraftRunner:
    """It also stands in for the batch and the attention backend that the blocks ask."""

    forward_mode = ForwardMode.TARGET_VERIFY

    def __init__(self, server_args: Any, target: Any, lanes: int, capacity: int) -> None:
        config = draft_config(server_args, get_spec())
        loading = LoadConfig(
            load_format=get_spec().speculative_draft_load_format or get_model_flags().load_format,
            download_dir=get_model_flags().download_dir,
        )
        model = get_model(
            model_config=config, load_config=loading, device_config=DeviceConfig("cpu")
        )
        self._model = model
        self.spec = spec = model.spec
        self.capacity = min(capacity, spec.context_length)
        tables = target if spec.is_eagle_head else model
        # LoRA wraps a layer, and a draft takes the plain one.
        self._embedding, self._head = (
            getattr(layer, "base_layer", layer)
            for layer in (tables.model.embed_tokens, tables.lm_head)
        )
        width = len(model.runtime.shard.kv_heads) * spec.head_dim
        shape = (lanes * self.capacity, len(spec.layers), 2, width)
        self._cache = huge_zeros(shape, config.dtype)
        self._batches = {layer.window or -1: CurrentBatch() for layer in spec.layers}

    def run(self, feeds: Sequence[Feed], states: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """The logits and the final state after each feed. An EAGLE head takes a state per token."""
        last_feeds = []
        last_states = []
        for index, (lane, start, tokens) in enumerate(feeds):
            for first in range(0, len(tokens), _CHUNK_TOKENS):
                piece = slice(first, first + _CHUNK_TOKENS)
                feed = Feed(lane, start + first, tokens[piece])
                own_states = [states[index][piece]] if states else []
                if piece.stop < len(tokens):
                    self._final_states([feed], own_states)
            last_feeds.append(feed)
            last_states += own_states
        final = self._final_states(last_feeds, last_states)
        logits = gather_columns(self._head.quant_method.apply(self._head, final))
        return logits[:, : self.spec.vocab_size] * self.spec.logit_scale, final

    def release_cache(self) -> None:
        release_pages(self._cache)

    def bind(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, out: Tensor) -> Step:
        """One layer's attention."""
        keys, values = self._cache[:, layer.layer_id].unbind(1)
        batch = self._batches[layer.sliding_window_size]
        return bind_attention(
            active_library(), batch, q, (k, v), (keys, values), layer.head_dim, layer.scaling, out
        )

    @torch.no_grad()
    def _final_states(self, feeds: Sequence[Feed], states: Sequence[Tensor]) -> Tensor:
        for window, current in self._batches.items():
            current.set(self._locate(feeds, window if window > 0 else None))
        x = self._embedding(torch.tensor([token for feed in feeds for token in feed.tokens]))
        if states:
            x = self._model.model.fuse(x, torch.cat(list(states)))
        positions = [feed.start + index for feed in feeds for index in range(len(feed.tokens))]
        with forward_context(ForwardContext(attn_backend=self)):
            final = self._model.model(None, torch.tensor(positions), self, x)
        return final[torch.tensor([len(feed.tokens) for feed in feeds]).cumsum(0) - 1]

    def _locate(self, feeds: Sequence[Feed], window: int | None) -> PagedBatch:
        starts = [0 if window is None else max(feed.start - window, 0) for feed in feeds]
        slots = [
            feed.lane.index * self.capacity + torch.arange(start, feed.start + len(feed.tokens))
            for feed, start in zip(feeds, starts, strict=True)
        ]
        queries = [len(feed.tokens) for feed in feeds]
        keys = list(map(len, slots))
        return PagedBatch.ending_in_new(torch.cat(slots), keys, queries, starts, window)
