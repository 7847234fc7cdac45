"""Windowed perplexity beside transformers': `python -m benchmarks.windows MODEL`.

The text is the opening of Python's reference, which comes with the interpreter.
docs/evaluation.md has results.
"""

import argparse
import math
import platform
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import LLM


@torch.no_grad()
def reference_perplexity(model, ids, window, stride):
    """By the model's own loss, with the labels that an earlier window scored masked out.

    Also returns the number of tokens scored.
    """
    loss, count, done = 0.0, 0, 0
    for start in range(0, len(ids), stride):
        inputs = torch.tensor([ids[start : start + window]])
        labels = inputs.clone()
        labels[:, : done - start] = -100
        if scored := int((labels[:, 1:] != -100).sum()):
            loss += model(inputs, labels=labels).loss.item() * scored
        count, done = count + scored, start + inputs.shape[1]
        if done == len(ids):
            break
    return math.exp(loss / count), count


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or a folder")
    parser.add_argument("--characters", type=int, default=12_000)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--stride", type=int, default=512)
    options = parser.parse_args(argv)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[: options.characters]

    with LLM(options.model, speculate="off") as llm:
        found = llm.perplexity(text, window=options.window, stride=options.stride)
    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    expected, count = reference_perplexity(model, ids, options.window, options.stride)
    print(f"{options.model}: {len(ids)} tokens of Python {platform.python_version()}'s manual")
    print(f"Lockstep:     {found.perplexity:.5f} over {found.token_count} tokens")
    print(f"transformers: {expected:.5f} over {count} tokens")
    print(f"difference:   {abs(found.perplexity / expected - 1):.5%}")
    print(f"bits a byte:  {found.bits_per_byte:.4f}")


if __name__ == "__main__":
    main()
