"""A loaded LoRA adapter, as the engine knows it. Its weights belong to the model."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

NO_ADAPTER = 0  # In `Slots.adapter`, the base model.


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    digest: str  # Of its weights and options alone.
    index: int  # What kernels find in `Slots.adapter`, from 1.
    release: Callable[[], None]  # Frees the index and the weights. Called in the engine's thread.

    def fingerprint(self, weights: str) -> str:
        """Of this adapter on the base model whose fingerprint is `weights`."""
        return hashlib.sha256(repr((weights, self.digest)).encode()).hexdigest()[:16]
