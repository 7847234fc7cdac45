"""The transformer, written once against the kernel interface."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels, KVCache, Matrix, Rows, Slots
from lockstep_generator.models.checkpoint import Checkpoint
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.rotary import rotary_table
from lockstep_generator.models.weights import Layer, Norm, WeightReader


@dataclass(frozen=True)
class Workspace:
    """The activations that every layer reuses, each [rows, its width]."""

    residual: Tensor
    branch: Tensor  # A block's result on its way to a post-norm. Of no width without those.
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor

    def first(self, rows: int) -> "Workspace":
        return Workspace(*(buffer[:rows] for buffer in vars(self).values()))


class Decoder:
    def __init__(
        self, kernels: Kernels, config: ModelConfig, checkpoint: Checkpoint, rounded: bool = False
    ) -> None:
        self.kernels, self.config, self.dtype = kernels, config, checkpoint.dtype
        reader = WeightReader(kernels, config, checkpoint, rounded)
        self._embedding, self._head = reader.tables()
        self._positions = reader.positions()
        self._layers = [reader.layer(index) for index in range(config.layers)]
        self._final_norm = reader.norm(config.layout.final_norm)
        self._attention = [config.attention(index) for index in range(config.layers)]

    def allocate(self, *, pages: int, max_rows: int, max_length: int) -> "Instance":
        return Instance(self, pages, max_rows, max_length)

    def new_workspace(self, rows: int) -> Workspace:
        c, new = self.config, self.kernels.new_activations
        qkv, attended = (c.heads + 2 * c.kv_heads) * c.head_dim, c.heads * c.head_dim
        return Workspace(
            residual=new(rows, c.hidden_size, torch.float32),
            branch=new(rows, c.hidden_size if c.layout.post_norms else 0, torch.float32),
            normed=new(rows, c.hidden_size, self.dtype),
            qkv=new(rows, qkv, self.dtype),
            attended=new(rows, attended, self.dtype),
            gated=new(rows, c.intermediate_size, self.dtype),
        )

    def new_rotary(self, length: int) -> list[Tensor]:
        """Each layer's rotary table. Layers that turn alike share one."""
        kinds = [layer.frequencies for layer in self._attention]
        tables = {kind: rotary_table(kind, length).to(self.kernels.device) for kind in set(kinds)}
        return [tables[kind] for kind in kinds]

    def forward(
        self,
        slots: Slots,
        rows: Rows,
        caches: Sequence[KVCache],
        rotary: Sequence[Tensor],
        work: Workspace,
    ) -> None:
        """Fill the caches at these rows.

        What follows the last attention feeds no cache, so `logits` does it, for its own rows alone.
        """
        kernels, scale = self.kernels, self.config.embedding_scale
        kernels.embed(self._embedding, slots, rows, work.residual, scale, self._positions)
        for layer, how, cache, angles in zip(
            self._layers, self._attention, caches, rotary, strict=True
        ):
            self._norm(work.residual, layer.attention_norm, work.normed)
            kernels.linear(work.normed, layer.qkv, work.qkv)
            options = how.window, how.scale, layer.head_norms
            kernels.attention(work.qkv, angles, cache, slots, rows, work.attended, *options)
            if layer is not self._layers[-1]:
                self._finish(layer, work)

    def logits(self, passed: Workspace, picks: Tensor, work: Workspace, out: Tensor) -> None:
        """The logits of some rows of the forward pass that used `passed`, which is left intact."""
        self.kernels.pick(passed.residual, picks, work.residual)
        self.kernels.pick(passed.attended, picks, work.attended)
        self._finish(self._layers[-1], work)
        self._norm(work.residual, self._final_norm, work.normed)
        self.kernels.linear(work.normed, self._head, out)

    def _finish(self, layer: Layer, work: Workspace) -> None:
        """The part of a layer after its attention."""
        self._add(work.attended, layer.attention_out, layer.after_attention, work)
        self._norm(work.residual, layer.mlp_norm, work.normed)
        self.kernels.linear(work.normed, layer.gate_up, work.gated)
        self._add(work.gated, layer.down, layer.after_mlp, work)

    def _norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        if norm.bias is None:
            self.kernels.rms_norm(x, norm.weight, self.config.norm_epsilon, out)
        else:
            self.kernels.layer_norm(x, norm.weight, norm.bias, self.config.norm_epsilon, out)

    def _add(self, x: Tensor, matrix: Matrix, post_norm: Norm | None, work: Workspace) -> None:
        """End a block: project, and add to the residual."""
        kernels, epsilon = self.kernels, self.config.norm_epsilon
        if post_norm is None:
            kernels.linear(x, matrix, work.residual, add=True)
        else:
            kernels.linear(x, matrix, work.branch)
            kernels.rms_norm(work.branch, post_norm.weight, epsilon, work.residual, add=True)


class Instance:
    """A decoder with a KV cache and buffers of its own. Several may share one decoder's weights."""

    def __init__(self, decoder: Decoder, pages: int, max_rows: int, max_length: int) -> None:
        kernels, config = decoder.kernels, decoder.config
        dtype = kernels.cache_dtype(decoder.dtype)
        self._decoder, self._rotary = decoder, decoder.new_rotary(max_length)
        self._caches = [
            kernels.new_cache(pages, config.kv_heads, config.head_dim, dtype)
            for _ in range(config.layers)
        ]
        self._work = decoder.new_workspace(max_rows)
        self._picked_work = decoder.new_workspace(min(max_rows, kernels.logit_rows))

    def forward(self, slots: Slots, rows: Rows) -> None:
        self._decoder.forward(slots, rows, self._caches, self._rotary, self._work.first(len(rows)))

    def logits(self, picks: Tensor, out: Tensor) -> None:
        """For up to `logit_rows` rows of the last forward pass."""
        self._decoder.logits(self._work, picks, self._picked_work.first(len(picks)), out)


def cache_bytes_a_token(kernels: Kernels, config: ModelConfig, dtype: torch.dtype) -> int:
    return (
        2 * config.layers * config.kv_heads * config.head_dim * kernels.cache_dtype(dtype).itemsize
    )
