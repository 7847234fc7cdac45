"""A scored prompt's logits are scaled as sampling scales them, over many slices."""

import torch

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import PADDING
from lockstep_generator.kernels.interface import Rows
from tests.support import kernels as call
from tests.support.kernels import assert_same_bits, randn

TEMPERATURES = 0.7, 1.9, 1e-4


def test_only_rows_that_score_a_prompt_get_the_bits_that_sampling_leaves(kernels, on_gpu):
    size = 151936 if on_gpu else 9001
    logits = 4 * randn(7, size)
    rollouts = [Request((1,), Sampling(1, it), processed_logprobs=True) for it in TEMPERATURES]
    *_, processed = call.sample(kernels, logits[:3], rollouts)

    other = Sampling(temperature=0.3, min_p=0.5)
    scored = [
        Request((1, 2), other, prompt_logprobs_temperature=it) for it in (*TEMPERATURES, 1.0, 0.0)
    ]
    # The last two rows are padding, and one that samples.
    slots, positions = [0, 1, 2, 3, 4, PADDING, 0], [0, 0, 0, 0, 0, PADDING, 1]
    rows = Rows(call.integers(kernels, slots), call.integers(kernels, positions))
    scaled = call.put(kernels, logits, torch.float32)
    kernels.scale_prompt_logits(scaled, call.filled_slots(kernels, scored, size), rows)
    assert_same_bits(scaled.cpu(), torch.cat((processed, logits[3:])))
