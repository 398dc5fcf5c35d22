"""Names a block of tokens after everything that decides its keys and values."""

import dataclasses
import hashlib
import importlib.metadata
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.snapshots import snapshot_of
from sglang_cohere.host.cpu.prompt_cache.files import FORMAT_VERSION

BLOCK_TOKENS = 64


class BlockNames:
    """It holds for the weights that the model has when it is made."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._loads = runner.model.loader.loads
        self._model = _digest([_settings(runner), snapshot_of(runner.model)])
        self._adapters: dict[str, str] = {}

    @property
    def is_current(self) -> bool:
        return self._loads == self._runner.model.loader.loads

    def of(self, req: Any, tokens: "array[int]") -> list[str]:
        """One for each whole block. An image's tokens are made from a digest of its pixels."""
        extra_key, adapter = req.extra_key or "", None
        if req.lora_id:
            extra_key, adapter = extra_key.removesuffix(req.lora_id), self._adapter(req.lora_id)
        chain = hashlib.sha256(repr([self._model, adapter, extra_key, req.cache_salt]).encode())
        names = []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            chain.update(tokens[end - BLOCK_TOKENS : end])
            names.append(chain.hexdigest())
        return names

    def _adapter(self, lora_id: str) -> str:
        """SGLang's id changes with each load, or stays when the adapter's file changes."""
        if lora_id not in self._adapters:
            adapter = self._runner.lora_manager.loras[lora_id]
            weights = [layer.weights for layer in adapter.layers]
            tables = [adapter.embedding_layers, adapter.added_tokens_embeddings]
            named = [sorted(tensors.items()) for tensors in (*weights, *tables)]
            self._adapters[lora_id] = _digest([adapter.scaling, named])
        return self._adapters[lora_id]


def _settings(runner: Any) -> str:
    runtime = runner.model.runtime
    layers = [layer for layer in runner.model.modules() if isinstance(layer, RadixAttention)]
    versions = FORMAT_VERSION, importlib.metadata.version("sglang-cohere")
    spec = dataclasses.replace(runtime.stage.spec, context_length=0)
    model = spec, runtime.shard, runtime.packed, runtime.block_form.name
    scales = [(layer.k_scale_float, layer.v_scale_float) for layer in layers]
    # These change the rounding, and a restored prompt must equal one that is read anew.
    is_invariant = get_exec().deterministic.enable_deterministic_inference
    kernels = active_library().instruction_set, is_invariant
    return repr([versions, model, runner.dtype, runner.kv_cache_dtype, scales, kernels])


def _digest(tree: Any) -> str:
    def of_leaf(leaf: Any) -> str:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        content = leaf.detach().reshape(-1).view(torch.uint8).numpy().data
        return f"{leaf.dtype} {leaf.shape} {xxhash.xxh3_128_hexdigest(content)}"

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return hashlib.sha256(repr(list(pool.map(of_leaf, tree_leaves(tree)))).encode()).hexdigest()
