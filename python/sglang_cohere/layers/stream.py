"""What one block hands to the next."""

from typing import NamedTuple

from torch import Tensor


class Stream(NamedTuple):
    residual: Tensor
    update: Tensor | None = None
    """The block's result. The next norm adds it to the residual, which saves a kernel."""

    def total(self) -> Tensor:
        """The residual plus the update, in a new tensor that no later block will write to."""
        return self.residual.clone() if self.update is None else self.residual + self.update
