"""python -m benchmarks.host: the host's time that a GPU cannot hide, beside the release's.

It needs no GPU and downloads nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.host.stub_gpu import DRAFT_WIDTH, TARGET_WIDTH
from benchmarks.release import released_tree, this_tree
from benchmarks.speed.table import ratios, spread, take_turns
from tests.support.models import write_model

HERE = Path(__file__).parent
# Each is what --speculate says, whether there is a draft, and the mean length of an answer.
WORKS = {
    "no speculation": ("off", False, None),
    "no speculation, with a queue": ("off", False, 256),
    "`auto`, with no draft": ("auto", False, None),
    "four guesses each": (4, True, None),
    "four guesses each, with a queue": (4, True, 256),
    "`auto`, with a draft": ("auto", True, None),
}


@contextmanager
def probe(environment):
    """Yields a function that runs a job in a process with that environment."""
    path = {"PYTHONPATH": environment["PYTHONPATH"] + os.pathsep + str(HERE)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, HERE / "probe.py"]
    with subprocess.Popen(command, env=environment | path, **pipes) as child:

        def run(job):
            print(json.dumps(job), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield run


def write_models(folder):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "max_position_embeddings": 8192}
    sizes["num_attention_heads"] = 2
    return [
        str(write_model(Path(folder) / str(width), 128256, hidden_size=width, **sizes))
        for width in (TARGET_WIDTH, DRAFT_WIDTH)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| work | GPU idle, ms a step | the release's | ratio | host busy, ms | the release's |")
    print("|---|---|---|---|---|---|")
    with (
        released_tree() as release,
        probe(release) as before,
        probe(this_tree()) as now,
        tempfile.TemporaryDirectory() as folder,
    ):
        target, draft = write_models(folder)
        contenders = {"now": now, "release": before}
        for name, (speculate, drafts, answer) in WORKS.items():
            settings = {"model": target, "draft": draft if drafts else None, "speculate": speculate}
            job = {"sequences": options.sequences, "steps": options.steps, "answer": answer}
            results = take_turns([job | {"settings": settings}] * options.rounds, contenders)
            idle, host = (
                [[result[measure] for result in results[each]] for each in contenders]
                for measure in ("idle", "host")
            )
            cells = map(spread, (*idle, ratios(*idle), *host))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
