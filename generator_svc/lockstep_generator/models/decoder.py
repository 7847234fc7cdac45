"""Chains a model's blocks. It knows no family, and no kind of mixer or feed-forward block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels, Rows, Slots
from lockstep_generator.models.blocks.base import (
    BlockContext,
    FeedForward,
    Mixer,
    StateContext,
    Workspace,
)
from lockstep_generator.models.blocks.embedding import Embedding
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.identity import vectors_hashed_first
from lockstep_generator.models.rotary import rotary_table
from lockstep_generator.models.weights import WeightReader, first_stored


class _Layer(NamedTuple):
    mixer: Mixer[Any]
    feed_forward: FeedForward

    def finish(self, work: Workspace) -> None:
        """All that follows the mixing, which treats each row by itself."""
        self.mixer.finish(work)
        self.feed_forward.forward(work)


class Decoder:
    """A model's weights on a device. `allocate` gives it the memory to run in."""

    def __init__(self, kernels: Kernels, config: ModelConfig, checkpoint: Checkpoint) -> None:
        self.kernels, self.config, self.dtype = kernels, config, checkpoint.dtype
        weights = WeightReader(kernels, checkpoint, _root(config, checkpoint))
        context = BlockContext(kernels, weights, self.dtype, config.hidden_size, config.norm)
        self._embedding = Embedding(
            config.embedding, context, config.vocab_size, config.context_length
        )
        self._layers = [self._load_layer(index, context) for index in range(len(config.layers))]
        self._final_norm = context.read_norm(config.layout.final_norm)
        self._residual, self._normed = context.residual, context.normed
        self.encodings = frozenset(weights.encodings)  # Of its quantized matrices.

    def allocate(self, *, pages: int, max_rows: int, max_length: int) -> "Instance":
        tables = [rotary_table(each, max_length) for each in self.config.rotary_frequencies]
        context = StateContext(pages, [table.to(self.kernels.device) for table in tables])
        return Instance(
            self,
            [layer.mixer.new_state(context) for layer in self._layers],
            self._new_workspace(max_rows),
            self._new_workspace(min(max_rows, self.kernels.logit_rows)),
        )

    def forward(self, states: Sequence[Any], slots: Slots, rows: Rows, work: Workspace) -> None:
        """Add these rows to every mixer's state.

        The rest of the last layer changes no state, so `logits` runs it, for its own rows alone.
        """
        self._embedding.embed(slots, rows, work[self._residual])
        for layer, state in zip(self._layers, states, strict=True):
            layer.mixer.mix(state, slots, rows, work)
            if layer is not self._layers[-1]:
                layer.finish(work)

    def logits(self, passed: Workspace, picks: Tensor, work: Workspace, out: Tensor) -> None:
        """The logits of some rows of the forward pass that used `passed`, which is left intact."""
        last = self._layers[-1]
        for buffer in (self._residual, last.mixer.mixed):
            self.kernels.pick(passed[buffer], picks, work[buffer])
        last.finish(work)
        self._final_norm.write(work[self._residual], work[self._normed])
        self._embedding.logits(work[self._normed], out)

    def _load_layer(self, index: int, model: BlockContext) -> _Layer:
        layer, layout = self.config.layers[index], self.config.layout
        weights = model.weights.within(f"{layout.layers}.{index}.", layout.transposed)
        for key, width in vectors_hashed_first(layer, self.config.hidden_size):
            weights.read_ahead(key, width)
        context = replace(model, weights=weights, layer_index=index)
        return _Layer(layer.mixer.load(context), layer.feed_forward.load(context))

    def _new_workspace(self, rows: int) -> Workspace:
        """One tensor for each distinct buffer, so that more layers take no more memory."""
        buffers = [it for layer in self._layers for block in layer for it in block.buffers]
        return {
            buffer: self.kernels.new_activations(rows, buffer.width, buffer.dtype)
            for buffer in dict.fromkeys([self._residual, self._normed, *buffers])
        }


class Instance:
    """A decoder with a KV cache and buffers of its own. Several may share one decoder's weights."""

    def __init__(
        self, decoder: Decoder, states: Sequence[Any], work: Workspace, picked_work: Workspace
    ) -> None:
        self._decoder, self._states = decoder, states
        self._work, self._picked_work = work, picked_work

    def forward(self, slots: Slots, rows: Rows) -> None:
        self._decoder.forward(self._states, slots, rows, _first(self._work, len(rows)))

    def logits(self, picks: Tensor, out: Tensor) -> None:
        """For up to `logit_rows` rows of the last forward pass."""
        self._decoder.logits(self._work, picks, _first(self._picked_work, len(picks)), out)


def cache_bytes_a_token(kernels: Kernels, config: ModelConfig, dtype: torch.dtype) -> int:
    return sum(layer.mixer.cache_bytes_a_token(kernels, dtype) for layer in config.layers)


def _root(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """The prefix that this checkpoint uses."""
    probe = f"{config.layout.layers}.0.{config.layers[0].mixer.norm}.weight"
    keys = [root + probe for root in config.layout.roots]
    return first_stored(checkpoint, keys).removesuffix(probe)


def _first(work: Workspace, rows: int) -> Workspace:
    return {buffer: tensor[:rows] for buffer, tensor in work.items()}
