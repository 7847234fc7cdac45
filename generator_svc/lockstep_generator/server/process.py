"""The generator's process: load, then listen until told to stop."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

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
from lockstep_generator.kernels import load_kernels
from lockstep_generator.server.service import OTHER_SERVICES, SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.loading import Models, load_models
from lockstep_generator.startup.self_test import self_test

logger = logging.getLogger(__name__)


def load(
    settings: Settings, on_progress: Callable[[], None] = lambda: None
) -> tuple[Engine, Models]:
    """`on_progress` is called after each tensor and each stage, and may raise to stop loading."""
    try:
        with ExitStack() as on_failure:
            kernels = load_kernels(settings.device, settings.threads, settings.replicas)
            on_failure.callback(kernels.close)
            models = load_models(settings, kernels, on_progress)
            on_progress()
            logger.info("warming up; the first start also compiles the kernels")
            target = models.target
            self_test(
                kernels, target.config, target.dtype, models.encodings, target.adapters.limits
            )
            on_progress()
            engine = build_engine(models, settings)
            on_failure.pop_all()
    except Exception as error:
        if is_out_of_memory(error):
            raise StartupError(
                "The device ran out of memory: lower --kv-cache-tokens or --max-num-batched-tokens."
            ) from error
        if isinstance(error, torch.AcceleratorError):
            raise StartupError(f"The GPU cannot be used ({first_line(error)}).") from error
        raise
    logger.info(
        "%s on %s: context of %d tokens, KV cache of %d",
        str(models.target.dtype).removeprefix("torch."),
        kernels.name,
        models.capacity.max_model_len,
        models.capacity.pages * PAGE_SIZE,
    )
    return engine, models


def serve(engine: Engine, models: Models, settings: Settings) -> None:
    calm_collector()
    threading.excepthook = _end_process
    uvloop.run(_listen(engine, models, settings))


def _end_process(failure: threading.ExceptHookArgs) -> None:
    """Only a new process replaces a thread. Callers take this for a crash, and resume."""
    if isinstance(error := failure.exc_value, DeviceLostError):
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
