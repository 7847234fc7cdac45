"""The real generator service and scheduler, over a model that says one id at a GPU's pace.

python -m benchmarks.scripted_model PORT VOCAB_SIZE ID
"""

import sys
import time
from types import SimpleNamespace

import numpy as np
import uvloop

from lockstep._service.garbage import calm_collector
from lockstep._service.serving import serve_until_signalled
from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.plan import Outputs
from lockstep_generator.data.scores import Scores
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.engine.loop import Engine
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.server.service import SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.loading import Models

STEP_SECONDS = 0.005


class ScriptedModel:
    """In place of the engine's executor."""

    def __init__(self, says):
        self._says = says

    def launch(self, plan):
        self._alternatives = plan.alternatives

    def sample(self, masks):
        time.sleep(STEP_SECONDS)

    def collect(self):
        rows, count = len(self._alternatives), self._alternatives.max(initial=0)
        ids, logprobs = np.full(rows, self._says), np.full((rows, 1 + count), -1.5, np.float32)
        top_ids = np.tile(np.arange(count), (rows, 1))
        return Outputs(Scores.of(ids, logprobs[:, 0] + 1, 1, top_ids, logprobs[:, 1:]), ids)


async def serve(port, vocab_size, says):
    settings, model = Settings(port=port), ScriptedModel(says)
    limits = Limits(vocab_size, (), 8192, settings.max_logprobs, settings.max_logit_bias)
    scheduler = Scheduler(
        SlotLayout(1024, limits), pages=2**16, step_tokens=8192, prefix_cache=True
    )
    engine = Engine(limits, scheduler, model, None, None, False, "script")
    worker = Worker(engine, settings.max_waiting)
    target = SimpleNamespace(kernels=SimpleNamespace(name="script"), dtype="float32")
    models = Models(target, None, None, "script", "")
    service = GeneratorService(worker, models, settings)
    calm_collector()
    await serve_until_signalled(SERVICE_NAME, service.register, settings)
    worker.stop()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
