"""What --quantize costs: `python -m benchmarks.perplexity MODEL`. docs/quantization.md has results.

The engine scores the openings of chapters of Python's reference, which come with the interpreter.
Beside the perplexity, two figures compare each width with the stored weights token by token, and so
depend far less on the choice of text.
"""

import argparse
import math
import platform
from contextlib import closing
from pydoc_data.topics import topics
from statistics import fmean

import torch
from tokenizers import Tokenizer

from lockstep.settings import Settings
from lockstep_generator.data.request import Request
from lockstep_generator.kernels import load_kernels
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.loading import load_models


def passages(tokenizer, count, length):
    """From the first chapters that are long enough, with their line breaks undone."""
    texts = dict.fromkeys(" ".join(topics[name].split()) for name in sorted(topics))
    chapters = (tokenizer.encode(text).ids for text in texts)
    found = [tuple(ids[:length]) for ids in chapters if len(ids) >= length]
    if len(found) < count:
        raise SystemExit(f"Only {len(found)} chapters have {length} tokens.")
    return found[:count]


def score(options, quantize):
    """Every token but the first of each passage."""
    settings = Settings(
        options.model, quantize=quantize, speculate="off", max_model_len=options.length + 1
    )
    with closing(load_kernels(options.device, options.threads)) as kernels:
        models = load_models(settings, kernels)
        engine, tokens = build_engine(models, settings), []
        tokenizer = Tokenizer.from_str(models.tokenizer_json)
        for ids in passages(tokenizer, options.passages, options.length):
            engine.add(engine.accept(Request(ids, max_tokens=0, prompt_logprobs=1)))
            while engine.busy:
                for update in engine.step():
                    if update.error:
                        raise SystemExit(update.error)
                    tokens += [token for part in update.scores for token in part.tokens()]
    return tokens


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 16-bit model: a Hugging Face name or a folder")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # As in the generator: idle ones spin on the kernels' cores.

    stored = score(options, None)
    print(f"{options.model}: {len(stored)} tokens of Python {platform.python_version()}'s manual\n")
    print("| weights | perplexity | mean logprob change | same best token |\n|---|---|---|---|")
    for quantize in (None, "int8", "int4"):
        tokens = score(options, quantize) if quantize else stored
        pairs = list(zip(tokens, stored, strict=True))
        perplexity = math.exp(-fmean(token.logprob for token in tokens))
        change = fmean(abs(token.logprob - other.logprob) for token, other in pairs)
        same = fmean(token.top_ids[0] == other.top_ids[0] for token, other in pairs)
        row = quantize or "as stored", f"{perplexity:.2f}", f"{change:.3f}", f"{same:.1%}"
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
