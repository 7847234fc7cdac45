"""The generator's process: load, then listen until told to stop."""

import gc
import logging

import torch
import uvloop

from lockstep.serving import serve_until_signalled
from lockstep.settings import Settings
from lockstep.startup import StartupError
from lockstep_generator.assembly import build_engine
from lockstep_generator.engine import Engine
from lockstep_generator.kernels import load_kernels
from lockstep_generator.loading import Models, load_models
from lockstep_generator.scheduling.pages import PAGE_SIZE
from lockstep_generator.self_test import self_test
from lockstep_generator.service import SERVICE_NAME, GeneratorService
from lockstep_generator.worker import Worker

logger = logging.getLogger(__name__)


def load(settings: Settings) -> tuple[Engine, Models]:
    torch.set_num_threads(1)  # Its idle threads would spin on the cores that the kernels use.
    try:
        kernels = load_kernels(settings.device, settings.threads, settings.replicas)
        models = load_models(settings, kernels)
        logger.info("warming up; the first start also compiles the kernels")
        self_test(kernels, models.target.config, models.target.dtype)
        engine = build_engine(models, settings)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The device ran out of memory: lower --kv-cache-tokens or --max-num-batched-tokens."
        ) from error
    logger.info(
        "%s on %s: context of %d tokens, KV cache of %d",
        str(models.target.dtype).removeprefix("torch."),
        kernels.name,
        models.capacity.max_model_len,
        models.capacity.pages * PAGE_SIZE,
    )
    return engine, models


def serve(engine: Engine, models: Models, settings: Settings) -> None:
    gc.collect()
    gc.freeze()  # Else each full collection walks all of torch and Numba, in the middle of a step.
    uvloop.run(_listen(engine, models, settings))


async def _listen(engine: Engine, models: Models, settings: Settings) -> None:
    worker = Worker(engine, settings.max_waiting)
    service = GeneratorService(worker, models, settings)
    try:
        await serve_until_signalled(SERVICE_NAME, service.register, settings, service.watch)
    finally:
        worker.stop()
