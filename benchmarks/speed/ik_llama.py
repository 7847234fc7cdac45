"""ik_llama.cpp as a contender. It has a process of its own, since its symbols are llama.cpp's."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.speed.contenders import Timing

_BATCH = 512  # Its default.


class IkLlamaCpp:
    def __init__(self, path, threads, end_ids):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._model = str(path), threads, end_ids

    def __call__(self, job):
        return self._process.submit(_generate, *self._model, job).result()

    def close(self):
        self._process.shutdown()


@functools.cache
def _load(path, threads):
    from ik_llama_cpp import IkLlama

    return IkLlama(path, n_ctx=4352, n_threads=threads, use_mmap=False, verbose=False)


def _generate(path, threads, end_ids, job):
    """Its own `generate` copies the logits in a Python loop, so this samples with NumPy."""
    from ik_llama_cpp import _ctypes_api, _internals

    context = _load(path, threads)._context
    context.kv_cache_clear()
    rng, timing, ids, done = np.random.default_rng(job.seed), Timing(), list(job.ids), 0
    while len(timing.ids) < job.max_tokens and not (timing.ids and ids[-1] in end_ids):
        for start in range(done, len(ids), _BATCH):
            batch = _internals.make_batch_range(ids[start : start + _BATCH], pos_start=start)
            assert context.decode(batch) == 0
            _ctypes_api.llama_batch_free(batch)
        done = len(ids)
        logits = np.ctypeslib.as_array(context.get_logits(), (context.model.n_vocab,))
        if job.temperature:
            weights = np.exp((logits - logits.max()) / job.temperature).cumsum()
            ids.append(int(weights.searchsorted(rng.random() * weights[-1])))
        else:
            ids.append(int(logits.argmax()))
        timing.add(ids[-1:])
    return timing
