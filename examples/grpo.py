"""Teaches a small model to write in capitals, by TRL's GRPO with Lockstep's rollouts.

    python examples/grpo.py out/full
    python examples/grpo.py out/lora --lora

The same command always gives the same rollouts and the same checkpoint, with any --speculate
or --draft.
"""

import argparse

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

import lockstep
from lockstep.training.grpo import LockstepGRPOTrainer

PLACES = ["HARBOR", "CITY", "FARM", "SCHOOL", "MOUNTAIN", "LIBRARY", "ISLAND", "STATION"]
SIGNS = ["NEWS", "NOTICE", "WARNING", "RULES"]


def prompts():
    return Dataset.from_list([{"prompt": f"{place} {sign}:"} for sign in SIGNS for place in PLACES])


def capitals(completions, **_):
    """The share of each completion's characters that are capital letters."""
    return [sum(map(str.isupper, text)) / max(len(text), 1) for text in completions]


def parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="the folder for the trained model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true", help="train an adapter of rank 16")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument(
        "--dtype", help="to serve in; float32 for full weights, whose steps bfloat16 rounds away"
    )
    parser.add_argument("--speculate", default="auto", help="auto, off, or a number of guesses")
    parser.add_argument("--draft", help="a draft model; without one, n-gram lookup guesses")
    return parser


def trainer_arguments(options):
    """All of them are `GRPOTrainer`'s own."""
    config = GRPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=1e-3 if options.lora else 5e-5,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=48,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return {
        "model": options.model,
        "reward_funcs": capitals,
        "args": config,
        "train_dataset": prompts(),
        "peft_config": adapter if options.lora else None,
    }


def serve(options):
    return lockstep.LLM(
        options.model,
        dtype=options.dtype or ("auto" if options.lora else "float32"),
        speculate=options.speculate,
        draft=options.draft,
        max_model_len=256,
    )


def main():
    options = parser().parse_args()
    with serve(options) as llm:
        trainer = LockstepGRPOTrainer(**trainer_arguments(options), llm=llm)
        trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
