"""python -m benchmarks.speed [WORK ...] [--weights KIND ...] [--url URL] [--chart FILE]

The table goes to stdout, and each figure to stderr as it is measured. A peer that is not
installed is left out.
"""

import argparse
import importlib.util
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import gateway
from benchmarks.speed import chart, prompts
from benchmarks.speed.ceilings import Ceilings
from benchmarks.speed.contenders import Direct, Job, LlamaCpp, Server, Transformers
from benchmarks.speed.footprint import measure_footprint, measure_start
from benchmarks.speed.gguf_file import gguf_file
from benchmarks.speed.ik_llama import IkLlamaCpp
from benchmarks.speed.races import AUTO, IK_LLAMA, LLAMA, OFF, Races
from benchmarks.speed.sampler import measure_sampler
from benchmarks.speed.table import Table, ratios, take_turns
from lockstep._service.hub import fetch
from lockstep.settings import DEFAULT_DRAFT, DEFAULT_MODEL, Settings
from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.cpu.machine import usable_cores
from lockstep_generator.models.config import read_config
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.loading import load_models
from tests.support.models import edit_weights
from tests.support.stack import serve

RACES = ("greedy", "sampled", "edits", "crowd", "prefill", "context", "schema")
WORKS = (*RACES, "overhead", "useless", "sampler", "gateway", "loading", "footprint")
WEIGHTS = ("16-bit", "q8_0", "q4_k_m")
QUANTIZED_WORKS = ("greedy", "sampled", "edits", "crowd", "prefill", "loading")
KV_CACHE_TOKENS = 8192  # So that all contenders fit in memory together.


