"""The works on which Lockstep races other servers, whole requests through the gateway."""

import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.speed import prompts
from benchmarks.speed.contenders import Job, Server
from benchmarks.speed.table import ratios, take_turns

AUTO, OFF, LLAMA = "Lockstep", "Lockstep, no speculation", "llama.cpp"
IK_LLAMA = "ik_llama.cpp"
ANSWER_TOKENS = 96


class Races:
    def __init__(self, table, tokenizer, contenders, rounds):
        self._table, self._tokenizer = table, tokenizer
        self._contenders, self._rounds = contenders, rounds

    def jobs(self, texts, temperature=0.0, max_tokens=ANSWER_TOKENS, cache=None):
        return [
            Job(prompts.chat_ids(self._tokenizer, text), max_tokens, temperature, seed, cache)
            for seed, text in enumerate(texts)
        ]

    def greedy(self, ceilings, weight_bytes, others):
        work, bandwidths, plain = "open-ended, greedy", [], self._contenders[OFF]

        def plain_between_readings(job):
            before, timing = ceilings.bytes_a_second(), plain(job)
            bandwidths.append((before + ceilings.bytes_a_second()) / 2)
            return timing

        contenders = self._contenders | {OFF: plain_between_readings} | others
        timings = self._race(work, self.jobs(prompts.OPEN_ENDED), contenders)
        read = [timing.decoding_rate * weight_bytes for timing in timings[OFF]]
        self._table.add(work, "memory bandwidth, GB/s", [it / 1e9 for it in bandwidths])
        self._table.add(work, "weights read with no speculation ÷ that", ratios(read, bandwidths))
        if LLAMA in timings:
            same = [
                a.ids[:8] == b.ids[:8] for a, b in zip(timings[LLAMA], timings[OFF], strict=True)
            ]
            assert sum(same) * 2 > len(same), "llama.cpp is not running the same model"

    def sampled(self):
        self._race("open-ended, temperature 0.8", self.jobs(prompts.OPEN_ENDED, 0.8))

    def edits(self):
        self._race("edits", self.jobs(prompts.EDITS))

    def crowd(self):
        """llama.cpp answers one of the sixteen, alone."""

        def total_rate(contender, turn):
            jobs = self.jobs(prompts.CROWD, max_tokens=48, cache=uuid.uuid4().hex)
            if not isinstance(contender, Server):
                return contender(jobs[turn % len(jobs)]).rate
            with ThreadPoolExecutor(len(jobs)) as pool:
                started = time.perf_counter()
                tokens = sum(len(timing.ids) for timing in pool.map(contender, jobs))
                return tokens / (time.perf_counter() - started)

        turns = {
            name: lambda turn, it=it: total_rate(it, turn) for name, it in self._contenders.items()
        }
        self._report("16 streams of 48 tokens, in total", take_turns(range(self._rounds), turns))

    def prefill(self, ceilings, weight_count):
        """`weight_count` is of those that float32 arithmetic multiplies."""
        work = "prefill of 512 tokens"
        jobs = [Job(prompts.long_prompt(self._tokenizer, 512), 1)] * self._rounds
        timings = take_turns(jobs, self._contenders | {None: lambda _: ceilings.flops()})
        peaks = timings.pop(None)
        rates = {name: [512 / it.arrivals[0] for it in them] for name, them in timings.items()}
        self._report(work, rates)
        if not weight_count:
            return
        used = [2 * weight_count * rate for rate in rates[AUTO]]
        self._table.add(work, "peak float32 arithmetic, GFLOP/s", [it / 1e9 for it in peaks])
        self._table.add(work, "Lockstep's matmuls ÷ that", ratios(used, peaks))

    def long_context(self):
        """The first turn fills each contender's cache, and counts like the others."""
        ids, cache = prompts.long_prompt(self._tokenizer, 4096), uuid.uuid4().hex
        timings = take_turns([Job(ids, 48, cache=cache)] * self._rounds, self._contenders)
        rates = {name: [it.decoding_rate for it in them] for name, them in timings.items()}
        self._report("decoding at 4,096 tokens of context", rates)

    def schema(self):
        """The same questions, answered freely and under a schema. The two differ by less than the
        machine drifts, so it takes many turns."""
        for name in (AUTO, OFF):
            free = self._contenders[name]
            turns = {
                "constrained": lambda job, free=free: free(
                    replace(job, schema=prompts.RECORD_SCHEMA)
                ),
                "free": free,
            }
            timings = take_turns(self.jobs(prompts.RECORDS * self._rounds), turns).values()
            rates = ([it.decoding_rate for it in them] for them in timings)
            self._table.add("decoding under a JSON schema", f"{name} ÷ free", ratios(*rates))

    def useless_draft(self):
        timings = take_turns(self.jobs(prompts.OPEN_ENDED[: self._rounds]), self._contenders)
        rates = ([it.rate for it in timings[name]] for name in (AUTO, OFF))
        self._table.add("a draft with random weights", "Lockstep ÷ no speculation", ratios(*rates))

    def _race(self, work, jobs, contenders=None):
        timings = take_turns(jobs, contenders or self._contenders)
        assert [it.ids for it in timings[AUTO]] == [it.ids for it in timings[OFF]]
        self._report(work, {name: [it.rate for it in them] for name, them in timings.items()})
        return timings

    def _report(self, work, rates):
        for name, values in rates.items():
            self._table.add(work, f"{name}, tokens/s", values)
        self._table.add(work, "Lockstep ÷ no speculation", ratios(rates[AUTO], rates[OFF]))
        peers = [name for name in (LLAMA, IK_LLAMA) if name in rates]
        for name, peer in itertools.product((AUTO, OFF), peers):
            self._table.add(work, f"{name} ÷ {peer}", ratios(rates[name], rates[peer]))
        if peers:
            shown = AUTO, OFF, *peers[1:]
            self._table.add_bars(work, {it: ratios(rates[it], rates[LLAMA]) for it in shown})
