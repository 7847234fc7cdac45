"""The residual connection around a block."""

import torch
from torch import Tensor

from lockstep_generator.models.blocks.base import BlockContext, Buffer, Workspace
from lockstep_generator.models.projection import Projection


class ResidualConnection:
    """residual += post_norm(block(norm(residual))), where most models have no post-norm."""

    def __init__(self, context: BlockContext, norm: str, post_norm: str | None) -> None:
        self._post_norm = context.read_norm(post_norm) if post_norm else None
        self._norm = context.read_norm(norm)
        self._residual, self._normed = context.residual, context.normed
        self._result = Buffer("before the post-norm", context.hidden_size, torch.float32)
        self.buffers = (self._residual, self._normed, *([self._result] if post_norm else []))

    def read(self, work: Workspace) -> Tensor:
        """The block's input."""
        self._norm.write(work[self._residual], work[self._normed])
        return work[self._normed]

    def add_projection(self, x: Tensor, projection: Projection, work: Workspace) -> None:
        """The block's last matmul. With no post-norm, the addition is fused into it."""
        if self._post_norm is None:
            projection.write(x, work[self._residual], work.adapters, add=True)
        else:
            projection.write(x, work[self._result], work.adapters)
            self._post_norm.add(work[self._result], work[self._residual])
