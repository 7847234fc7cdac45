"""Right as well as repeatable: the engine against transformers in float32."""

import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoTokenizer

from lockstep.settings import DEFAULT_DRAFT
from lockstep_generator.data.request import Request, Sampling
from tests.support.engines import random_ids, run
from tests.support.models import write_model
from tests.support.reference import largest_error, reference

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": torch.bfloat16}, 0.03),
        ({"dtype": torch.float16}, 0.03),
        ({"shards": 3}, 1e-3),
        ({"tie_word_embeddings": True, "num_key_value_heads": 6}, 1e-3),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 1e-3),
        ({"rope_scaling": LLAMA3_ROPE}, 1e-3),
    ],
    ids=str,
)
def test_tiny_models(workshop, tmp_path, options, tolerance):
    model = str(write_model(tmp_path, **{"dtype": torch.float32} | options))
    prompt = random_ids(random.Random(0), 150)
    assert largest_error(workshop.engine(model=model), model, prompt, 20) < tolerance


def test_real_weights(workshop):
    text = "Write about lighthouses, tides and the year 1854, with some code: `x = [1, 2]`. " * 14
    chat = [{"role": "user", "content": text}]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_DRAFT)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert largest_error(workshop.engine(model=DEFAULT_DRAFT), DEFAULT_DRAFT, prompt, 48) < 0.03


@pytest.mark.parametrize(("draft", "top_k"), [("good", 0), ("useless", 6)])
def test_sampled_paths_follow_the_models_distribution(workshop, target, drafts, draft, top_k):
    """vLLM #54282. Whole paths of three tokens, so the guessed positions count, and their links."""
    prompt, count, temperature, model = (9, 8, 7), 5000, 0.8, reference(target)
    paths = {(): 1.0}
    for _ in range(3):
        logits = model(torch.tensor([[*prompt, *path] for path in paths])).logits[:, -1]
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        rows = (logits.double() / temperature).softmax(-1).tolist()
        paths = {
            (*path, token): chance * p
            for (path, chance), row in zip(paths.items(), rows, strict=True)
            for token, p in enumerate(row)
            if chance * p * count >= 5
        }

    engine = workshop.engine(draft=drafts[draft], speculate=2, max_num_seqs=64)
    requests = [
        Request(prompt, Sampling(seed, temperature, top_k), max_tokens=4, ignore_eos=True)
        for seed in range(count)
    ]
    answers = run(engine, requests)
    seen = Counter(tuple(answer.ids[:3]) for answer in answers)
    observed, expected = [seen[path] for path in paths], [p * count for p in paths.values()]
    assert len(paths) > 40
    assert sum(answer.sequence.guesses for answer in answers) > count
    rest = count - sum(observed), count - sum(expected)
    assert chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue > 0.001
