"""python -m benchmarks.families [MODEL ...]: real weights against transformers in float32.

Each model scores the same texts through `lockstep serve`, and is then audited by `lockstep check`.
Where the two choose other experts, transformers is run again with Lockstep's choice.
"""

import argparse
import subprocess
from contextlib import ExitStack
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import Client
from lockstep.training._models import decoder_layers
from lockstep.training._routing import choices, choosing
from tests.support.stack import LOCKSTEP, serve

MODELS = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "EleutherAI/pythia-160m",
    "allenai/OLMo-2-0425-1B-Instruct",
)
TEXTS, LENGTH, TOLERANCE = 4, 256, 0.03


def errors_of(model, choice):
    ids = torch.tensor(choice.prompt_ids)
    expected = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return (torch.tensor([it.logprob for it in choice.prompt_tokens[1:]]) - expected).abs()


def errors_as_routed(model, choice):
    """With Lockstep's experts; and for each row, by how much transformers preferred others."""
    gaps, routing = [], torch.tensor(choice.routed_experts).transpose(0, 1)

    def note(experts):
        def hook(_router, _inputs, own):
            gaps.append(own[0].gather(1, own[2]).amin(1) - own[0].gather(1, experts).amin(1))

        return hook

    with ExitStack() as hooks:
        for chosen in filter(None, choices(decoder_layers(model), routing)):
            hooks.enter_context(chosen.router.register_forward_hook(note(chosen.experts)))
            hooks.enter_context(choosing(chosen))
        return errors_of(model, choice), torch.stack(gaps).amax(0)


def compare(name, flags):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    routed = hasattr(model.config, "num_experts_per_tok")
    chapter = " ".join(topics["specialnames"].split())[:8000]  # Of Python's reference.
    ids = AutoTokenizer.from_pretrained(name)(chapter)["input_ids"][: TEXTS * LENGTH]
    texts = torch.tensor(ids).view(TEXTS, LENGTH).tolist()
    with (
        serve(name, "--log-level=warning", *flags) as stack,
        Client(stack.tokenizer, stack.generator) as client,
    ):
        asked = {"max_tokens": 0, "prompt_logprobs": 0, "return_routed_experts": routed}
        answers = client.generate(texts, **asked).choices
        audit = subprocess.run([*LOCKSTEP, "check", stack.url], capture_output=True, text=True)
    errors = torch.cat([errors_of(model, it) for it in answers])
    print(f"{name}: `lockstep check` {'failed' if audit.returncode else 'passed'}")
    print(f"  {len(errors)} logprobs: the largest error is {errors.max():.4f}, ", end="")
    print(f"and {(errors > TOLERANCE).sum()} are over {TOLERANCE}")
    if routed:
        errors, gaps = map(
            torch.cat, zip(*(errors_as_routed(model, it) for it in answers), strict=True)
        )
        print(f"  {(gaps > 0).sum()} rows took another expert, behind by at most {gaps.max():.4f}")
        print(f"  with Lockstep's experts, the largest error is {errors.max():.4f}")
    if audit.returncode:
        print(audit.stdout, audit.stderr)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    options, flags = parser.parse_known_args()
    for name in options.models:
        compare(name, flags)


if __name__ == "__main__":
    main()
