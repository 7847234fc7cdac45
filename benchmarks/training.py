"""Measures examples/grpo.py. docs/training.md has the commands and the results.

run     trains, with the example's arguments, and records the run in OUTPUT/run.json
report  compares recorded runs, and draws their rewards
speed   times an update and rollouts against TRL's own generation
"""

import argparse
import hashlib
import json
import sys
import time
from pathlib import Path
from statistics import fmean, median


def run(arguments):
    import torch
    from trl import GRPOTrainer

    from examples import grpo
    from lockstep.training.grpo import LockstepGRPOTrainer

    parser = grpo.parser()
    parser.add_argument("--compare", action="store_true", help="also run transformers' own pass")
    options = parser.parse_args(arguments)
    rollouts, gaps, cosines = hashlib.sha256(), {"float32": [], "bfloat16": []}, []

    class Recording(LockstepGRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            generated = super()._generate_single_turn(*args, **kwargs)
            rollouts.update(repr(generated).encode())
            return generated

        def _compute_loss(self, model, inputs):
            if options.compare:
                self.compare(model, inputs)
            return super()._compute_loss(model, inputs)

        def compare(self, model, inputs):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            used = mask.any(0)  # TRL pads to a multiple of 128, which only takes time.
            sampled = inputs["completion_mask"].any(0)
            batch = model, ids[:, used], mask[:, used], int(sampled.sum())

            def logprobs(trainer):
                return trainer._get_per_token_logps_and_entropies(self, *batch)[0]

            for name, found in gaps.items():
                with torch.no_grad(), torch.autocast("cpu", enabled=name == "bfloat16"):
                    gap = logprobs(GRPOTrainer) - inputs["sampling_per_token_logps"][:, sampled]
                found.append(float(gap.abs().max()))
            if self.state.global_step in (0, options.steps - 1):
                trained = [it for it in model.parameters() if it.requires_grad]
                plain, exact = (
                    torch.autograd.grad(inputs["advantages"] @ logprobs(it).sum(1), trained)
                    for it in (GRPOTrainer, LockstepGRPOTrainer)
                )
                cosines.append(
                    _dot(plain, exact) / (_dot(plain, plain) * _dot(exact, exact)) ** 0.5
                )

    with grpo.serve(options) as llm:
        trainer = Recording(**grpo.trainer_arguments(options), llm=llm)
        trainer.train()
        counts = llm.status().replicas[-1].counts
    trainer.save_model()
    (weights,) = Path(options.output).glob("*.safetensors")
    steps = [it for it in trainer.state.log_history if "reward" in it]
    record = {
        "kind": "LoRA" if options.lora else "full weights",
        "rewards": [it["reward"] for it in steps],
        "rollouts": rollouts.hexdigest()[:16],
        "checkpoint": hashlib.sha256(weights.read_bytes()).hexdigest()[:16],
        "guesses": counts["guesses"],
        "kept guesses": counts["kept_guesses"],
        "gap": max(it["sampling/sampling_logp_difference/max"] for it in steps),
        **{f"gap of transformers in {name}": max(it) for name, it in gaps.items() if it},
        "cosines in the first and last step": cosines,
    }
    (Path(options.output) / "run.json").write_text(json.dumps(record, indent=1))


def _dot(first, second):
    return sum(float((a.double() * b.double()).sum()) for a, b in zip(first, second, strict=True))


def report(arguments):
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser()
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--chart", default="docs/training.svg")
    options = parser.parse_args(arguments)
    curves = {}
    for folder in options.runs:
        record = json.loads((folder / "run.json").read_text())
        rewards = curves[record["kind"]] = record.pop("rewards")
        print(folder, record, f"reward {fmean(rewards[:3]):.2f} to {fmean(rewards[-3:]):.2f}")

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lockstep", "font.size": 9}
    figure, axes = plt.subplots(figsize=(5, 2.4), layout="constrained")
    for kind, rewards in curves.items():
        axes.plot(range(1, len(rewards) + 1), rewards, label=kind)
    axes.set(xlabel="step", ylabel="mean reward")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


def speed(arguments):
    """The contenders take turns, and every completion has the full length: no token ends it."""
    import torch
    from trl import GRPOTrainer

    from examples import grpo
    from lockstep.training import sync_weights
    from lockstep.training.grpo import LockstepGRPOTrainer

    parser = grpo.parser()
    parser.add_argument("--lengths", type=int, nargs="+", default=[48])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)

    def new(trainer, dtype="float32", **more):
        given = grpo.trainer_arguments(options)
        given["args"].model_init_kwargs = {"dtype": dtype}
        given["args"].pad_to_multiple_of = None  # TRL would pad each prompt to 128 tokens.
        made = trainer(**given, **more)
        made.model.train()
        return made

    def seconds(trainer, length):
        trainer.max_completion_length, trainer.eos_token_ids = length, []
        if isinstance(trainer, LockstepGRPOTrainer):
            with torch.no_grad():  # As an optimizer's step would, so that there is an update.
                for weight in filter(lambda it: it.requires_grad, trainer.model.parameters()):
                    weight += 1e-4
        else:
            trainer.generation_config.update(max_new_tokens=length, min_new_tokens=length)
        prompt = trainer.processing_class(grpo.prompts()[0]["prompt"]).input_ids
        group = trainer.num_generations
        started = updated = time.perf_counter()
        if isinstance(trainer, LockstepGRPOTrainer):
            sync_weights(trainer.llm, trainer.model)
            updated = time.perf_counter()
        completions, *_ = trainer._generate_single_turn([prompt] * group, None, {}, group)
        assert {len(it) for it in completions} == {length}
        return time.perf_counter() - started, updated - started

    with grpo.serve(options) as llm:
        trainers = {f"TRL in {it}": new(GRPOTrainer, it) for it in ("float32", "bfloat16")}
        trainers["Lockstep"] = new(LockstepGRPOTrainer, llm=llm)
        for trainer in trainers.values():
            seconds(trainer, 2)
        for length in options.lengths:
            times = {name: [] for name in trainers}
            for _ in range(options.repeats):
                for name, trainer in trainers.items():
                    times[name].append(seconds(trainer, length))
            ours, update = map(median, zip(*times.pop("Lockstep"), strict=True))
            print(f"{length} tokens: Lockstep {ours:.2f} s, of which the update {update:.2f} s")
            for name, pairs in times.items():
                theirs = median(whole for whole, _ in pairs)
                print(f"  {name} {theirs:.2f} s: {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    commands = {it.__name__: it for it in (run, report, speed)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](sys.argv[2:])
