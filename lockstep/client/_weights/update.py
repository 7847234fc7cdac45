"""Makes one change on every generator, in two phases: all check it before any commits it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from lockstep.client._replicas.catch_up import digests
from lockstep.client._replicas.generators import GeneratorPool
from lockstep.client._replicas.replica import Generator
from lockstep.client._replicas.update_call import UpdateCall
from lockstep.client._tasks import together
from lockstep.client._weights.tensors import tensor_messages
from lockstep.errors import (
    InvalidRequestError,
    LockstepError,
    MismatchError,
    NotFoundError,
    UnavailableError,
)
from lockstep.v1 import weights_pb2 as pb

T = TypeVar("T")


def next_version(highest: int) -> int:
    """By the clock, so that it also exceeds a version that a restarted generator has forgotten."""
    return max(highest + 1, time.time_ns())


class Update:
    """A generator that is lost on the way is left out. It catches up when it is back."""

    def __init__(self, pool: GeneratorPool, change: pb.Change, weight_version: str = "") -> None:
        self._pool, self._change, self._weight_version = pool, change, weight_version
        self._calls: list[UpdateCall] = []
        self._loss: UnavailableError | None = None

    async def run(self, generators: list[Generator], tensors: Iterator[object] | None) -> str:
        """Returns the generator fingerprint of the new weights or adapter."""
        try:
            await self._take_turns(generators)
            self._check_adapter_name()
            checked = await self._check(tensors)
            target = self._target(checked)
            fingerprint = self._fingerprint(checked, target)
        except BaseException:
            self._close()
            raise
        # A caller who leaves now must not leave some generators committed and others not.
        committing = asyncio.create_task(self._commit(target))
        committing.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(committing)
        await self._pool.settle()  # A generator may have come up meanwhile.
        return fingerprint

    async def _take_turns(self, generators: list[Generator]) -> None:
        """One at a time, in the order that every sender uses, so that two cannot deadlock."""
        for generator in generators:
            try:
                self._calls.append(await UpdateCall(generator).__aenter__())
            except UnavailableError as error:
                self._loss = error
            else:
                self._pool.learn(self._calls[-1].state)
        self._require_a_generator()

    def _current(self, call: UpdateCall) -> pb.Target:
        """What the change applies to. Before the first update, that is what each was started on."""
        if self._pool.target.version:
            return self._pool.target
        return pb.Target(weights=call.state.weights, adapters=call.state.adapters)

    def _check_adapter_name(self) -> None:
        """By what all should serve: a generator that is behind may have more adapters, or fewer."""
        change = self._change
        loaded = {name for call in self._calls for name in self._current(call).adapters}
        if change.HasField("unload_adapter") and (name := change.unload_adapter.name) not in loaded:
            raise NotFoundError(f"There is no adapter {name[:200]!r} to unload.", "name")
        if change.HasField("load_adapter"):
            load = change.load_adapter
            if load.name in loaded and not load.in_place:
                message = (
                    f"The adapter {load.name!r} is loaded already; set in_place to replace it."
                )
                raise InvalidRequestError(message, "in_place")
            load.in_place = True

    async def _check(self, tensors: Iterator[object] | None) -> dict[UpdateCall, pb.Checked]:
        last = pb.UpdateRequest(change=self._change)
        if tensors is not None:
            await self._send(last)
            async for message in tensor_messages(tensors, self._served_dtype()):
                await self._send(message)
            last = pb.UpdateRequest(end=pb.EndOfTensors())

        async def check(call: UpdateCall) -> pb.Checked:
            unloaded = self._change.unload_adapter.name
            if unloaded and unloaded not in call.state.adapters:
                return pb.Checked()
            return await call.check(last)

        return await self._on_each(check)

    def _served_dtype(self) -> str:
        """Empty where a tensor must arrive as it is: in an adapter, or for replicas that differ."""
        first, *others = {call.state.dtype for call in self._calls}
        return first if self._change.HasField("weights") and not others else ""

    def _target(self, checked: dict[UpdateCall, pb.Checked]) -> pb.Target:
        first, *others = self._calls
        target = self._changed(first, checked[first].source)
        for other in others:
            if digests(self._changed(other, checked[other].source)) != digests(target):
                raise MismatchError(
                    f"The generators at {first.generator.address} and {other.generator.address} "
                    "would differ after this update, so neither was changed. They need the same "
                    "model, --lora, --dtype and --quantize, and the same files in a folder."
                )
        target.version = next_version(self._pool.target.version)
        return target

    def _fingerprint(self, checked: dict[UpdateCall, pb.Checked], target: pb.Target) -> str:
        calls = self._calls
        if self._change.HasField("load_adapter"):  # An adapter's depends on the model's weights.
            calls = [it for it in calls if it.state.weights.digest == target.weights.digest]
        if not calls:
            raise self._calls[0].generator.unavailable()
        return checked[calls[0]].fingerprint

    def _changed(self, call: UpdateCall, source: pb.Source) -> pb.Target:
        target, change = pb.Target(), self._change
        target.CopyFrom(self._current(call))
        if change.HasField("weights"):
            target.weights.CopyFrom(source)
            target.weight_version = self._weight_version
        elif change.HasField("load_adapter"):
            target.adapters[change.load_adapter.name].CopyFrom(source)
        elif change.unload_adapter.name in target.adapters:
            del target.adapters[change.unload_adapter.name]
        return target

    async def _commit(self, target: pb.Target) -> None:
        async def commit(call: UpdateCall) -> None:
            self._pool.learn(await call.commit(target))

        try:
            await self._on_each(commit)
        finally:
            self._close()

    async def _send(self, message: pb.UpdateRequest | bytes) -> None:
        await self._on_each(lambda call: call.send(message))

    async def _on_each(self, step: Callable[[UpdateCall], Awaitable[T]]) -> dict[UpdateCall, T]:
        results: dict[UpdateCall, T] = {}

        async def run(call: UpdateCall) -> None:
            try:
                results[call] = await step(call)
            except UnavailableError as error:
                self._loss = error
                self._calls.remove(call)
                call.close()
            except LockstepError as error:
                if len(self._pool.replicas) == 1:
                    raise
                message = f"{error.message} (From the generator at {call.generator.address}.)"
                raise type(error)(message, error.param) from None

        await together([run(call) for call in self._calls])
        self._require_a_generator()
        return results

    def _require_a_generator(self) -> None:
        if not self._calls:
            assert self._loss is not None
            raise self._loss

    def _close(self) -> None:
        for call in self._calls:
            call.close()
