"""Samples one completion for each prompt of a batch in which prompts repeat."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Unpack

from torch import nn

from lockstep.client import Choice, Client, Options
from lockstep.errors import MismatchError, UnavailableError
from lockstep.training._weights import sync_weights


def sample_rollouts(
    llm: Client, model: nn.Module, prompts: Sequence[Sequence[int]], **options: Unpack[Options]
) -> list[Choice]:
    """From the model's present weights, in the order of the prompts.

    Copies of a prompt would get the same answer from one seed, so they become its `n` samples,
    which also computes the prompt only once.
    """
    served = sync_weights(llm, model)
    rows: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        rows[tuple(prompt)].append(row)
    by_count: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for prompt, own in rows.items():
        by_count[len(own)].append(prompt)

    choices: dict[int, Choice] = {}
    for count, distinct in by_count.items():
        options |= Options(n=count, adapter=served.adapter)
        reply = llm.generate(distinct, **options)
        changed = any(choice.fingerprints for choice in reply.choices)
        if changed or reply.system_fingerprint != served.info.system_fingerprint:
            raise MismatchError(
                "The server was given other weights during the rollouts. Is another trainer "
                "updating it?"
            )
        if any(choice.finish_reason == "abort" for choice in reply.choices):
            raise UnavailableError("The rollouts were cut short by a pause of the server.")
        order = [row for prompt in distinct for row in rows[prompt]]
        choices.update(zip(order, reply.choices, strict=True))
    return [choices[row] for row in range(len(prompts))]