class Bench:
    def __init__(self, options, scratch, table, kind):
        """Quantized, Lockstep and llama.cpp read one GGUF file. At 16 bits each has its own."""
        self.options, self.scratch, self.table = options, scratch, table
        self.quantized, self.model = kind != WEIGHTS[0], DEFAULT_MODEL
        table.heading = f"{kind.upper() if self.quantized else kind}, "
        self.tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        self.config = read_config(DEFAULT_MODEL, fetch(DEFAULT_MODEL, None))
        self.weights = SafetensorsCheckpoint(
            DEFAULT_MODEL, fetch(DEFAULT_MODEL, None, ["model.safetensors"])
        )
        self.weight_bytes = self.weights.parameters * self.weights.dtype.itemsize
        if self.quantized:
            self.model = self.file(kind)
            self.weight_bytes = self.model.stat().st_size

    def file(self, kind):
        return gguf_file(DEFAULT_MODEL, kind, self.options.files or self.scratch)

    def start(self, draft=DEFAULT_DRAFT):
        flags = {"draft": draft, "threads": self.options.threads, "device": "cpu"}
        flags |= {"kv-cache-tokens": KV_CACHE_TOKENS, "log-level": "warning"}
        return serve(self.model, *(f"--{name}={value}" for name, value in flags.items()))

    def races_on(self, stack, peers=None):
        contenders = {AUTO: Server(stack.url), OFF: Server(stack.url, speculate=False)}
        contenders |= peers or {}
        take_turns([Job(prompts.chat_ids(self.tokenizer, "Hello!"), 8)], contenders)
        return Races(self.table, self.tokenizer, contenders, self.options.rounds)

    def races(self, works):
        peers, threads = {url: Server(url) for url in self.options.url}, self.options.threads
        if not self.options.no_peers and importlib.util.find_spec("llama_cpp"):
            path = self.model if self.quantized else self.file("f16")
            peers = {LLAMA: LlamaCpp(path, threads, self.config.end_token_ids)} | peers
        ceilings = Ceilings(threads)
        with ExitStack() as cleanup, self.start() as stack:
            if self.quantized and LLAMA in peers and importlib.util.find_spec("ik_llama_cpp"):
                fork = IkLlamaCpp(self.model, threads, self.config.end_token_ids)
                peers[IK_LLAMA] = cleanup.enter_context(closing(fork))
            races = self.races_on(stack, peers)
            steps = {
                "greedy": lambda: races.greedy(ceilings, self.weight_bytes, self.transformers()),
                "sampled": races.sampled,
                "edits": races.edits,
                "crowd": races.crowd,
                "prefill": lambda: races.prefill(
                    ceilings, 0 if self.quantized else self.prefill_weights()
                ),
                "context": races.long_context,
                "schema": races.schema,
            }
            for work in works:
                steps[work]()

    def prefill_weights(self):
        """How many a prompt's token meets: not the head's, nor those after the last attention."""
        c, last = self.config, self.config.layers[-1]
        attended, inner = (
            last.mixer.heads * last.mixer.head_dim,
            last.feed_forward.intermediate_size,
        )
        skipped = c.vocab_size + attended + 3 * inner
        return self.weights.parameters - skipped * c.hidden_size

    def transformers(self):
        if self.options.no_peers or self.options.no_transformers or self.quantized:
            return {}
        target, draft = map(AutoModelForCausalLM.from_pretrained, (DEFAULT_MODEL, DEFAULT_DRAFT))
        return {
            "transformers": Transformers(target),
            "transformers, assistant_model": Transformers(target, draft),
        }

    def overhead(self):
        settings = Settings(DEFAULT_MODEL, draft=DEFAULT_DRAFT, kv_cache_tokens=KV_CACHE_TOKENS)
        with ExitStack() as cleanup:
            torch.set_num_threads(1)  # As in the generator: idle ones spin on the kernels' cores.
            cleanup.callback(torch.set_num_threads, self.options.threads)
            kernels = cleanup.enter_context(closing(load_kernels("cpu", self.options.threads)))
            engine = build_engine(load_models(settings, kernels), settings)
            stack = cleanup.enter_context(self.start())
            contenders = {"gateway": Server(stack.url), "engine": Direct(engine)}
            jobs = self.races_on(stack).jobs(prompts.OPEN_ENDED * 2)
            rates = ([it.rate for it in them] for them in take_turns(jobs, contenders).values())
        self.table.add("through the gateway", "÷ the engine called directly", ratios(*rates))

    def useless(self):
        def scramble(weights):
            generator = torch.Generator().manual_seed(0)
            for weight in weights.values():
                weight.normal_(std=0.05, generator=generator)

        fetch(DEFAULT_DRAFT, None, ["model.safetensors"])
        folder = shutil.copytree(fetch(DEFAULT_DRAFT, None), self.scratch / "useless")
        with self.start(edit_weights(folder, scramble)) as stack:
            self.races_on(stack).useless_draft()

    def sampler(self):
        measure_sampler(
            self.table, self.config.vocab_size, self.options.threads, self.options.rounds
        )

    def gateway(self):
        ways = {"the generator's own service": False, "one token a message": True}
        turns = {
            name: lambda _, it=it: gateway.measure(seconds=5, singly=it).tokens_per_second
            for name, it in ways.items()
        }
        for name, rates in take_turns(range(3), turns).items():
            self.table.add("256 streams from a scripted model", f"{name}, tokens/s", rates)

    def loading(self):
        measure_start(self.table, self.start, self.weight_bytes)

    def footprint(self):
        token_bytes = sum(
            2 * it.mixer.kv_heads * it.mixer.head_dim * 2 for it in self.config.layers
        )
        measure_footprint(self.table, self.start, token_bytes)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}")
    parser.add_argument("--url", action="append", default=[], help="another server of the model")
    parser.add_argument("--no-peers", action="store_true", help="no llama.cpp or transformers")
    parser.add_argument("--no-transformers", action="store_true", help="it is by far the slowest")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--files", type=Path, help="a folder to keep the GGUF files in")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, help="for works with few prompts")
    parser.add_argument("--chart", type=Path, help="where to write the chart")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"there is no work called {unknown.pop()}")
    works = [work for work in WORKS if work in (options.works or WORKS)]

    torch.set_num_threads(options.threads)
    table = Table()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.weights:
            bench = Bench(options, Path(scratch), table, kind)
            own = [work for work in works if not bench.quantized or work in QUANTIZED_WORKS]
            if races := [work for work in own if work in RACES]:
                bench.races(races)
            for work in own[len(races) :]:
                getattr(bench, work)()
    print(table.markdown())
    if options.chart and table.bars:
        title = f"{DEFAULT_MODEL.partition('/')[2]}, {options.threads} threads"
        chart.draw(table.bars, title, options.chart)


if __name__ == "__main__":
    main()
