"""python -m benchmarks.lora: what an adapter costs, and how near its logprobs are to PEFT's.

The adapters are random, and change every linear layer. Times are of the engine alone, with no
speculation and no prefix cache. The base model and the adapters take turns in that one engine,
whose passes without an adapter are those of a server that has none.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoTokenizer

from benchmarks.speed import prompts
from benchmarks.speed.table import ratios, spread, take_turns
from lockstep._service.hub import fetch
from lockstep.settings import DEFAULT_MODEL, Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.server.process import load
from tests.support.adapters import random_adapter, save_adapter
from tests.support.engines import random_ids, run_one
from tests.support.reference import reference

ADAPTERS = "a", "b", "c", "d"
# By name: how many sequences, each one's prompt, and the steps that are timed after the prompts.
WORKS = {"one stream": (1, 8, 4), "16 streams": (16, 2, 3), "prefill of 256 tokens": (1, 256, 0)}


def write_adapters(root, model, rank):
    """With an alpha of half the rank, they move logprobs about as far as fine-tuning does."""
    folder = fetch(model, None, ["model.safetensors"])
    for seed, name in enumerate(ADAPTERS):
        adapter = random_adapter(folder, seed, rank, lora_alpha=rank / 2)
        yield name, save_adapter(f"{root}/{name}", *adapter)


def seconds(engine, adapters, work):
    """Of the decoding steps or, with none, of the prefill. Sequences take the adapters in turn."""
    (count, length, steps), rng = work, random.Random(0)
    for index in range(count):
        options = {"max_tokens": 1 + steps, "ignore_eos": True}
        adapter = adapters[index % len(adapters)]
        engine.add(engine.accept(Request(random_ids(rng, length), adapter=adapter, **options)))
    if steps:
        engine.step()
    started = time.perf_counter()
    while engine.busy:
        engine.step()
    return time.perf_counter() - started


def print_costs(engine, rounds):
    print("| work | time with one adapter ÷ the base model's | with four in the batch |")
    print("|---|---|---|")
    for name, work in WORKS.items():
        mixes = [("",), ADAPTERS[:1], ADAPTERS][: 3 if work[0] > 1 else 2]
        contenders = {mix: partial(seconds, engine, mix) for mix in mixes}
        take_turns([work], contenders)  # Captures the passes.
        base, *adapted = take_turns([work] * rounds, contenders).values()
        cells = [spread(ratios(times, base), 4) for times in adapted]
        print(f"| {name} | {' | '.join([*cells, ''][:2])} |", flush=True)


def print_error(engine, model, name, folder):
    from peft import PeftModel

    prompt = tuple(prompts.long_prompt(AutoTokenizer.from_pretrained(model), 192))
    options = {"max_tokens": 64, "ignore_eos": True, "prompt_logprobs": 0, "adapter": name}
    answer = run_one(engine, Request(prompt, Sampling(seed=1), **options))
    ours = torch.tensor([it.logprob for it in answer.prompt_tokens + answer.tokens])
    ids, adapted = (
        torch.tensor([*prompt, *answer.ids]),
        PeftModel.from_pretrained(reference(model), folder),
    )

    def largest_gap():
        logprobs = adapted(ids[None]).logits[0, :-1].log_softmax(-1)
        return (logprobs.gather(1, ids[1:, None])[:, 0] - ours).abs().max()

    print(f"Largest gap to PEFT in float32, over {len(ours)} logprobs: {largest_gap():.4f}")
    with adapted.disable_adapter():
        print(f"To the base model: {largest_gap():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="like Llama, and in one file")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--accuracy", action="store_true", help="compare with PEFT; time nothing")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        lora = tuple(write_adapters(root, options.model, options.rank))
        chosen = {name: getattr(options, name) for name in ("model", "quantize", "device")}
        plain = {"speculate": "off", "no_prefix_cache": True, "kv_cache_tokens": 1024}
        engine, _ = load(Settings(lora=lora, **chosen, **plain), ExitStack())
        if options.accuracy:
            print_error(engine, options.model, *lora[0])
        else:
            print_costs(engine, options.rounds)


if __name__ == "__main__":
    main()
