"""What the log and the caller are told when a step raises."""

import logging

import torch

from lockstep.errors import LockstepError, OverloadedError

logger = logging.getLogger(__name__)


def report(cause: Exception) -> LockstepError:
    if isinstance(cause, torch.OutOfMemoryError):
        logger.error("a step ran out of device memory")
        return OverloadedError("The generator ran out of device memory.")
    logger.error("a step failed", exc_info=cause)
    return LockstepError("The generator failed.")
