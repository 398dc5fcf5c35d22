"""The embedding and the head."""

from typing import Any

import torch
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.layers.packed.vocabulary import PackedVocabulary
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.names import EMBEDDING


def make_embedding(spec: ModelSpec, runtime: Runtime, prefix: str) -> Any:
    if not runtime.stage.holds(EMBEDDING):
        return PPMissingLayer()
    if spec.is_eagle_head:
        return _without_table(VocabParallelEmbedding, spec, prefix)
    is_head = spec.tied_head and runtime.stage.is_last
    method = PackedVocabulary(runtime.packed, is_head) if runtime.packed else None
    # GGUF is the only one of SGLang's quantisation methods that has an embedding.
    if runtime.quant_config and runtime.quant_config.get_name() == "gguf":
        method = runtime.quant_config_for(prefix)
    return VocabParallelEmbedding(
        spec.vocab_size, spec.hidden_size, quant_config=method, prefix=prefix
    )


def make_head(spec: ModelSpec, runtime: Runtime, prefix: str, embedding: Any) -> Any:
    if not runtime.stage.is_last:
        return PPMissingLayer()
    if spec.is_eagle_head:
        return _without_table(ParallelLMHead, spec, prefix)
    # For LoRA, SGLang would part a tied head from its embedding, and lose the packing.
    if spec.tied_head and not (runtime.packed and runtime.lora):
        return embedding
    if runtime.packed:
        shared = embedding.matrix if spec.tied_head else None
        method = PackedVocabulary(runtime.packed, is_head=True, shared=shared)
    else:
        method = runtime.quant_config_for(prefix)
    return ParallelLMHead(spec.vocab_size, spec.hidden_size, quant_config=method, prefix=prefix)


def _without_table(kind: Any, spec: ModelSpec, prefix: str) -> Any:
    """A layer that will be given another model's table."""
    with torch.device("meta"):
        layer = kind(spec.vocab_size, spec.hidden_size, prefix=prefix)
    layer.weight = None
    return layer


def table_for_draft(layer: Any) -> Any:
    """The weight that an EAGLE draft shares. None on a stage that lacks it."""
    if hasattr(layer, "qweight"):
        raise ValueError(
            "An EAGLE draft shares the embedding and the head, which this checkpoint quantises. "
            "Use one that keeps them in 16 bits, or --speculative-algorithm NGRAM."
        )
    return getattr(layer, "weight", None)
