"""The residual connection around a block."""

from functools import partial

import torch
from torch import Tensor

from lockstep_generator.models.blocks.base import BlockContext, Buffer, Workspace
from lockstep_generator.models.projection import Projection


class ResidualConnection:
    """residual += post_norm(block(norm(residual))), where most models have only the first norm."""

    def __init__(self, context: BlockContext, norm: str | None, post_norm: str | None) -> None:
        self._kernels = context.kernels
        self._post_norm = context.read_norm(post_norm) if post_norm else None
        self._norm = context.read_norm(norm) if norm else None
        self._residual, self._normed = context.residual, context.normed
        self._result = Buffer("before the post-norm", context.hidden_size, torch.float32)
        self.outputs = context.shard.split(context.hidden_size)  # Of the block.
        self.buffers = (self._residual, self._normed, *([self._result] if post_norm else []))

    def read(self, work: Workspace) -> Tensor:
        """The block's input."""
        residual, normed = work[self._residual], work[self._normed]
        if self._norm:
            self._norm.write(residual, normed)
        elif normed.dtype == residual.dtype:
            return residual
        else:
            self._kernels.enqueue(partial(normed.copy_, residual))
        return normed

    def add_projection(self, x: Tensor, projection: Projection, work: Workspace) -> None:
        """The block's last matmul. With no post-norm, the addition is fused into it."""
        out = work[self._result if self._post_norm else self._residual]
        projection.write(x, self.outputs.of(out), work.adapters, add=not self._post_norm)
        self.outputs.gather(out)
        if self._post_norm:
            self._post_norm.add(out, work[self._residual])
