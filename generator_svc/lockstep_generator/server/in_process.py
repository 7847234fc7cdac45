"""The generator inside another program. `lockstep.llm` imports this module by name."""

from collections.abc import Callable
from contextlib import ExitStack

from lockstep.settings import Settings
from lockstep_generator.server.process import load
from lockstep_generator.server.service import GeneratorService
from lockstep_generator.server.worker import Worker


def prepare(
    settings: Settings, resources: ExitStack, checkpoint: Callable[[], None]
) -> Callable[[], GeneratorService]:
    """Load the models. Returns a function that starts the engine, to call on the event loop.

    Closing `resources` stops all of it. `checkpoint` may raise to abandon the loading.
    """
    engine, models = load(settings, resources, checkpoint)

    def start() -> GeneratorService:
        worker = Worker(engine, settings.max_waiting)
        resources.callback(worker.stop)
        return GeneratorService(worker, models, settings)

    return start
