"""The fields that GGUF's block formats share. Each function takes [row, block, byte]."""

import torch
from torch import Tensor

from sglang_cohere.cpu.abi import Nibbles
from sglang_cohere.cpu.matrices.checkpoint_matrix import Factor
from sglang_cohere.weights.formats.bits import bit_planes


def half(pairs: Tensor, span: int, negated: bool = False) -> Factor:
    values = pairs.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)
    return Factor(-values if negated else values, span)


def small(values: Tensor, span: int, nibbles: int = Nibbles.NONE) -> Factor:
    return Factor(values.flatten(1).view(torch.int8), span, nibbles)


def planes(data: Tensor, bits: int, run: int) -> Tensor:
    """[row, block, code], where each run of bytes is read one field after another."""
    return bit_planes(data.unflatten(2, (-1, run)), bits).flatten(2)
