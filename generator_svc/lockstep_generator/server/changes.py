"""The three changes that an update can make. Each is checked whole, and only then applied."""

import json
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass

from lockstep._service.startup import StartupError
from lockstep.errors import InvalidRequestError, NotFoundError, UnavailableError
from lockstep.settings import Settings
from lockstep.v1 import weights_pb2 as pb
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.execution.failures import report
from lockstep_generator.kernels import free_host_memory
from lockstep_generator.models.adapters.peft import adapter_from_tensors, read_adapter
from lockstep_generator.models.formats.copies import TensorCopies
from lockstep_generator.models.formats.update_memory import UpdateMemory
from lockstep_generator.server.served import Served, source
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup import reloading
from lockstep_generator.startup.loading import Models

logger = logging.getLogger(__name__)

_LONGEST_NAME = 256


@dataclass(frozen=True)
class Generator:
    """What a change reads and writes."""

    worker: Worker
    served: Served
    models: Models
    settings: Settings
    memory: UpdateMemory


class Change(ABC):
    """Making one refuses what can be told from its message alone."""

    copies: TensorCopies | None = None  # Where its tensors go, if they are streamed.

    @abstractmethod
    def check(self) -> pb.Checked:
        """Slow, so it runs in a thread. It changes nothing, and raises StartupError to refuse."""

    @abstractmethod
    async def apply(self) -> None:
        """New sequences are held meanwhile."""

    def close(self) -> None:
        """Free its memory now. After an error, a traceback would keep it until a collection."""
        if self.copies:
            self.copies.clear()


def begin(message: pb.Change, generator: Generator) -> Change:
    match message.WhichOneof("kind"):
        case "weights":
            return _ReplaceWeights(message.weights, generator)
        case "load_adapter":
            return _LoadAdapter(message.load_adapter, generator)
        case "unload_adapter":
            return _UnloadAdapter(message.unload_adapter, generator)
    raise InvalidRequestError("The change names no kind.", "change")


def is_streamed(message: pb.Change) -> bool:
    kind = message.WhichOneof("kind")
    return kind in ("weights", "load_adapter") and not getattr(message, kind).folder


class _ReplaceWeights(Change):
    def __init__(self, message: pb.ReplaceWeights, generator: Generator) -> None:
        self._generator, self._folder = generator, message.folder
        self._update = reloading.WeightsUpdate(
            generator.models, generator.settings, generator.memory
        )
        if not self._folder:
            self.copies = self._update.expect_tensors()

    def check(self) -> pb.Checked:
        update = self._update
        new = update.check_folder(self._folder) if self._folder else update.check_tensors()
        self._source, self._fingerprint = source(new.digest, new.folder), new.fingerprint
        return pb.Checked(source=self._source, fingerprint=self._fingerprint)

    async def apply(self) -> None:
        worker, served = self._generator.worker, self._generator.served
        if self._source.digest != served.state.weights.digest:
            try:
                await worker.call_when_idle(self._write)
            except Exception as cause:
                report(cause)
                error = UnavailableError(
                    "Writing the weights failed, so this generator serves nothing until the next "
                    "update."
                )
                worker.fail_all(error)
                served.lose_weights()
                raise error from None
        served.state.weights.CopyFrom(self._source)
        logger.info("serving the weights of fingerprint %s", self._fingerprint)

    def close(self) -> None:
        self._update.close()

    def _write(self) -> None:
        """On the engine's thread, whose sequences have finished or are kept by a pause."""
        engine, fingerprint = self._generator.worker.engine, ""
        try:
            self._update.write()
            fingerprint = self._fingerprint
        finally:
            engine.weights_changed(fingerprint)


class _LoadAdapter(Change):
    def __init__(self, message: pb.LoadAdapter, generator: Generator) -> None:
        self._generator, self._message = generator, message
        name = message.name
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise InvalidRequestError(
                f"An adapter's name must have 1 to {_LONGEST_NAME} printable characters.", "name"
            )
        if name == generator.settings.model:
            raise InvalidRequestError(f"{name!r} is the name of the base model.", "name")
        if name in generator.served.state.adapters and not message.in_place:
            raise InvalidRequestError(
                f"An adapter named {name!r} is loaded already: unload it, or load in place.", "name"
            )
        if not message.folder:
            self.copies = TensorCopies(free_host_memory())

    def check(self) -> pb.Checked:
        message = self._message
        if self.copies:
            config = _adapter_config(message.config_json)
            self._weights = adapter_from_tensors(message.name, config, self.copies.tensors)
        else:
            self._weights = read_adapter(message.folder)
        self._generator.models.target.adapters.check(message.name, self._weights)
        self._source = source(self._weights.digest, self._weights.folder)
        unloaded = Adapter(message.name, self._weights.digest, 0, lambda: None)
        fingerprint = unloaded.fingerprint(self._generator.served.fingerprint)
        return pb.Checked(source=self._source, fingerprint=fingerprint)

    async def apply(self) -> None:
        worker, name = self._generator.worker, self._message.name
        store = self._generator.models.target.adapters
        await worker.call(lambda: worker.engine.adapters.load(store.add(name, self._weights)))
        self._generator.served.state.adapters[name].CopyFrom(self._source)
        logger.info("loaded the adapter %r", name)


class _UnloadAdapter(Change):
    def __init__(self, message: pb.UnloadAdapter, generator: Generator) -> None:
        self._generator, self._name = generator, message.name
        if self._name not in generator.served.state.adapters:
            raise NotFoundError(f"No adapter is named {self._name[:_LONGEST_NAME]!r}.", "name")

    def check(self) -> pb.Checked:
        return pb.Checked(fingerprint=self._generator.served.fingerprint)

    async def apply(self) -> None:
        worker = self._generator.worker
        await worker.call(lambda: worker.engine.adapters.unload(self._name))
        del self._generator.served.state.adapters[self._name]
        logger.info("unloaded the adapter %r", self._name)


def _adapter_config(text: str) -> dict[str, object]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"The adapter's config_json cannot be read ({error}).") from error
    if not isinstance(config, dict):
        raise StartupError("The adapter's config_json does not hold a JSON object.")
    return config
