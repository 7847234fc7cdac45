"""What the client's methods for updates, adapters and pauses do. Each reaches every generator."""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Literal, TypeAlias

from lockstep.client._replicas.failover import Failover
from lockstep.client._replicas.replica import Generator, Tokenizer
from lockstep.client._replicas.services import Services
from lockstep.client._requests import checks
from lockstep.client._tasks import together
from lockstep.client._weights.tensors import NamedTensors, pairs
from lockstep.client._weights.update import Update, next_version
from lockstep.client.results import system_fingerprint
from lockstep.errors import InvalidRequestError, PermissionDeniedError, UnavailableError
from lockstep.v1 import weights_pb2 as pb

Weights: TypeAlias = str | os.PathLike[str] | NamedTensors
"""A folder that the generators can read, or the tensors themselves."""
PauseMode: TypeAlias = Literal["wait", "abort", "keep"]

_MODES = MappingProxyType(
    {"wait": pb.PAUSE_MODE_WAIT, "abort": pb.PAUSE_MODE_ABORT, "keep": pb.PAUSE_MODE_KEEP}
)
# Names travel in every GetInfo, and paths are quoted in a call's status, which must stay small.
_LONGEST_NAME, _LONGEST_PATH = 256, 1024


class Control:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._pool = services.generators

    async def update_weights(self, weights: Weights, weight_version: str) -> str:
        _limited("weight_version", weight_version, _LONGEST_NAME)
        folder, tensors = _source(weights)
        change = pb.Change(weights=pb.ReplaceWeights(folder=folder))
        return await self._load(Update(self._pool, change, weight_version), tensors)

    async def load_adapter(
        self, name: str, weights: Weights, config: object, in_place: bool
    ) -> str:
        folder, tensors = _source(weights)
        if bool(folder) == (config is not None):
            message = "config must be given with an adapter's tensors, and not with its folder."
            raise InvalidRequestError(message, "config")
        load = pb.LoadAdapter(
            name=_adapter_name(name),
            folder=folder,
            config_json="" if folder else _config_json(config),
            in_place=checks.switch("in_place", in_place),
        )
        await self._pool.settle()  # Its fingerprint needs a generator with the current weights.
        return await self._load(Update(self._pool, pb.Change(load_adapter=load)), tensors)

    async def unload_adapter(self, name: str) -> None:
        change = pb.Change(unload_adapter=pb.UnloadAdapter(name=_adapter_name(name)))
        await Update(self._pool, change).run(await self._generators(), None)

    async def pause(self, mode: PauseMode) -> None:
        if not isinstance(mode, str) or mode not in _MODES:
            raise checks.refusal("mode", "'wait', 'abort' or 'keep'", mode)
        generators = await self._generators()
        request = pb.PauseRequest(mode=_MODES[mode], version=next_version(self._pool.pause_version))
        await self._call_each(generators, lambda it: it.ask(it.weights.Pause, request))
        await self._pool.reachable()  # So that this client knows of it, should they restart.

    async def resume(self) -> None:
        generators = await self._generators()
        request = pb.ResumeRequest(version=next_version(self._pool.pause_version))
        await self._call_each(generators, lambda it: it.ask(it.weights.Resume, request))
        await self._pool.reachable()

    async def is_paused(self) -> bool:
        return any(self._pool.is_paused(each) for each in await self._generators())

    async def reset_prefix_cache(self) -> None:
        generators, request = await self._generators(), pb.ResetPrefixCacheRequest()
        await self._call_each(generators, lambda it: it.ask(it.weights.ResetPrefixCache, request))

    async def _load(self, update: Update, tensors: Iterator[object] | None) -> str:
        # Asked first, so that a tokenizer that is down cannot fail an update that has been made.
        tokenizer = await Failover(self._services.tokenizers).run(Tokenizer.ask_info)
        try:
            generator_fingerprint = await update.run(await self._generators(), tensors)
        except InvalidRequestError as error:
            if error.param in ("folder", "tensors"):
                error.param = "weights"
            raise
        return system_fingerprint(tokenizer.fingerprint, generator_fingerprint)

    async def _generators(self) -> list[Generator]:
        if not (generators := await self._pool.reachable()):
            raise self._pool.trouble()
        for each in generators:
            if not each.info.weights.allows_updates:
                raise PermissionDeniedError(
                    f"The generator at {each.address} was started without --allow-updates "
                    "(allow_updates=True for lockstep.LLM)."
                )
        return generators

    async def _call_each(
        self, generators: list[Generator], ask: Callable[[Generator], Awaitable[object]]
    ) -> None:
        """A generator that is lost meanwhile is no failure, unless all are."""

        async def call(generator: Generator) -> bool:
            try:
                await ask(generator)
            except UnavailableError:
                return False
            return True

        if not any(await together([call(each) for each in generators])):
            raise generators[0].unavailable()


def _source(weights: Weights) -> tuple[str, Iterator[object] | None]:
    """A folder, or else the tensors."""
    if not isinstance(weights, str | os.PathLike):
        return "", pairs(weights)
    path = _limited("weights", os.fspath(weights), _LONGEST_PATH)
    if not path or "\0" in path:
        raise checks.refusal("weights", "a folder's path", path)
    # A generator has another working directory than this program.
    return str(Path(path).absolute()), None


def _adapter_name(name: str) -> str:
    if not _limited("name", name, _LONGEST_NAME):
        raise InvalidRequestError("name must not be empty.", "name")
    return name


def _limited(param: str, value: object, longest: int) -> str:
    if len(text := checks.text(param, value)) > longest:
        raise checks.refusal(param, f"at most {longest} characters", value)
    return text


def _config_json(config: object) -> str:
    """Of adapter_config.json's contents, or of PEFT's `LoraConfig`, whose lists may be sets."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise checks.refusal("config", "a mapping or a LoraConfig", config)
    listed = {name: sorted(it) if isinstance(it, set) else it for name, it in fields.items()}
    return checks.json_object("config", listed)
