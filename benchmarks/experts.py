"""python -m benchmarks.experts [MODEL] [--rounds N]: a mixture of experts beside transformers.

Lockstep answers through its gateway with no speculation. transformers runs in this process, in
bfloat16 and in float32, and each ratio is against whichever was faster in that turn.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import prompts
from benchmarks.speed.ceilings import Ceilings
from benchmarks.speed.contenders import Direct, Job, Server
from benchmarks.speed.table import Table, ratios, take_turns
from lockstep.settings import Settings
from lockstep_generator.kernels.cpu.machine import usable_cores
from lockstep_generator.server.process import load
from tests.support.stack import serve

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
OURS = "Lockstep"


def active_bytes(model):
    """What one token reads, in 16 bits. The embedding counts only as the head."""
    config, sizes = model.config, {name: it.numel() for name, it in model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    unread = experts * (1 - config.num_experts_per_tok / config.num_local_experts)
    unread += 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    return 2 * (sum(sizes.values()) - unread)


def served(server, jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert [len(it.ids) for it in pool.map(server, jobs)] == [it.max_tokens for it in jobs]


def generated(model, tokenizer, jobs):
    batch = tokenizer.pad({"input_ids": [job.ids for job in jobs]}, return_tensors="pt")
    count = jobs[0].max_tokens
    model.generate(**batch, min_new_tokens=count, max_new_tokens=count, do_sample=False)


def seconds(contender, jobs):
    started = time.perf_counter()
    contender(jobs)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options, table = parser.parse_args(), Table()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    models = {
        f"transformers, {it}": AutoModelForCausalLM.from_pretrained(options.model, dtype=it)
        for it in ("bfloat16", "float32")
    }
    torch.set_num_threads(cores := usable_cores())

    def questions(texts, count):
        return [Job(tokenizer(text)["input_ids"], count) for text in texts]

    one = questions(prompts.OPEN_ENDED[:1], 32)
    works = {
        "one stream of 32 tokens": (one, 32),
        "16 streams of 24 tokens, in total": (questions(prompts.CROWD, 24), 16 * 24),
        "prefill of 512 tokens": ([Job(prompts.long_prompt(tokenizer, 512), 1)], 512),
    }
    with serve(options.model, "--speculate=off", "--log-level=warning") as stack:
        server, ceilings = Server(stack.url, ignore_eos=True), Ceilings(cores)
        contenders = {OURS: partial(served, server)}
        contenders |= {name: partial(generated, it, tokenizer) for name, it in models.items()}
        timed = {name: partial(seconds, it) for name, it in contenders.items()}
        take_turns([questions(prompts.CROWD[:2], 2)], timed)
        for work, (jobs, tokens) in works.items():
            turns = take_turns([jobs] * options.rounds, timed)
            rates = {name: [tokens / it for it in them] for name, them in turns.items()}
            for name, values in rates.items():
                table.add(work, f"{name}, tokens/s", values)
            faster = list(map(max, *(rates[name] for name in models)))
            table.add(work, "Lockstep ÷ the faster", ratios(rates[OURS], faster))

        size = active_bytes(next(iter(models.values())))
        table.add("one stream", "active weights, GB", [size / 1e9])
        torch.set_num_threads(1)
        engine, _ = load(Settings(model=options.model, speculate="off"), ExitStack())
        for name, contender in (("through the gateway", server), ("by the engine", Direct(engine))):
            shares, bandwidths = [], []
            for _ in range(2 * options.rounds + 1):
                before, rate = ceilings.bytes_a_second(), contender(one[0]).decoding_rate
                bandwidths.append((before + ceilings.bytes_a_second()) / 2)
                shares.append(rate * size / bandwidths[-1])
            table.add("one stream", "memory bandwidth, GB/s", [it / 1e9 for it in bandwidths])
            table.add("one stream", f"weights read {name} ÷ that", shares)
    print(table.markdown())


if __name__ == "__main__":
    main()
