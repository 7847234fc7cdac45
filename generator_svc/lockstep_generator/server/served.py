"""What a generator serves, and what it has been told that every replica should serve."""

import secrets
from pathlib import Path

from lockstep.errors import UnavailableError
from lockstep.settings import Settings
from lockstep.v1 import weights_pb2 as pb
from lockstep_generator.engine.loop import Engine
from lockstep_generator.startup.loading import Models


def source(digest: str, folder: Path | None) -> pb.Source:
    """A path that is not UTF-8 cannot be sent, so no other replica can be told to read it."""
    path = str(folder or "")
    return pb.Source(digest=digest, folder=path if path.isprintable() else "")


class Served:
    """It belongs to the event loop, so `GetInfo` never sees half of a change."""

    def __init__(self, engine: Engine, models: Models, settings: Settings) -> None:
        self._engine = engine
        self.state = pb.WeightsState(
            allows_updates=settings.allow_updates,
            instance_id=secrets.token_hex(8),
            weights=source(models.origin.digest, models.origin.folder),
            dtype=str(models.target.dtype).removeprefix("torch."),
            adapters={
                it.name: source(it.digest, models.adapter_folders.get(it.name))
                for it in models.adapters
            },
        )
        self._is_behind = False
        self._read_fingerprints()

    def check_up_to_date(self) -> None:
        if self._is_behind:
            raise UnavailableError("This generator does not have the current weights.")

    def changed(self, target: pb.Target | None) -> None:
        """Call it once the engine and `state` have changed. None makes `state` the target."""
        state = self.state
        if target is None:
            target = self._as_target(state.target.version + 1)
        if target.version >= state.target.version:
            state.target.CopyFrom(target)
        self._is_behind = _digests(state) != _digests(state.target) or not state.weights.digest
        self._read_fingerprints()

    def lose_weights(self) -> None:
        """After a write that failed midway. The target tells a client what to restore."""
        if not self.state.HasField("target"):
            self.state.target.CopyFrom(self._as_target(0))
        self.state.weights.Clear()
        self.changed(self.state.target)

    def _as_target(self, version: int) -> pb.Target:
        return pb.Target(version=version, weights=self.state.weights, adapters=self.state.adapters)

    def _read_fingerprints(self) -> None:
        engine = self._engine
        self.fingerprint = engine.fingerprint
        self.adapters = {name: engine.fingerprint_of(name) for name in sorted(self.state.adapters)}


def _digests(state: pb.WeightsState | pb.Target) -> tuple[str, dict[str, str]]:
    return state.weights.digest, {name: it.digest for name, it in state.adapters.items()}
