"""Reads a layer's experts into one matrix, whether they are stored one by one or stacked.

Both forms are read in the order of the stacked one, so they give one fingerprint.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.matrix import Activation, Matrix
from lockstep_generator.kernels.routing import padded_outputs
from lockstep_generator.kernels.sources import WeightSource, stack, take_outputs, with_outputs
from lockstep_generator.models.formats.checkpoint import Stack
from lockstep_generator.models.fusion import in_common_form
from lockstep_generator.models.residency import Unpacked
from lockstep_generator.models.shard import Split
from lockstep_generator.models.weights import WeightReader


@dataclass(frozen=True)
class ExpertNames:
    """Within a layer. Where there are several, transformers has used each."""

    router: tuple[str, ...] = ("mlp.gate",)
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # Stacked, as is the next.
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    # One by one: the gate, the up and the down projection, with a place for the expert's number.
    apart: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{it}_proj" for it in ("gate", "up", "down"))
    # As in gpt-oss: with biases, as [inputs, outputs], and with the gate's and up's alternating.
    interleaved: bool = False


class ExpertReader:
    def __init__(self, weights: WeightReader, names: ExpertNames, experts: int) -> None:
        self._weights, self._names, self._experts = weights, names, experts

    def router(self, inputs: int) -> Matrix:
        weights = self._weights
        name = weights.first_stored(self._names.router, ".weight")
        source = weights.source(name, self._experts, inputs)
        bias = weights.read(f"{name}.bias", self._experts) if self._names.interleaved else None
        unpacked = Unpacked(weights.key(f"{name}.weight"), [source], bias=bias)
        return weights.destination.matrix(f"{weights.scope}router", unpacked)

    def gate_and_up(self, outputs: Split, inputs: int, activation: Activation) -> Matrix:
        form = Stack(self._experts, 2, outputs.width, inputs, self._names.interleaved)
        return self._matrix(self._names.gate_up, self._names.apart[:2], form, outputs, activation)

    def down(self, outputs: Split, inputs: int) -> Matrix:
        form = Stack(self._experts, 1, outputs.width, inputs, self._names.interleaved)
        return self._matrix(self._names.down, self._names.apart[2:], form, outputs, None)

    def _matrix(
        self,
        stacked: Sequence[str],
        apart: Sequence[str],
        form: Stack,
        outputs: Split,
        activation: Activation | None,
    ) -> Matrix:
        weights, name = self._weights, self._weights.first_stored(stacked)
        key, sources = self._read(name, apart, form)
        alike = in_common_form([take_outputs(source, outputs.own) for source in sources])
        if alike is None or (alike[0].encoding and alike[0].encoding.is_reordered):
            raise StartupError(
                f"{key} runs as one matmul with the layer's other experts, so they must be "
                "quantized in ways that have a common form, and with no act-order."
            )
        height = padded_outputs(outputs.own_width, gated=form.parts == 2)
        padded = [with_outputs(source, height) for source in alike]
        gate = stack(padded[::2]) if form.parts == 2 else None
        bias = self._bias(name, form, outputs, height) if form.interleaved else None
        unpacked = Unpacked(key, padded[form.parts - 1 :: form.parts], gate, bias, activation)
        return weights.destination.matrix(weights.scope + stacked[0], unpacked)

    def _read(self, name: str, apart: Sequence[str], form: Stack) -> tuple[str, list[WeightSource]]:
        """A key for messages, and each expert's parts in turn."""
        weights, checkpoint = self._weights, self._weights.checkpoint
        key, first = weights.key(name), weights.key(f"{apart[0].format(0)}.weight") if apart else ""
        if not apart or key in checkpoint:
            weights.shapes[key] = form.shape
            return key, checkpoint.stack(key, form)
        names = [part.format(expert) for expert in range(form.experts) for part in apart]
        return first, [weights.source(name, form.outputs, form.inputs) for name in names]

    def _bias(self, name: str, form: Stack, outputs: Split, height: int) -> Tensor:
        stored = self._weights.read(f"{name}_bias", form.experts, form.parts * form.outputs)
        own = torch.movedim(stored.view(form.experts, -1, form.parts), 2, 0)[:, :, outputs.own]
        return pad(own, (0, height - outputs.own_width)).flatten()
