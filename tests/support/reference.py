"""transformers in float32, as the measure of what is right."""

import torch
from transformers import AutoModelForCausalLM

from lockstep_generator.data.request import Request
from tests.support.engines import run_one


def reference(model):
    """Only its eager attention has soft caps, and only its eager experts take any width."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options = {"dtype": torch.float32, **eager}
    return AutoModelForCausalLM.from_pretrained(model, **options).requires_grad_(False)


def largest_error(engine, model, prompt, max_tokens):
    request = Request(
        tuple(prompt), max_tokens=max_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    return error_of(run_one(engine, request), model, prompt)


def error_of(answer, model, prompt):
    """The largest, over the prompt's tokens, generated ones, and the alternatives to each."""
    expected = reference(model)(torch.tensor([[*prompt, *answer.ids]])).logits[0].log_softmax(-1)
    errors = [
        row[[it.id, *it.top_ids]] - torch.tensor([it.logprob, *it.top_logprobs])
        for row, it in zip(expected[:-1], answer.prompt_tokens + answer.tokens, strict=True)
    ]
    return torch.cat(errors).abs().max().item()
