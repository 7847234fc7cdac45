"""python -m benchmarks.update [MODEL] [--rounds N]

Times a weight update against a restart of `lockstep serve`, each up to the first answer under the
new weights. The files are in the page cache and the kernels are compiled, for both. As in training,
each update follows some rollouts.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from benchmarks.speed.table import Table, ratios
from lockstep import Client
from lockstep._service.hub import fetch
from lockstep.settings import DEFAULT_MODEL
from lockstep_generator.models.formats.safetensors import weight_files
from tests.support.stack import serve

ROLLOUT_SECONDS = 20


def read_tensors(folder):
    """In this process's own memory, as a trainer has them."""
    files = [load_file(folder / file) for file in weight_files(folder)]
    return {name: tensor.clone() for file in files for name, tensor in file.items()}


def write_trained(original, tensors, folder):
    """The same model with other norms, which is all that it takes to change every answer."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    changed = {name: it * 1.01 for name, it in tensors.items() if it.ndim == 1}
    save_file(tensors | changed, folder / "model.safetensors")
    os.sync()
    return folder


def first_answer(client):
    result = client.generate("The capital of France is", max_tokens=1, seed=1, logprobs=5)
    return result.system_fingerprint, result.choices[0].tokens


def resident_gib(stack):
    processes = psutil.Process(stack.process.pid).children(recursive=True)
    return sum(process.memory_info().rss for process in processes) / 2**30


@contextmanager
def served(model, *flags):
    with serve(model, *flags) as stack, Client(stack.tokenizer, stack.generator) as client:
        yield stack, client


def restart_seconds(model):
    started = time.perf_counter()
    with served(model) as (_, client):
        first_answer(client)
        return time.perf_counter() - started


def roll_out(client):
    end = time.perf_counter() + ROLLOUT_SECONDS
    while time.perf_counter() < end:
        client.generate("Once upon a time", n=4, max_tokens=8)


def one_round(start, updates):
    """Seconds for a restart, an update to other weights, and one back; then the memory gained."""
    seconds, resident = [restart_seconds(start)], []
    with served(start, "--allow-updates") as (stack, client):
        answers = [first_answer(client)]
        for weights in updates:
            roll_out(client)
            resident.append(resident_gib(stack))
            started = time.perf_counter()
            client.update_weights(weights)
            answers.append(first_answer(client))
            seconds.append(time.perf_counter() - started)
        assert answers[0] == answers[2] != answers[1], "an update is not a fresh start"
        return *seconds, resident_gib(stack) - resident[0]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    original = fetch(options.model, None)
    fetch(options.model, None, weight_files(original))
    tensors = read_tensors(original)
    with tempfile.TemporaryDirectory() as scratch:
        trained = write_trained(original, tensors, Path(scratch, "trained"))
        with serve(trained, "--allow-updates"):
            pass  # Compiles the kernels, if this is the first start.
        orders = {
            ("tensors", "a folder"): (trained, (tensors, trained)),
            ("a folder", "tensors"): (original, (trained, tensors)),
        }
        rounds = [[one_round(*it) for it in orders.values()] for _ in range(options.rounds)]

    table = Table()
    for sources, results in zip(orders, zip(*rounds, strict=True), strict=True):
        restart, *updates, growth = map(list, zip(*results, strict=True))
        table.add("restart", "seconds", restart)
        for place, source, seconds in zip(("first", "second"), sources, updates, strict=True):
            table.add(f"{place} update, from {source}", "seconds", seconds)
            table.add(f"{place} update, from {source}", "of a restart", ratios(seconds, restart))
        table.add("both updates", "GiB more resident afterwards", growth)
    print(table.markdown())


if __name__ == "__main__":
    main()
