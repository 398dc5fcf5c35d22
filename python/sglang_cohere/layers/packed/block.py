"""The parallel block as two matrix products, on our CPU kernels.

[q | k | v | swiglu(gate, up)] = norm(x) @ joined_in
x += [attention(q, k, v) | swiglu] @ joined_out

In an MoE layer the MLP is the shared experts, if any, and the routed ones add to x in between.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from sglang_cohere.cpu.abi import Epilogue
from sglang_cohere.cpu.attention import attend_without_cache
from sglang_cohere.cpu.calls import Step, in_sequence
from sglang_cohere.cpu.experts import PackedExperts
from sglang_cohere.cpu.heads import bind_heads
from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.quantiser import QuantisingMatrix
from sglang_cohere.cpu.matrices.separate import SeparateMatrices
from sglang_cohere.host.model.outputs import rows_of_tails, wanted_tails
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.attention import AttentionCore
from sglang_cohere.layers.norm import Norm
from sglang_cohere.layers.packed.kv_scales import accept_kv_scales
from sglang_cohere.layers.packed.workspace import Activations, shared_workspace
from sglang_cohere.layers.stream import Stream
from sglang_cohere.spec import ModelSpec


class PackedBlock(nn.Module):
    """Computes what `Block` does, with the residual in float32 and updated in place."""

    skips_unread_tokens = True

    def __init__(self, spec: ModelSpec, index: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        workspace = shared_workspace(runtime)
        storage = workspace.storage
        self._shard = runtime.shard
        self._head_dim = spec.head_dim
        self._axes = spec.rotary_axes
        self._workspace = workspace
        self._is_last = index == len(spec.layers) - 1
        self._window = spec.layers[index].window
        self._library = active_library()
        self._calls: dict[int, tuple[Activations, Step]] = {}
        self.input_layernorm = Norm(spec.norm, spec.hidden_size, dtype=runtime.exact_dtype)
        self.self_attn = AttentionCore(spec, index, runtime, f"{prefix}.self_attn")
        accept_kv_scales(self.self_attn.attn, self._calls.clear)

        self._mlp_width = len(self._shard.share(spec.mlp_width(index)))
        self._experts = spec.experts_in(index)
        self.mlp: Any = nn.Module()
        if self._experts:
            held = self._shard.experts(self._experts.count)
            columns = self._shard.expert_columns(spec.intermediate_size)
            self.mlp = PackedExperts(
                self._experts, storage, spec.hidden_size, held, columns, self._calls.clear
            )

        parts = {
            "q": Part(self.self_attn.query_width),
            "k": Part(self.self_attn.key_width),
            "v": Part(self.self_attn.key_width),
            **(self._mlp_parts() if self._mlp_width else {}),
        }
        self._all_parts = tuple(parts)
        self.joined_in = storage.matrix(spec.hidden_size, parts)
        # Only one rank brings the residual to the all-reduce.
        epilogue = Epilogue.ADD if self._shard.rank == 0 or self._experts else Epilogue.STORE
        inputs = workspace.mlp_start + self._mlp_width if self._mlp_width else parts["q"].outputs
        self.joined_out = storage.matrix(inputs, {"x": Part(spec.hidden_size, epilogue)})
        for matrix in (self.joined_in, self.joined_out):
            matrix.weight.weight_loader = self._load  # type: ignore[attr-defined]
            matrix.weight.weight_reader = self._read  # type: ignore[attr-defined]

    def forward(self, stream: Stream, positions: Tensor, batch: Any) -> Stream:
        work = self._workspace.holding(stream.residual, positions)
        if self._is_last and self.skips_unread_tokens and (tails := wanted_tails(batch)):
            return Stream(self._forward_tails(work, batch, tails))
        self.bind(work)()
        return Stream(work.x)

    def bind(self, work: Activations) -> Step:
        """The whole block on these activations. Decode repeats it step after step."""
        kept = self._calls.get(work.size_class)
        if kept is None or kept[0] is not work:
            # The layer's own `forward` only prepares for CUDA graphs before it asks the backend.
            attend = get_attn_backend().bind(
                work.q, work.k, work.v, self.self_attn.attn, work.attended
            )
            steps = self._projection(work, self._all_parts), attend, self._update(work)
            kept = self._calls[work.size_class] = work, in_sequence(steps)
        return kept[1]

    @staticmethod
    def forward_all(blocks: Sequence["PackedBlock"], stream: Stream, positions: Tensor) -> Stream:
        """Crosses from Python once for all of the blocks, unless LoRA or other ranks take part."""
        work = blocks[0]._workspace.holding(stream.residual, positions)
        in_sequence([block.bind(work) for block in blocks])()
        return Stream(work.x)

    def calibrate(self, x: Tensor) -> Tensor:
        """Runs one prompt with no KV pool, and balances each matrix on the way."""
        work = self._workspace.holding(x, torch.arange(len(x)))
        normed = self.input_layernorm(work.x)
        cast(QuantisingMatrix | SeparateMatrices, self.joined_in).balance(normed)
        if self._experts:
            self.mlp.balance(normed)
        self._projection(work, self._all_parts)()
        attend_without_cache(
            self._library, work.q, (work.k, work.v), self._head_dim, self._window, work.attended
        )
        cast(QuantisingMatrix | SeparateMatrices, self.joined_out).balance(
            work.for_mlp(self._mlp_width).joined
        )
        self._update(work)()
        self._workspace.release()  # The passage is longer than a prompt's chunks.
        return work.x

    def _forward_tails(self, whole: Activations, batch: Any, tails: list[int]) -> Tensor:
        """Later tokens need every token's key and value, but only the tails' results are read."""
        rows = rows_of_tails(batch, tails)
        kept = self._workspace.views(len(rows))
        kept = kept._replace(x=whole.x[rows], positions=whole.positions[rows])
        self._projection(whole, ("k", "v"))()
        self._projection(kept, ("q", "mlp") if self._mlp_width else ("q",))()
        self.self_attn.attn(kept.q, whole.k, whole.v, batch, out=kept.attended, tails=tails)
        self._update(kept)()
        return whole.x.index_copy_(0, rows, kept.x)

    def _mlp_parts(self) -> dict[str, Part]:
        return {"mlp": Part(self._mlp_width, Epilogue.SWIGLU)}

    def _first_product(self, work: Activations, parts: tuple[str, ...]) -> Step:
        into = {name: getattr(work, name) for name in parts}
        return self.joined_in.bind(work.x, into, self.input_layernorm.for_kernels())

    def _second_product(self, work: Activations) -> Step:
        return self.joined_out.bind(work.joined, {"x": work.x})

    def _projection(self, work: Activations, parts: tuple[str, ...]) -> Step:
        multiply = self._first_product(work.for_mlp(self._mlp_width), parts)
        core = self.self_attn
        if not core.rotary_emb and not core.q_norm:
            return multiply
        heads = [
            (getattr(work, name), norm.for_kernels() if norm else None)
            for name, norm in (("q", core.q_norm), ("k", core.k_norm))
            if name in parts
        ]
        table = core.rotary_emb.cos_sin_cache if core.rotary_emb else None
        prepare = bind_heads(
            self._library, heads, self._head_dim, table, work.positions, self._axes
        )
        return in_sequence([multiply, prepare])

    def _update(self, work: Activations) -> Step:
        work = work.for_mlp(self._mlp_width)
        steps: list[Step] = []
        if self._experts:
            norm = self.input_layernorm.for_kernels()
            steps.append(self.mlp.bind(work.x, norm, self._shard.rank == 0, work.mlp))
        steps.append(self._second_product(work))
        if self._shard.ranks > 1:
            steps.append(lambda: work.x.copy_(tensor_model_parallel_all_reduce(work.x)))
        return in_sequence(steps)

    def _load(self, _: nn.Parameter, weight: Any, source: str) -> None:
        """Packs this rank's share straight from the checkpoint, so no unpacked copy is made."""
        mine = self._shard.cut(weight, source, self._head_dim)
        self._calls.clear()
        if source in self._all_parts:
            self.joined_in.write(mine, source)
        elif source in ("gate", "up"):
            self.joined_in.write(mine, "mlp", half=int(source == "up"))
        else:
            first_input = self._workspace.mlp_start if source == "down" else 0
            self.joined_out.write(mine, "x", first_input=first_input)

    def _read(self, count: int, source: str) -> Tensor:
        if source in self._all_parts:
            return self.joined_in.read_part(source, count)
        if source in ("gate", "up"):
            return self.joined_in.read_part("mlp", count, half=int(source == "up"))
        inputs = range(self.self_attn.query_width)
        if source == "down":
            inputs = range(self._workspace.mlp_start, self._workspace.mlp_start + self._mlp_width)
        return self.joined_out.read_part("x", count, inputs=inputs)
