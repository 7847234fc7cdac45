"""What the log and the caller are told when a step raises."""

import logging

import torch

from lockstep.errors import LockstepError, OverloadedError

logger = logging.getLogger(__name__)


class DeviceLostError(Exception):
    """No step of this process can succeed again. The message is one sentence."""


def is_out_of_memory(cause: Exception) -> bool:
    """Only torch's GPU allocator has a type for it; its CPU's, CUDA and Triton have words."""
    words = "out of memory", "can't allocate memory"
    return isinstance(cause, torch.OutOfMemoryError | MemoryError) or (
        isinstance(cause, RuntimeError) and any(each in str(cause) for each in words)
    )


def report(cause: Exception) -> LockstepError:
    if is_out_of_memory(cause):
        logger.error("a step ran out of device memory")
        return OverloadedError("The generator ran out of device memory.")
    logger.error("a step failed", exc_info=cause)
    return LockstepError("The generator failed.")
