"""Chains a model's blocks. It knows no family, and no kind of mixer or feed-forward block."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Kernels, Rows, Slots
from lockstep_generator.kernels.lora import NO_ADAPTERS, LoraLimits
from lockstep_generator.models.adapters.store import AdapterStore
from lockstep_generator.models.adapters.targets import Targets
from lockstep_generator.models.blocks.base import (
    BlockContext,
    Buffer,
    FeedForward,
    Mixer,
    StateContext,
    Workspace,
)
from lockstep_generator.models.blocks.embedding import Embedding
from lockstep_generator.models.blocks.norm import Norm
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.identity import vectors_hashed_first
from lockstep_generator.models.residency import Destination, DryRun, Resident
from lockstep_generator.models.rotary import rotary_table
from lockstep_generator.models.shard import WHOLE, Shard
from lockstep_generator.models.weights import WeightReader, first_stored

# Called with a layer's output: the float32 residual [rows, hidden], which the next layer
# overwrites. A pass that has one cannot be captured.
Tap: TypeAlias = Callable[[Tensor], None]


class _Layer(NamedTuple):
    mixer: Mixer[Any]
    feed_forward: FeedForward
    parallel: bool

    def finish(self, work: Workspace) -> None:
        """All that follows the mixing, which treats each row by itself."""
        x = self.feed_forward.read(work) if self.parallel else None
        self.mixer.finish(work)
        self.feed_forward.finish(self.feed_forward.read(work) if x is None else x, work)


class _Blocks(NamedTuple):
    context: BlockContext
    embedding: Embedding
    layers: list[_Layer]
    final_norm: Norm


class Decoder:
    """A model's weights on a device. `allocate` gives it the memory to run in."""

    def __init__(
        self,
        kernels: Kernels,
        config: ModelConfig,
        checkpoint: Checkpoint,
        lora: LoraLimits = NO_ADAPTERS,
        shard: Shard = WHOLE,
    ) -> None:
        self.shard, self.routed = (
            shard,
            Buffer("routed", math.prod(config.routing_shape), torch.int32),
        )
        self.kernels, self.config, self.dtype = kernels, config, checkpoint.dtype
        self._resident, self._targets = Resident(kernels), Targets(kernels, lora, self.dtype)
        context, self._embedding, self._layers, self._final_norm = self._read(
            checkpoint, self._resident, self._targets
        )
        self._residual, self._normed = context.residual, context.normed
        self.adapters = AdapterStore(
            self._targets, config.layout.roots, config.embedding.head, shard
        )
        # Each key that it read from that checkpoint, with the shape that it is stored in.
        self.shapes: Mapping[str, tuple[int, ...]] = context.weights.shapes
        matrices = self._resident.matrices.values()
        self.encodings = frozenset(it.encoding for it in matrices if it.encoding)

    def check(self, checkpoint: Checkpoint) -> None:
        """Read all of another checkpoint, and refuse it if `reload` could not take it.

        This writes nothing, so it may run in any thread while the model serves.
        """
        keys = self.config.embedding.table_keys(checkpoint, _root(self.config, checkpoint))
        if len(keys) == 2 and self._embedding.is_tied:
            raise StartupError(
                f"{keys[1]} differs from {keys[0]}, and the model that is being served ties them."
            )
        if len(keys) == 1 and not self._embedding.is_tied:
            raise StartupError(
                f"{keys[0]} is both the embedding and the head, and the model that is being "
                "served has a head of its own."
            )
        unused = Targets(self.kernels, NO_ADAPTERS, self.dtype)
        self._read(checkpoint, DryRun(self._resident), unused)

    def reload(self, checkpoint: Checkpoint) -> None:
        """Overwrite the weights with ones that `check` has passed, while no pass runs.

        No address changes, so captured graphs use the new weights, and adapters stay loaded.
        """
        self._read(checkpoint, self._resident, self._targets)

    def allocate(
        self,
        *,
        pages: int,
        max_rows: int,
        max_length: int,
        window_pages: int | None = None,
        places: int = 1,
    ) -> "Instance":
        """Sliding layers have `window_pages`, if given. Recurrent ones have so many `places` for
        a sequence's state, of which the first are the slots'."""
        config, device = self.config, self.kernels.device
        tables = [
            rotary_table(it, max_length, config.rotary_gain) for it in config.rotary_frequencies
        ]
        tables = [table.to(device) for table in tables]
        words = [layer.mixer.state_words for layer in self._layers]
        recurrent = torch.empty(places, sum(words), dtype=torch.float32, device=device)
        states = [
            layer.mixer.new_state(StateContext(pages, window_pages, own, tables))
            for layer, own in zip(self._layers, recurrent.split_with_sizes(words, 1), strict=True)
        ]
        work = self._new_workspace(max_rows)
        picked_work = self._new_workspace(min(max_rows, self.kernels.logit_rows))
        return Instance(self, states, recurrent, work, picked_work)

    def forward(
        self, states: Sequence[Any], slots: Slots, rows: Rows, work: Workspace, tap: Tap | None
    ) -> None:
        """Add these rows to every mixer's state.

        The rest of the last layer changes no state, so `logits` runs it, for its own rows alone.
        """
        if work.adapters is not None:
            self.kernels.pick(slots.adapter[:, None], rows.slots, work.adapters[:, None])
        self._embedding.embed(slots, rows, work[self._residual], work.adapters)
        for layer, state in zip(self._layers, states, strict=True):
            layer.mixer.mix(state, slots, rows, work)
            if layer is not self._layers[-1]:
                self._finish(layer, work, tap)

    def logits(
        self, passed: Workspace, picks: Tensor, work: Workspace, out: Tensor, tap: Tap | None
    ) -> None:
        """The logits of some rows of the forward pass that used `passed`, which is left intact."""
        last = self._layers[-1]
        if passed.adapters is not None and work.adapters is not None:
            self.kernels.pick(passed.adapters[:, None], picks, work.adapters[:, None])
        for buffer in (self._residual, last.mixer.mixed, *[self.routed] * (self.routed.width > 0)):
            self.kernels.pick(passed[buffer], picks, work[buffer])
        self._finish(last, work, tap)
        self._final_norm.write(work[self._residual], work[self._normed])
        self._embedding.logits(work[self._normed], out, work.adapters)

    def _finish(self, layer: _Layer, work: Workspace, tap: Tap | None) -> None:
        layer.finish(work)
        if tap:
            tap(work[self._residual])

    def _read(self, checkpoint: Checkpoint, destination: Destination, targets: Targets) -> _Blocks:
        kernels, config = self.kernels, self.config
        weights = WeightReader(kernels, checkpoint, destination, targets, _root(config, checkpoint))
        common = self.dtype, config.hidden_size, config.norm, self.shard, self.routed
        context = BlockContext(kernels, weights, *common)
        return _Blocks(
            context,
            Embedding(config.embedding, context, config.vocab_size, config.context_length),
            [self._read_layer(index, context) for index in range(len(config.layers))],
            context.read_norm(config.layout.final_norm, gain=config.embedding.logit_scale),
        )

    def _read_layer(self, index: int, model: BlockContext) -> _Layer:
        layer, layout = self.config.layers[index], self.config.layout
        weights = model.weights.within(f"{layout.layers}.{index}.", layout.transposed)
        for key, width in vectors_hashed_first(layer, self.config.hidden_size):
            weights.read_ahead(key, width)
        later = math.prod(replace(self.config, layers=self.config.layers[index:]).routing_shape)
        context = replace(
            model, weights=weights, layer_index=index, routed_at=self.routed.width - later
        )
        return _Layer(layer.mixer.load(context), layer.feed_forward.load(context), layer.parallel)

    def _new_workspace(self, rows: int) -> Workspace:
        """One tensor for each distinct buffer, so that more layers take no more memory."""
        blocks = [block for layer in self._layers for block in (layer.mixer, layer.feed_forward)]
        buffers = [buffer for block in blocks for buffer in block.buffers]
        tensors = {
            buffer: self._new_tensor(rows * buffer.per_row, buffer.width, buffer.dtype)
            for buffer in dict.fromkeys([self._residual, self._normed, *buffers])
        }
        if not self.adapters.limits.places:
            return Workspace(tensors)
        return Workspace(tensors, torch.zeros(rows, dtype=torch.int32, device=self.kernels.device))

    def _new_tensor(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return self.kernels.new_activations(rows, width, dtype)
        return torch.zeros(rows, width, dtype=dtype, device=self.kernels.device)


class Instance:
    """A decoder with a KV cache and buffers of its own. Several may share one decoder's weights.

    In an `adapted` pass each row takes its slot's adapter. Any other launches no kernel of LoRA's.
    """

    def __init__(
        self,
        decoder: Decoder,
        states: Sequence[Any],
        recurrent: Tensor,
        work: Workspace,
        picked_work: Workspace,
    ) -> None:
        self._decoder, self._states, self._recurrent = decoder, states, recurrent
        self._work, self._picked_work = work, picked_work

    def forward(
        self, slots: Slots, rows: Rows, adapted: bool = False, tap: Tap | None = None
    ) -> None:
        """`tap` gets the output of each layer but the last."""
        self._decoder.forward(self._states, slots, rows, self._work.first(len(rows), adapted), tap)

    def logits(
        self,
        picks: Tensor,
        out: Tensor,
        adapted: bool = False,
        tap: Tap | None = None,
        routed: Tensor | None = None,
    ) -> None:
        """For up to `logit_rows` rows of the last forward pass. `tap` gets the last layer's output,
        and `routed` (int32) each row's experts, layer after layer."""
        work = self._picked_work.first(len(picks), adapted)
        if routed is not None:
            work = replace(work, tensors={**work.tensors, self._decoder.routed: routed})
        self._decoder.logits(self._work, picks, work, out, tap)

    def copy_state(self, source: int, target: int) -> None:
        """Of every recurrent layer, from one place to another."""
        self._recurrent[target].copy_(self._recurrent[source])


def _root(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """The prefix that this checkpoint uses."""
    norm = config.layers[0].mixer.norm
    probe = (
        f"{config.layout.layers}.0.{norm}.weight" if norm else f"{config.layout.final_norm}.weight"
    )
    keys = [root + probe for root in config.layout.roots]
    return first_stored(checkpoint, keys).removesuffix(probe)
