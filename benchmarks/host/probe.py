"""Runs workloads on the stub GPU, with whichever Lockstep is on the path.

For each line of JSON, it prints the milliseconds a step of idle device and of busy host.
"""

import gc
import importlib.util
import itertools
import json
import random
import sys

import torch

from lockstep.settings import Settings

if importlib.util.find_spec("lockstep_generator.startup"):
    from lockstep_generator.data.request import Request, Sampling
    from lockstep_generator.startup.assembly import build_engine
    from lockstep_generator.startup.loading import load_models
else:
    from lockstep_generator.assembly import build_engine
    from lockstep_generator.loading import load_models
    from lockstep_generator.request import Request, Sampling

from stub_gpu import StubGpu

PROMPT = 256
WARM_STEPS = 100


def probe(settings, sequences, steps, answer):
    """With an `answer`, sequences end after about so many tokens, and others wait their turn."""
    torch.set_num_threads(1)
    gpu, rng, numbers = StubGpu(), random.Random(0), itertools.count()
    settings = Settings(**settings, max_num_seqs=sequences, kv_cache_tokens=4096 * sequences)
    models = load_models(settings, gpu)
    gpu.install()
    engine = build_engine(models, settings)

    def accepted():
        prompt = tuple(rng.choices(range(3, 2000), k=PROMPT))
        length = answer and rng.randint(2, 2 * answer)
        request = Request(prompt, Sampling(next(numbers), 0.8), max_tokens=length, ignore_eos=True)
        return engine.accept(request)

    def run(count):
        tokens = 0
        for _ in range(count):
            for update in engine.step():
                assert update.error is None
                tokens += len(update.tokens)
        return tokens

    for _ in range(sequences + (10 * (WARM_STEPS + steps) if answer else 0)):
        engine.add(accepted())
    gc.collect()  # As the service does once it has loaded.
    gc.freeze()
    gc.set_threshold(5000)
    run(WARM_STEPS)
    gpu.idle = gpu.waited = 0.0
    started, tokens = gpu.now(), run(steps)
    host = gpu.now() - started - gpu.waited
    return {"idle": 1e3 * gpu.idle / steps, "host": 1e3 * host / steps, "tokens": tokens / steps}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(probe(**json.loads(line))), flush=True)
        gc.unfreeze()
