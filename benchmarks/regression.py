"""python -m benchmarks.regression: this tree's CPU speed beside the release's, through the gateway.

The two servers take turns, and the benchmark fails if their ids differ.
"""

import argparse
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from transformers import AutoTokenizer

from benchmarks.release import released_tree, this_tree
from benchmarks.speed import prompts
from benchmarks.speed.contenders import Job, Server
from benchmarks.speed.table import ratios, spread, take_turns
from lockstep.settings import DEFAULT_DRAFT, DEFAULT_MODEL
from tests.support.stack import serve


def timed(server, jobs):
    """The seconds that these jobs take when sent together with a cold cache, and their ids."""
    cache = uuid.uuid4().hex
    jobs = [Job(**vars(job) | {"cache": cache}) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        started = time.perf_counter()
        ids = [timing.ids for timing in pool.map(server, jobs)]
        return time.perf_counter() - started, ids


def works(tokenizer):
    """By name: whether to speculate, and the jobs of each turn."""

    def jobs(texts, tokens, temperature=0.0):
        return [Job(prompts.chat_ids(tokenizer, it), tokens, temperature) for it in texts]

    return {
        "one stream, no speculation": (False, [[it] for it in jobs(prompts.OPEN_ENDED * 2, 24)]),
        "one stream, temperature 0.8": (True, [[it] for it in jobs(prompts.OPEN_ENDED, 96, 0.8)]),
        "edits": (True, [[it] for it in jobs(prompts.EDITS, 96)]),
        "prefill of 512 tokens": (True, [[Job(prompts.long_prompt(tokenizer, 512), 1)]] * 6),
        "16 streams of 48 tokens": (True, [jobs(prompts.CROWD, 48)] * 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--rounds", type=int, default=2)
    options, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(DEFAULT_DRAFT)
    flags = "--draft", options.draft, "--kv-cache-tokens=8192", "--device=cpu", "--log-level=error"
    with ExitStack() as cleanup:
        trees = {"now": this_tree(), "release": cleanup.enter_context(released_tree())}
        urls = {
            name: cleanup.enter_context(serve(options.model, *flags, env=tree)).url
            for name, tree in trees.items()
        }
        print("| work | speed ÷ the release's |\n|---|---|")
        for work, (speculate, turns) in works(tokenizer).items():
            servers = {name: Server(url, speculate=speculate) for name, url in urls.items()}
            contenders = {name: partial(timed, server) for name, server in servers.items()}
            take_turns(turns[:1], contenders)  # Touches the memory, and captures the passes.
            results = take_turns(turns * options.rounds, contenders).values()
            (ours, our_ids), (theirs, their_ids) = (zip(*it, strict=True) for it in results)
            assert our_ids == their_ids, f"the ids differ: {work}"
            print(f"| {work} | {spread(ratios(theirs, ours))} |", flush=True)


if __name__ == "__main__":
    main()
