"""What the engines are asked to decode."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

# Two models with random weights agree only through the noise that they share. This flattens their
# logits until a draft is often right, as a trained one is. The table gives the share that was kept.
_DRAFT_TEMPERATURE = 4.0
_BESIDE_PREFILL = 16


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: tuple[int, ...]  # Of each decoding sequence's prompt.
    temperature: float = 0.0
    top_p: float = 1.0
    guesses: int = 0  # From the draft, for each sequence in each step.
    arriving: int = 0  # The length of a new prompt that is prefilled in each step.

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """The same in every workload, so that a prefix cache spares all but the first prefill."""
        return [
            random.Random(index).choices(range(vocab_size), k=length)
            for index, length in enumerate(self.lengths)
        ]


def workloads(batches: Sequence[int], prompt: int, context: int, guesses: int) -> list[Workload]:
    """Each kind at every batch size, then a long context in a large batch and beside a prefill."""
    kinds = {
        "greedy": {},
        "top-p 0.9": {"temperature": 1.0, "top_p": 0.9},
        f"a draft, {guesses} guesses": {"temperature": _DRAFT_TEMPERATURE, "guesses": guesses},
    }
    most, long = max(batches), f"one at {context:,} tokens"
    few = (prompt,) * min(most, _BESIDE_PREFILL)
    return [
        *(Workload(name, (prompt,) * n, **kind) for name, kind in kinds.items() for n in batches),
        Workload(f"greedy, {long}", (*(prompt,) * (most - 1), context)),
        Workload("beside a prefill", few, arriving=prompt),
        Workload(f"beside a prefill, {long}", (*few[1:], context), arriving=prompt),
    ]
