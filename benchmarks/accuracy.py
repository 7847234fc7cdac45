"""python -m benchmarks.accuracy [MODEL]: logprob error on llama.cpp's files, beside llama.cpp's.

The reference is transformers in float32, on the values that the file stores.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import prompts
from benchmarks.speed.gguf_file import gguf_file
from lockstep import Client
from tests.support.stack import serve

TEXTS, LENGTH = 4, 512


def scored(logits, ids):
    return torch.as_tensor(logits)[:-1].float().log_softmax(1)[range(len(ids) - 1), ids[1:]].numpy()


def reference(path, texts):
    options = {"gguf_file": path.name, "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(path.parent, **options).requires_grad_(False)
    return [scored(model(torch.tensor([ids])).logits[0], ids) for ids in texts]


def llama_cpp(path, texts):
    llama = Llama(str(path), n_ctx=LENGTH, logits_all=True, flash_attn=True, verbose=False)
    results = []
    for ids in texts:
        llama.reset()
        llama.eval(ids)
        results.append(scored(llama.scores[: len(ids)], ids))
    return results


def lockstep(path, texts):
    with (
        serve(path, "--log-level=warning") as stack,
        Client(stack.tokenizer, stack.generator) as it,
    ):
        choices = it.generate(texts, max_tokens=0, prompt_logprobs=0).choices
    return [[token.logprob for token in choice.prompt_tokens[1:]] for choice in choices]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["q8_0", "q4_k_m"])
    parser.add_argument("--files", type=Path, help="a folder to keep the GGUF files in")
    options = parser.parse_args()
    ids = prompts.long_prompt(AutoTokenizer.from_pretrained(options.model), TEXTS * LENGTH)
    texts = np.reshape(ids, (TEXTS, LENGTH)).tolist()
    print("| file | Lockstep's mean logprob error | llama.cpp's |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.weights:
            path = gguf_file(options.model, kind, options.files or Path(scratch))
            exact, *others = (np.array(it(path, texts)) for it in (reference, lockstep, llama_cpp))
            errors = " | ".join(f"{np.abs(it - exact).mean():.4f}" for it in others)
            print(f"| {kind.upper()} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
