"""Seeded sampling for a full batch of guesses, against torch's sampling with no seeds."""

import time
from contextlib import closing

import torch

from benchmarks.speed.table import ratios, take_turns
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.interface import Rows
from tests.support.kernels import filled_slots, integers, put, randn

REQUESTS, ROWS_EACH, CONTEXT = 128, 6, 512


def measure_sampler(table, vocab_size, threads, rounds):
    logits = 3 * randn(REQUESTS * ROWS_EACH, vocab_size)
    with closing(load_kernels("cpu", threads)) as kernels:
        own_logits = put(kernels, logits, torch.float32)
        rows = Rows(
            integers(kernels, range(REQUESTS)).repeat_interleave(ROWS_EACH),
            integers(kernels, range(CONTEXT - ROWS_EACH, CONTEXT)).repeat(REQUESTS),
        )
        ids, margins = torch.empty_like(rows.slots), torch.empty(len(rows))

        def ours(**settings):
            requests = [
                Request(tuple(range(CONTEXT)), Sampling(seed, 0.8, **settings))
                for seed in range(REQUESTS)
            ]
            slots = filled_slots(kernels, requests, vocab_size)
            return _timed(lambda: kernels.sample(own_logits, slots, rows, ids, margins))

        contenders = {
            "Lockstep": ours(),
            "Lockstep with top-k and top-p": ours(top_k=50, top_p=0.9),
            "torch": _timed(lambda: torch.multinomial(logits.softmax(1), 1)),
        }
        take_turns([None], contenders)
        times = take_turns(range(rounds), contenders)
    work = "sampling 128 requests with 5 guesses"
    for name, values in times.items():
        table.add(work, f"{name}, ms", values)
    table.add(work, "torch's time ÷ Lockstep's", ratios(times["torch"], times["Lockstep"]))


def _timed(run):
    def milliseconds(_):
        started = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - started)

    return milliseconds
