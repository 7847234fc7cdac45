"""Reinforcement learning against Lockstep; see docs/training.md. It needs the `train` extra.

The glue for TRL is in `lockstep.training.grpo`, so that other trainers need no TRL.
"""

from lockstep.training._logprobs import exact_logprobs
from lockstep.training._weights import ServedWeights, sync_weights

__all__ = ["ServedWeights", "exact_logprobs", "sync_weights"]
