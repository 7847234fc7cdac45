"""The generator's process: load, then listen until told to stop."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import uvloop

from lockstep._service.garbage import calm_collector
from lockstep._service.hub import first_line
from lockstep._service.serving import serve_until_signalled
from lockstep._service.signals import exit_soon
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.engine.loop import Engine
from lockstep_generator.execution.failures import DeviceLostError, is_out_of_memory
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.models.shard import WHOLE
from lockstep_generator.ranks.place import Place
from lockstep_generator.ranks.ranks import Ranks
from lockstep_generator.server.service import OTHER_SERVICES, SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.follower import follow
from lockstep_generator.startup.joining import join
from lockstep_generator.startup.loading import Models, load_models
from lockstep_generator.startup.self_test import self_test

logger = logging.getLogger(__name__)


def load(
    settings: Settings,
    resources: ExitStack,
    on_progress: Callable[[], None] = lambda: None,
    place: Place | None = None,
) -> tuple[Engine, Models]:
    """`on_progress` is called after each tensor and each stage, and may raise to stop loading.

    Closing `resources` ends the kernels' threads and the other ranks.
    """
    with _plain_errors():
        models = _load_models(settings, *join(settings, place, resources), on_progress)
        engine = build_engine(models, settings)
    size = models.target.shard.size
    logger.info(
        "%s on %s%s: context of %d tokens, KV cache of %d",
        str(models.target.dtype).removeprefix("torch."),
        models.target.kernels.name,
        f", {size} ranks" if size > 1 else "",
        models.capacity.max_model_len,
        models.capacity.pages * PAGE_SIZE,
    )
    return engine, models


def serve_as_follower(settings: Settings, resources: ExitStack, place: Place) -> None:
    """It ends with rank 0, which drains first, so it heeds no request to stop."""
    with _plain_errors():
        kernels, ranks = join(settings, place, resources)
        assert ranks is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        logging.getLogger("lockstep_generator").setLevel(logging.ERROR)  # Rank 0 says the same.
        ranks.on_loss = _end_process
        models = _load_models(settings, kernels, ranks, lambda: None)
        calm_collector()
        follow(ranks, models, settings)


def _load_models(
    settings: Settings, kernels: Kernels, ranks: Ranks | None, on_progress: Callable[[], None]
) -> Models:
    models = load_models(settings, kernels, on_progress, ranks or WHOLE)
    on_progress()
    logger.info("warming up; the first start also compiles the kernels")
    target = models.target
    self_test(kernels, target.config, target.dtype, models.encodings, target.adapters.limits)
    on_progress()
    return models


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise StartupError(
                "The device ran out of memory: lower --kv-cache-tokens or --max-num-batched-tokens."
            ) from error
        if isinstance(error, torch.AcceleratorError):
            raise StartupError(f"The GPU cannot be used ({first_line(error)}).") from error
        raise


def serve(engine: Engine, models: Models, settings: Settings) -> None:
    calm_collector()
    threading.excepthook = lambda failure: _end_process(failure.exc_value)
    if isinstance(ranks := models.target.shard, Ranks):
        ranks.on_loss = _end_process
        ranks.check()
    uvloop.run(_listen(engine, models, settings))


def _end_process(error: BaseException | None) -> None:
    """Only a new process replaces a thread or a rank. Callers take it for a crash, and resume."""
    if isinstance(error, DeviceLostError):
        logger.critical("%s", error)
    else:
        logger.critical("a thread failed", exc_info=error)
    os._exit(1)  # An orderly exit would call the device to free its memory.


async def _listen(engine: Engine, models: Models, settings: Settings) -> None:
    worker = Worker(engine, settings.max_waiting)
    service = GeneratorService(worker, models, settings)
    try:
        await serve_until_signalled(
            SERVICE_NAME, service.register, settings, service.watch, OTHER_SERVICES
        )
        exit_soon()
    finally:
        worker.stop()
