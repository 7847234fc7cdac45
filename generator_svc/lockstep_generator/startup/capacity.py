"""Sizes the context and the KV cache from the settings and the memory that is free."""

from dataclasses import dataclass

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.slots import PAGE_SIZE, pages_for
from lockstep_generator.kernels.interface import Kernels

_WORKING_BYTES = 2**29  # Activations, logits and the like.


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    pages: int


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def plan_capacity(
    settings: Settings,
    context_length: int,
    free: int,
    weight_bytes: int,
    bytes_a_token: int,
    share: float = Kernels.cache_share,
) -> Capacity:
    """The cache takes its `share` of the memory that the weights leave.

    It always has room for one whole sequence, so the oldest can always go on.
    """
    length, tokens = settings.max_model_len, settings.kv_cache_tokens
    if length is not None and length > context_length:
        raise StartupError(
            f"--max-model-len is {length}, but the model's context is {context_length} tokens."
        )
    if length is not None and tokens is not None and length > tokens:
        raise StartupError(
            f"--kv-cache-tokens is {tokens}, too few for one sequence of --max-model-len {length}."
        )
    length = length or min(context_length, tokens or context_length)

    spare = free - weight_bytes - _WORKING_BYTES
    if spare <= 0:
        raise StartupError(
            f"Too little memory: the model needs {_gigabytes(weight_bytes + _WORKING_BYTES)} "
            f"and {_gigabytes(free)} is free."
        )
    if tokens is None:
        # Replicas start together, so the others' weights may not be in memory yet.
        left = spare - (settings.replicas - 1) * (weight_bytes + _WORKING_BYTES)
        affordable = int(left * share / settings.replicas) // bytes_a_token
        tokens = max(length, min(affordable, settings.max_num_seqs * length))
    pages = pages_for(tokens)
    if pages * PAGE_SIZE * bytes_a_token > spare:
        flag = "--kv-cache-tokens" if settings.kv_cache_tokens else "--max-model-len"
        raise StartupError(
            f"Too little memory: a KV cache of {tokens} tokens needs "
            f"{_gigabytes(tokens * bytes_a_token)} and the model leaves {_gigabytes(spare)}, "
            f"so set {flag} below {spare // bytes_a_token // PAGE_SIZE * PAGE_SIZE}."
        )
    return Capacity(length, pages)
