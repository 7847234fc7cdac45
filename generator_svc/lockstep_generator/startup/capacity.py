"""Sizes the context and the KV cache from the settings and the memory that is free."""

import logging
from dataclasses import dataclass

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.slots import PAGE_SIZE, pages_for
from lockstep_generator.kernels.interface import Kernels

logger = logging.getLogger(__name__)

_WORKING_BYTES = 2**29  # Activations and other buffers.
_LEAST_CONTEXT = 2  # One token of prompt, and one of answer.


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    pages: int


def plan_capacity(
    settings: Settings,
    context_length: int,
    free: int,
    weight_bytes: int,
    bytes_a_token: int,
    share: float = Kernels.cache_share,
) -> Capacity:
    """The cache takes its `share` of the memory that the weights leave.

    It always has room for one whole sequence, so the oldest can always go on. `bytes_a_token` is
    for keys and values, and `settings.replicas` counts the replicas on this device.
    """
    _check_flags(settings, context_length)
    tokens = settings.kv_cache_tokens
    length = settings.max_model_len or min(context_length, tokens or context_length)
    token_bytes = bytes_a_token + _score_bytes(settings.max_logprobs)
    model_bytes = weight_bytes + _WORKING_BYTES
    spare = free - model_bytes
    most = _whole_pages(spare // token_bytes)
    if most <= 0:
        raise StartupError(
            f"Too little memory: the model needs {_gigabytes(model_bytes)} "
            f"and {_gigabytes(free)} is free."
        )

    if tokens is None:
        # Replicas start together, so the others' weights may not be in memory yet.
        left = free - settings.replicas * model_bytes
        budget = _whole_pages(int(left * share / settings.replicas) // token_bytes)
        if length > most and settings.max_model_len is None and budget > 0:
            length = budget
            _warn_of_cut(length, context_length, f"only {_gigabytes(free)} of memory is free")
        tokens = max(length, min(budget, settings.max_num_seqs * length))
    if tokens > most:
        flag = "--kv-cache-tokens" if settings.kv_cache_tokens else "--max-model-len"
        raise StartupError(
            f"Too little memory: a KV cache of {tokens} tokens needs "
            f"{_gigabytes(tokens * token_bytes)} and the model leaves {_gigabytes(spare)}, "
            f"so set {flag} below {most}."
        )
    if settings.max_model_len is None and settings.kv_cache_tokens and length < context_length:
        _warn_of_cut(length, context_length, f"--kv-cache-tokens is {tokens}")
    return Capacity(length, pages_for(tokens))


def _check_flags(settings: Settings, context_length: int) -> None:
    length, tokens = settings.max_model_len, settings.kv_cache_tokens
    for flag, value in (("--max-model-len", length), ("--kv-cache-tokens", tokens)):
        if value is not None and value < _LEAST_CONTEXT:
            raise StartupError(f"{flag} is {value}, too few tokens for a prompt and an answer.")
    if length is not None and length > context_length:
        raise StartupError(
            f"--max-model-len is {length}, but the model's context is {context_length} tokens."
        )
    if length is not None and tokens is not None and length > tokens:
        raise StartupError(
            f"--kv-cache-tokens is {tokens}, too few for one sequence of --max-model-len {length}."
        )


def _whole_pages(tokens: int) -> int:
    return tokens // PAGE_SIZE * PAGE_SIZE


def _score_bytes(alternatives: int) -> int:
    """A cached prompt token's id, logprob and rank, and each alternative's id and logprob."""
    return 4 * (3 + 2 * alternatives)


def _warn_of_cut(length: int, context_length: int, cause: str) -> None:
    logger.warning(
        "the context is cut from the model's %d tokens to %d, as %s; longer requests will be "
        "refused (set --max-model-len to choose the length yourself)",
        context_length,
        length,
        cause,
    )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
