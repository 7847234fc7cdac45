"""Loads the services by name, since `lockstep` imports neither, and frees them again."""

import asyncio
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from importlib import import_module
from typing import Protocol

import grpc

from lockstep._service.commands import require_installed
from lockstep._service.garbage import release_memory
from lockstep._service.gate import Gate
from lockstep.settings import Settings


class Service(Protocol):
    def register(self, server: grpc.aio.Server) -> None: ...

    async def watch(self, gate: Gate) -> None: ...


_Start = Callable[[], Service]  # To be called on the event loop.


@asynccontextmanager
async def loaded_services(settings: Settings) -> AsyncIterator[list[Service]]:
    """If it is cancelled it returns at once, and the loading stops at its next checkpoint."""
    require_installed("generator")
    resources, abandoned = ExitStack(), threading.Event()

    def checkpoint() -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError

    def release(loading: Future[list[_Start]]) -> None:
        if not loading.cancelled():
            _forget_locals(loading.exception())
        resources.close()

    # A new thread has none of the caller's torch modes, such as autocast or inference mode.
    thread = ThreadPoolExecutor(1, "lockstep-loading")
    loading = thread.submit(_load, settings, resources, checkpoint)
    thread.shutdown(wait=False)
    try:
        yield [start() for start in await asyncio.wrap_future(loading)]
    finally:
        abandoned.set()
        still_loading = not loading.done()
        loading.add_done_callback(release)
        if still_loading:
            loading.add_done_callback(lambda _: release_memory())


def _load(settings: Settings, resources: ExitStack, checkpoint: Callable[[], None]) -> list[_Start]:
    # The tokenizer goes first: it is quick, so its faults are found before the weights are read.
    tokenizer = import_module("lockstep_tokenizer.service").TokenizerService.load(settings)
    checkpoint()
    generator = import_module("lockstep_generator.server.in_process")
    starts = [lambda: tokenizer, generator.prepare(settings, resources, checkpoint)]
    resources.callback(starts.clear)  # The future that holds them may outlive this call.
    return starts


def _forget_locals(error: BaseException | None) -> None:
    """A notebook keeps the last error, whose frames would keep a half-loaded model."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
