"""Every family gives the bits of one device at any size. Here threads stand in for the ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from lockstep._service.startup import StartupError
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
from tests.support.models import write_model

REQUEST = Request(random_ids(random.Random(0), 19))
LIMITS = Limits(211, (), 64, 1, 1)


class InTurns(Shard):
    """Each as on a machine of its own. Only one runs at a time, as Triton's interpreter needs."""

    def __init__(self, rank, table, barrier, turn):
        super().__init__(rank, len(table))
        self._table, self._barrier, self._turn = table, barrier, turn

    def gather(self, x, shares):
        for share, theirs in zip(shares, self._exchange(x.clone()), strict=True):
            x[:, share] = theirs[:, share]

    def merge(self, x):
        x.view(torch.int32).copy_(sum(self._exchange(x.view(torch.int32).clone())))

    def from_each(self, value):
        return self._exchange(value)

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


def on_ranks(size, work):
    """A future for each rank."""
    table, barrier, turn = [None] * size, threading.Barrier(size), threading.Lock()

    def as_rank(rank):
        with turn:
            try:
                return work(InTurns(rank, table, barrier, turn))
            except Exception:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(as_rank, rank) for rank in range(size)]


@pytest.mark.parametrize("family", [it for it in CONFIGS if it not in WRAPPERS])
def test_each_layers_output_has_the_same_bits(device, backend_ready, tmp_path, family):
    """At the most ranks that it takes, so shares are unequal and key-value heads are repeated."""
    if device != "cpu" and family not in ("gpt2", "olmoe", "gpt_oss", "qwen3_next"):
        pytest.skip("between them, four families have every kind of share")
    settings = Settings(model=write_family(tmp_path, family, torch.bfloat16), kv_cache_tokens=64)
    config = read_config(family, tmp_path)
    size = max(filter(config.splits, range(1, 9 if device == "cpu" else 4)))
    assert size > 1
    traces = on_ranks(size, partial(trace, device, settings))
    assert [it.result() for it in traces] == [trace(device, settings, WHOLE)] * size


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model", "another model or draft"),
        ("draft", "another model or draft"),
        ("max_logprobs", "other limits"),
    ],
)
def test_machines_that_differ_do_not_start(device, backend_ready, tmp_path, name, words):
    model, draft, other = (str(write_model(tmp_path / str(it), seed=it)) for it in range(3))
    first = {"model": model, "draft": draft, "kv_cache_tokens": 64}
    second = first | {name: 3 if name == "max_logprobs" else other}

    def load(shard):
        given = second if shard.rank else first
        return load_models(Settings(**given), load_kernels(device, 1), shard=shard)

    errors = [it.exception() for it in on_ranks(2, load)]
    assert all(errors)
    assert any(isinstance(it, StartupError) and f"Rank 1 has {words}" in str(it) for it in errors)
