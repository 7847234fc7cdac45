"""python -m benchmarks.scoring [MODEL] [--rounds N]

Times whole evaluations, loading apart. Lockstep starts anew for each, so its cache is cold.
"""

import argparse
import time

from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks.scoring.task import task_config
from benchmarks.speed.table import Table, ratios, take_turns
from lockstep.settings import DEFAULT_DRAFT
from tests.support.stack import serve

BATCH_SIZE = 16
TOLERANCE = 0.03


def run_task(backend):
    """Seconds, and (loglikelihood, is_greedy) for every choice of every question."""
    task, started = ConfigurableTask(config=task_config()), time.perf_counter()
    results = evaluate(backend, {"shopping": task}, bootstrap_iters=0, log_samples=True)
    seconds = time.perf_counter() - started
    samples = sorted(results["samples"]["shopping"], key=lambda sample: sample["doc_id"])
    return seconds, [pair for sample in samples for pair in sample["filtered_resps"]]


def on_lockstep(model, tokenizer_backend):
    with serve(model, "--log-level=warning") as stack:
        url = f"{stack.url}/v1/completions"
        options = {"tokenizer_backend": tokenizer_backend, "batch_size": BATCH_SIZE}
        return run_task(LocalCompletionsAPI(url, model=model, **options))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_DRAFT)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    reference = HFLM(options.model, dtype="float32", device="cpu", batch_size=BATCH_SIZE)
    contenders = {
        "hf": lambda _: run_task(reference),
        "Lockstep, Hugging Face tokenizer": lambda _: on_lockstep(options.model, "huggingface"),
        "Lockstep, remote tokenizer": lambda _: on_lockstep(options.model, "remote"),
    }
    results, table = take_turns(range(options.rounds), contenders), Table()
    their_seconds, (expected, *_) = zip(*results.pop("hf"), strict=True)
    table.add("hf, float32", "seconds", their_seconds)
    agreed = True
    for name, turns in results.items():
        seconds, (scores, *later) = zip(*turns, strict=True)
        pairs = list(zip(scores, expected, strict=True))
        error = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
        differing = sum(ours[1] != theirs[1] for ours, theirs in pairs)
        table.add(name, "seconds", seconds)
        table.add(name, "speed ÷ hf's", ratios(their_seconds, seconds))
        table.add(name, f"largest difference in {len(pairs)} loglikelihoods", [error])
        greedy = sum(theirs[1] for theirs in expected)
        table.add(name, f"is_greedy flags that differ (hf sets {greedy})", [differing])
        agreed &= error < TOLERANCE and not differing and all(it == scores for it in later)
    print(table.markdown())
    raise SystemExit(0 if agreed else "The scores do not agree.")


if __name__ == "__main__":
    main()
