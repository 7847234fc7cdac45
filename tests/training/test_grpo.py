import re

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from trl import GRPOTrainer

from examples import grpo
from lockstep import LLM
from lockstep.errors import InvalidRequestError
from lockstep.training._rollouts import sample_rollouts
from lockstep.training.grpo import LockstepGRPOTrainer

GAP = "sampling/sampling_logp_difference/max"


def new_trainer(llm, folder, output, lora=False, more=(), **settings):
    """The example's, for two steps, with a `seen` list of each batch's completions.

    With `more` arguments the prompts may be chats, which the example's reward does not read.
    """
    flags = [str(output), "--model", folder, "--steps", "2", *["--lora"] * lora]
    arguments, seen = grpo.trainer_arguments(grpo.parser().parse_args(flags)), []
    changes = {"max_completion_length": 24, "learning_rate": 3e-3, "disable_tqdm": True} | settings
    vars(arguments["args"]).update(changes)

    def reward(completions, completion_ids, **_):
        seen.append(completion_ids)
        return [sum(ids) % 7 for ids in completion_ids]

    arguments["reward_funcs"] = [reward] if more else [arguments["reward_funcs"], reward]
    trainer = LockstepGRPOTrainer(**arguments | dict(more), llm=llm)
    trainer.seen = seen
    return trainer


def logged(trainer, name):
    return [it[name] for it in trainer.state.log_history if name in it]


def checkpoint(folder):
    (file,) = folder.glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("lora", [False, True])
def test_the_example_repeats_itself_with_a_draft_and_after_a_resume(folder, tmp_path, lora):
    def train(name, llm, resume=None):
        trainer = new_trainer(
            llm, folder, tmp_path / name, lora, save_strategy="steps", save_steps=1
        )
        trainer.train(resume_from_checkpoint=resume)
        assert logged(trainer, GAP) == [0, 0]
        return trainer.seen, checkpoint(tmp_path / name / "checkpoint-2")

    with LLM(folder, speculate="off", threads=1) as llm:
        rollouts, weights = train("plain", llm)
        halfway = tmp_path / "plain" / "checkpoint-1"
        assert train("resumed", llm, str(halfway)) == (rollouts[1:], weights)
    with LLM(folder, draft=folder, speculate=3, threads=1) as llm:
        assert train("drafted", llm) == (rollouts, weights)
        assert llm.status().replicas[-1].counts["kept_guesses"] > 0

    assert len({tuple(ids) for step in rollouts for ids in step}) == 16
    (first,), (second,) = (
        it.glob("*.safetensors") for it in (halfway, halfway.with_name("checkpoint-2"))
    )
    before, after = load_file(first), load_file(second)
    assert not any(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("lora", [False, True])
def test_the_gap_is_zero_with_trls_other_features(llm, folder, tmp_path, lora):
    chats = [[{"role": "user", "content": "Hello" * count}] for count in range(1, 5)]
    data = Dataset.from_dict({"prompt": chats})
    trainer = new_trainer(
        *(llm, folder, tmp_path, lora, {"train_dataset": data, "eval_dataset": data}),
        **{"temperature": 1.9, "beta": 0.1, "num_iterations": 2, "entropy_coef": 0.01},
        **{"num_generations": 2, "gradient_checkpointing": True},
    )
    trainer.eos_token_ids += list(range(100, 130))  # So that completions differ in length.
    trainer.train()
    assert len({len(ids) for ids in trainer.seen[0]}) > 2
    assert logged(trainer, GAP) == [0, 0]
    assert logged(trainer, "kl")[1] > logged(trainer, "kl")[0]
    if lora:
        assert logged(trainer, "kl")[0] == 0

    first, second = trainer.evaluate(), trainer.evaluate()
    assert first[f"eval_{GAP}"] == 0
    assert first["eval_reward"] == second["eval_reward"]


def test_a_padded_batch_matches_trls_own_pass(llm, folder, tmp_path):
    trainer = new_trainer(llm, folder, tmp_path, temperature=0.8)
    model = trainer.model.eval()
    ids = torch.randint(3, 200, (4, 12), generator=torch.Generator().manual_seed(0))
    # Prompts of 6 columns. The last two rows' completions are masked, as truncated ones can be.
    rows = ["111111111100", "000111111111", "001111000000", "000001000000"]
    mask = torch.tensor([list(map(int, row)) for row in rows])

    results = []
    for kind in (GRPOTrainer, LockstepGRPOTrainer):
        logprobs, entropies, _ = kind._get_per_token_logps_and_entropies(
            trainer, model, ids, mask, 6, compute_entropy=True
        )
        parts = torch.autograd.grad((logprobs + entropies).sum(), list(model.parameters()))
        results.append((logprobs, entropies, torch.cat([it.flatten() for it in parts])))
    theirs, ours = results
    torch.testing.assert_close(ours[:2], theirs[:2], atol=0.03, rtol=0)
    assert torch.cosine_similarity(ours[2], theirs[2], 0) > 0.999


def test_copies_of_a_prompt_get_samples_of_their_own(llm, folder, tmp_path):
    model, a, b = new_trainer(llm, folder, tmp_path).model, [5, 6], [7]
    prompts = [a, b, a, a, b, [8], a]
    choices = sample_rollouts(llm, model, prompts, seed=1, max_tokens=8, ignore_eos=True)
    assert [it.prompt_ids for it in choices] == prompts
    assert len({tuple(token.id for token in it.tokens) for it in choices}) == len(prompts)


def test_seeds_differ_by_run_and_by_step_and_within_one(llm, folder, tmp_path):
    seeds = []
    for seed in (1, 2):
        trainer = new_trainer(llm, folder, tmp_path, seed=seed)
        trainer.model.train()
        for trainer.state.global_step in (0, 0, 1):
            seeds.append(trainer._next_seed())
    assert len(set(seeds)) == 6


@pytest.mark.parametrize(
    "setting",
    [
        {"top_p": 0.9},
        {"top_k": 5},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1},
        {"use_vllm": True},
        {"generation_kwargs": {"num_beams": 2}},
        {"neftune_noise_alpha": 5.0},
    ],
    ids=lambda it: next(iter(it)),
)
def test_settings_that_cannot_be_honoured_are_named(llm, folder, tmp_path, setting):
    ((name, value),) = setting.items()
    with pytest.raises(InvalidRequestError, match=re.escape(f"{name}={value}")):
        new_trainer(llm, folder, tmp_path, **setting)
