"""RMS norm and layer norm."""

from dataclasses import dataclass

from torch import Tensor

from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.models.weights import WeightReader


@dataclass(frozen=True)
class NormConfig:
    epsilon: float
    layer_norm: bool = False  # With a bias, in place of RMS norm.
    offset: float = 0.0  # Added to the stored weights.

    def read_weight(self, weights: WeightReader, name: str, width: int) -> Tensor:
        """With the offset, and not yet on the device."""
        weight = weights.read(f"{name}.weight", width)
        return weight + self.offset if self.offset else weight


class Norm:
    def __init__(
        self,
        kernels: Kernels,
        config: NormConfig,
        weights: WeightReader,
        name: str,
        width: int,
        gain: float,
    ) -> None:
        self._kernels, self.epsilon = kernels, config.epsilon
        self.weight = weights.place(name, config.read_weight(weights, name, width) * gain)
        self._bias = weights.dense(f"{name}.bias", width) if config.layer_norm else None

    def write(self, x: Tensor, out: Tensor) -> None:
        if self._bias is None:
            self._kernels.rms_norm(x, self.weight, self.epsilon, out)
        else:
            self._kernels.layer_norm(x, self.weight, self._bias, self.epsilon, out)

    def add(self, x: Tensor, out: Tensor) -> None:
        assert self._bias is None, "only the RMS norm kernel can add"
        self._kernels.rms_norm(x, self.weight, self.epsilon, out, add=True)
