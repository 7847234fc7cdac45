"""python -m benchmarks.prediction [WORK ...]: what a prediction saves, and what a wrong one costs.

One engine with a draft answers every request, with a cold prefix cache and no service around it.
"""

import argparse
import re
import time
import uuid
from dataclasses import replace

import torch
from transformers import AutoTokenizer

from benchmarks.speed import prompts
from benchmarks.speed.table import Table, ratios, take_turns
from lockstep.settings import DEFAULT_DRAFT, DEFAULT_MODEL, Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.kernels import load_kernels
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.loading import load_models
from tests.support.engines import run_one

WORKS = ("verify", "edits", "wrong")
ANSWER_TOKENS = 256


class Bench:
    def __init__(self, settings, rounds):
        torch.set_num_threads(1)
        kernels = load_kernels(settings.device, settings.threads)
        self._engine = build_engine(load_models(settings, kernels), settings)
        self._tokenizer = AutoTokenizer.from_pretrained(settings.model)
        self._rounds, self.table = rounds, Table()
        self._timed(self._request("Hello!", max_tokens=16))

    def verify(self):
        """A recorded answer as the prediction, beside generating it and beside scoring it."""
        seconds = {"plain": [], "verify": [], "score": []}
        for seed in range(self._rounds):
            text = prompts.OPEN_ENDED[seed % len(prompts.OPEN_ENDED)]
            request = self._request(text, Sampling(seed, 0.8), ANSWER_TOKENS, ignore_eos=True)
            plain, recorded = self._timed(replace(request, speculate=False))
            verify, again = self._timed(replace(request, prediction_ids=tuple(recorded.ids)))
            assert again.bits == recorded.bits
            ids = (*request.prompt_ids, *recorded.ids)
            score, _ = self._timed(Request(ids, max_tokens=0, prompt_logprobs=0))
            for times, took in zip(seconds.values(), (plain, verify, score), strict=True):
                times.append(took)
        work, verify = f"checking {ANSWER_TOKENS} tokens", seconds["verify"]
        self.table.add(work, "seconds", verify)
        self.table.add(work, "speed ÷ no speculation", ratios(seconds["plain"], verify))
        self.table.add(work, "speed ÷ scoring the same ids", ratios(seconds["score"], verify))

    def edits(self):
        """The text to be edited is the prediction. It follows the instruction and any fence."""
        inputs = [re.sub(r"```\w*\n?", "", it.split("\n\n", 1)[1]) for it in prompts.EDITS]
        self._race("edits", prompts.EDITS * self._rounds, inputs * self._rounds, ANSWER_TOKENS)

    def wrong(self):
        texts = prompts.OPEN_ENDED[: self._rounds]
        self._race("an unrelated prediction", texts, [" ".join(prompts.EDITS)] * len(texts), 96)

    def _race(self, work, texts, predictions, max_tokens):
        jobs = [
            self._request(text, max_tokens=max_tokens, prediction_ids=self._ids(prediction))
            for text, prediction in zip(texts, predictions, strict=True)
        ]
        contenders = {
            "prediction": self._timed,
            "draft": lambda job: self._timed(replace(job, prediction_ids=())),
        }
        (ours, answers), (theirs, expected) = (
            zip(*results, strict=True) for results in take_turns(jobs, contenders).values()
        )
        assert [it.bits for it in answers] == [it.bits for it in expected]
        self.table.add(work, "speed ÷ the draft alone", ratios(theirs, ours))
        self.table.add(work, "the same, in total", [sum(theirs) / sum(ours)])
        shares = [sum(it.predicted) / len(it.ids) for it in answers]
        self.table.add(work, "share of the answer that was predicted", shares)

    def _request(self, text, sampling=None, max_tokens=None, **options):
        ids = tuple(prompts.chat_ids(self._tokenizer, text))
        return Request(ids, sampling or Sampling(temperature=0), max_tokens=max_tokens, **options)

    def _ids(self, text):
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _timed(self, request):
        started = time.perf_counter()
        answer = run_one(self._engine, replace(request, cache_salt=uuid.uuid4().hex))
        return time.perf_counter() - started, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    settings = Settings(model=options.model, draft=options.draft, kv_cache_tokens=8192)
    bench = Bench(settings, options.rounds)
    for work in options.works or WORKS:
        getattr(bench, work)()
    print(bench.table.markdown())


if __name__ == "__main__":
    main()
