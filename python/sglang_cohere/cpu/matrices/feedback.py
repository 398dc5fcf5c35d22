"""Plans how later weights make up for the rounding of earlier ones, as in GPTQ.

An error e in a row of weights costs e'He, where H is the second moment of the inputs. A short
sample cannot estimate all of H, and factoring it would take minutes for each layer. So H is taken
as a few directions U, and an even rest d in each group: H = UU' + diag(d).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_cohere.cpu import abi

# Each direction costs as much as two tokens of a prompt in float32, and later ones gain little.
_MAX_RANK = 64
_TOKENS_PER_DIRECTION = 16
_INPUTS_PER_DIRECTION = 8
# kTileRows in csrc/feedback.h divides this.
_RANK_STEP = 8
# Other text has more outside the sample's directions than the sample itself has.
_REST_MARGIN = 1.3
_MIN_REST = 0.05
# A matrix keeps its directions for later updates, and a rough direction does as well.
_KEPT_DTYPE = torch.float8_e4m3fn
_MAX_KEPT = torch.finfo(_KEPT_DTYPE).max


class InputShape(NamedTuple):
    directions: Tensor
    """[input, direction], each as long as the inputs are along it."""
    rests: Tensor
    """For each group, what remains for one of its inputs."""

    @classmethod
    def of(cls, sample: Tensor, group: int) -> "InputShape | None":
        """None if the [token, input] sample is too small to show any direction."""
        tokens, inputs = sample.shape
        rank = min(_MAX_RANK, tokens // _TOKENS_PER_DIRECTION, inputs // _INPUTS_PER_DIRECTION)
        rank -= rank % _RANK_STEP
        if not rank or not sample.any():
            return None
        sample = sample / sample.norm() * inputs**0.5
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            _, sizes, axes = torch.svd_lowrank(sample, rank + _RANK_STEP, niter=2)
        directions = (
            (axes * sizes)[:, :rank].clamp(-_MAX_KEPT, _MAX_KEPT).to(_KEPT_DTYPE).contiguous()
        )
        whole = sample.square().sum(0).view(-1, group).mean(1)
        taken = directions.float().square().sum(1).view(-1, group).mean(1)
        rests = _REST_MARGIN * (whole - taken).clamp(min=0) + _MIN_REST * whole
        return cls(directions, rests.clamp(min=1e-4))


class Feedback:
    """The factors that csrc/feedback.h applies.

    Let s be the error so far along U. If the groups after g could be set exactly, what s costs
    after g is s'Ps, with P the inverse of I + sum(U'U / d) over those groups. Group g's own error
    then counts by A = dI + UPU', and is best at -inverse(A) UPs.
    """

    def __init__(self, shape: InputShape) -> None:
        rests = shape.rests.double()[:, None, None]
        directions = shape.directions.double().unflatten(0, (len(rests), -1))
        _, group, rank = directions.shape
        reach = directions.mT @ directions / rests
        later = (reach.flip(0).cumsum(0).flip(0) - reach) + torch.eye(rank, dtype=torch.float64)
        weighted = torch.cholesky_solve(directions.mT, torch.linalg.cholesky(later)).mT
        own = weighted @ directions.mT + rests * torch.eye(group, dtype=torch.float64)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(own))
        lower = torch.linalg.cholesky(inverse)
        carries = lower / lower.diagonal(dim1=1, dim2=2)[:, None]
        factors = (directions, -(inverse @ weighted).mT, carries)
        self._factors = [factor.float().contiguous() for factor in factors]
        self.described = abi.Feedback(rank, *(factor.data_ptr() for factor in self._factors))
