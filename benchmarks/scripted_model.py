"""The real generator service and scheduler, over a model that says one id at a GPU's pace.

python -m benchmarks.scripted_model PORT VOCAB_SIZE ID
"""

import sys
import time
from types import SimpleNamespace

import uvloop

from lockstep._service.garbage import calm_collector
from lockstep._service.serving import serve_until_signalled
from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Token
from lockstep_generator.engine.loop import Engine
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.server.service import SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker

STEP_SECONDS = 0.005


class ScriptedModel:
    """In place of both the engine's seating and its executor."""

    def __init__(self, says):
        self._says = says

    def stage_chunk(self, chunk):
        pass

    def run(self, chunks):
        time.sleep(STEP_SECONDS)
        return [([], [self._token(chunk) for _ in chunk.sampling_rows]) for chunk in chunks]

    def _token(self, chunk):
        count = chunk.sequence.request.logprobs
        return Token(self._says, -0.5, 1, list(range(count)), [-1.5] * count)


async def serve(port, vocab_size, says):
    settings, model = Settings(port=port), ScriptedModel(says)
    limits = Limits(vocab_size, (), 8192, settings.max_logprobs, settings.max_logit_bias)
    scheduler = Scheduler(pages=2**16, slots=1024, step_tokens=8192, prefix_cache=True)
    worker = Worker(Engine(limits, scheduler, model, model, None, None), settings.max_waiting)
    target = SimpleNamespace(kernels=SimpleNamespace(name="script"))
    models = SimpleNamespace(target=target, draft=None, fingerprint="script", vocabulary_hash="")
    service = GeneratorService(worker, models, settings)
    calm_collector()
    await serve_until_signalled(SERVICE_NAME, service.register, settings)
    worker.stop()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
