"""python -m benchmarks.ranks [MODEL] [--rounds N]: two ranks of one thread beside one.

The generators run at once and take turns. Their answers and fingerprints must be the same.
"""

import argparse
import time
import uuid
from contextlib import ExitStack
from functools import partial

import psutil
from transformers import AutoTokenizer

from benchmarks.speed import prompts
from benchmarks.speed.table import Table, ratios, take_turns
from lockstep import Client
from lockstep.settings import DEFAULT_MODEL
from tests.support.stack import serve

ONE, RANKS, THREADS = "1 rank", "2 ranks", "1 rank of 2 threads"
SIZES = {
    ONE: ["--threads=1"],
    RANKS: ["--threads=1", "--tensor-parallel-size=2"],
    THREADS: ["--threads=2"],  # What two cores give with no collectives.
}
FLAGS = "--speculate=off", "--kv-cache-tokens=8192", "--log-level=warning"


def largest_rank(stack):
    """Resident bytes, shared libraries included."""
    children = psutil.Process(stack.process.pid).children(recursive=True)
    return max(it.memory_info().rss for it in children if "lockstep_generator" in it.cmdline())


def answer(client, job):
    """Its seconds, and its bits."""
    ids, count = job
    options = {"seed": 1, "ignore_eos": True, "logprobs": 5, "cache_salt": uuid.uuid4().hex}
    started = time.perf_counter()
    reply = client.generate(ids, max_tokens=count, **options)
    return time.perf_counter() - started, (reply.system_fingerprint, reply.choices[0].tokens)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    options, table = parser.parse_args(), Table()
    ids = prompts.long_prompt(AutoTokenizer.from_pretrained(options.model), 256)
    works = {"one stream of 32 tokens": ((ids[:1], 32), 32), "prefill of 256": ((ids, 1), 256)}
    with ExitStack() as running:
        stacks, contenders = {}, {}
        for size, flags in SIZES.items():
            stack = stacks[size] = running.enter_context(serve(options.model, *flags, *FLAGS))
            client = running.enter_context(Client(stack.tokenizer, stack.generator))
            contenders[size] = partial(answer, client)
        for work, (job, tokens) in works.items():
            turns = take_turns([job] * options.rounds, contenders)
            first = turns[ONE][0][1]
            assert all(bits == first for them in turns.values() for _, bits in them), work
            rates = {size: [tokens / it for it, _ in them] for size, them in turns.items()}
            for size, values in rates.items():
                table.add(work, f"{size}, tokens/s", values)
            for size in (RANKS, THREADS):
                table.add(work, f"{size} ÷ {ONE}", ratios(rates[size], rates[ONE]))
        memory = {size: largest_rank(stack) for size, stack in stacks.items()}
        for size, held in memory.items():
            table.add("the largest rank's memory", f"{size}, GB", [held / 1e9])
        table.add("the largest rank's memory", f"{RANKS} ÷ {ONE}", [memory[RANKS] / memory[ONE]])
    print(table.markdown())


if __name__ == "__main__":
    main()
