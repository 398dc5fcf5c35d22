"""A norm as the kernels take it."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from sglang_cohere.cpu import abi


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    """One row for each run of values that is normalised on its own."""
    eps: float
    subtract_mean: bool

    def apply(self, x: Tensor) -> Tensor:
        """Normalises with PyTorch, in float32."""
        runs = x.float().unflatten(1, tuple(self.weight.shape))
        normalise = functional.layer_norm if self.subtract_mean else functional.rms_norm
        return (normalise(runs, runs.shape[-1:], eps=self.eps) * self.weight).flatten(1)


def describe_norm(norm: Norm | None, runs: int, width: int) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    return abi.Norm(abi.rows_of(norm.weight, runs, width), norm.eps, norm.subtract_mean)
