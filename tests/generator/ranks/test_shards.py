"""Every family gives the bits of one device at any size. Here threads stand in for the ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.execution.tracer import Tracer
from lockstep_generator.kernels import load_kernels
from lockstep_generator.models.config import read_config
from lockstep_generator.models.shard import WHOLE, Shard
from lockstep_generator.startup.loading import load_models
from tests.support.engines import random_ids
from tests.support.families import CONFIGS, WRAPPERS, write_family

REQUEST = Request(random_ids(random.Random(0), 19))
LIMITS = Limits(211, (), 64, 1, 1)


class InTurns(Shard):
    """Only one runs at a time, as Triton's interpreter needs."""

    def __init__(self, rank, table, barrier, turn):
        super().__init__(rank, len(table))
        self._table, self._barrier, self._turn = table, barrier, turn

    def gather(self, x, shares):
        for share, theirs in zip(shares, self._exchange(x.clone()), strict=True):
            x[:, share] = theirs[:, share]

    def merge(self, x):
        x.view(torch.int32).copy_(sum(self._exchange(x.view(torch.int32).clone())))

    def _exchange(self, own):
        self._table[self.rank] = own
        self._turn.release()
        try:
            self._barrier.wait()
            everyones = list(self._table)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return everyones


def trace(device, settings, shard):
    models = load_models(settings, load_kernels(device, 1), shard=shard)
    chunk = Tracer(models.target, REQUEST, LIMITS, logprobs_only=False).next_chunk(None)
    return models.fingerprint, [part.tobytes() for part in chunk]


def traces(device, settings, size):
    table, barrier, turn = [None] * size, threading.Barrier(size), threading.Lock()

    def as_rank(rank):
        with turn:
            try:
                return trace(device, settings, InTurns(rank, table, barrier, turn))
            except Exception:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(as_rank, range(size)))


@pytest.mark.parametrize("family", [it for it in CONFIGS if it not in WRAPPERS])
def test_each_layers_output_has_the_same_bits(device, backend_ready, tmp_path, family):
    """At the most ranks that it takes, so shares are unequal and key-value heads are repeated."""
    if device != "cpu" and family not in ("gpt2", "olmoe", "gpt_oss", "qwen3_next"):
        pytest.skip("between them, four families have every kind of share")
    settings = Settings(model=write_family(tmp_path, family, torch.bfloat16), kv_cache_tokens=64)
    config = read_config(family, tmp_path)
    size = max(filter(config.splits, range(1, 9 if device == "cpu" else 4)))
    assert size > 1
    assert traces(device, settings, size) == [trace(device, settings, WHOLE)] * size
