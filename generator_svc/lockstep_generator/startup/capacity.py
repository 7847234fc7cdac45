"""Sizes the context and the KV cache from the settings and the memory that is free."""

import logging
from dataclasses import dataclass

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.slots import PAGE_SIZE, pages_for
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.models.sizes import CacheSizes
from lockstep_generator.scheduling.windows import most_window_pages

logger = logging.getLogger(__name__)

_WORKING_BYTES = 2**29  # Activations and other buffers.
_LEAST_CONTEXT = 2  # One token of prompt, and one of answer.
_LEAST_SNAPSHOTS = 4


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    pages: int
    window_pages: int | None = None  # Of the sliding layers, where they need fewer.
    snapshots: int = 0  # Of recurrent states.
    slots: int | None = None  # Where recurrent states leave room for under --max-num-seqs.


@dataclass(frozen=True)
class _Cost:
    """Of a cache, in bytes. Sliding layers need only so many of its tokens."""

    token: int
    sliding_token: int
    sliding_tokens: int

    def of(self, tokens: int) -> int:
        return tokens * self.token + min(tokens, self.sliding_tokens) * self.sliding_token

    def tokens_in(self, size: int) -> int:
        beyond = (size - self.sliding_tokens * self.sliding_token) // self.token
        return max(size // (self.token + self.sliding_token), beyond) // PAGE_SIZE * PAGE_SIZE


def plan_capacity(
    settings: Settings,
    context_length: int,
    free: int,
    weight_bytes: int,
    sizes: CacheSizes,
    share: float = Kernels.cache_share,
    step_tokens: int = Kernels.step_tokens,
) -> Capacity:
    """The cache takes its `share` of the memory that the weights leave.

    It always has room for one whole sequence, so the oldest can always go on.
    `settings.replicas` counts the replicas on this device.
    """
    _check_flags(settings, context_length)
    tokens = settings.kv_cache_tokens
    length = settings.max_model_len or min(context_length, tokens or context_length)
    model_bytes = weight_bytes + _WORKING_BYTES
    # Replicas start together, so the others' weights may not be in memory yet.
    allowed = int((free - settings.replicas * model_bytes) * share / settings.replicas)

    # The states of running sequences take at most half of that. Snapshots take as much as the keys
    # and values do.
    slots = wanted = min(settings.max_num_seqs, step_tokens)
    if slot_bytes := sizes.state + sizes.draft_state:
        slots = max(1, min(wanted, allowed // 2 // slot_bytes))
    has_snapshots = bool(sizes.state) and not settings.no_prefix_cache
    states = slots * slot_bytes + has_snapshots * _LEAST_SNAPSHOTS * sizes.state
    # Twice what running sequences hold, so that the prefix cache keeps as many windows.
    window_pages = 2 * most_window_pages(sizes.window, slots, step_tokens)
    token_bytes = (1 + has_snapshots) * sizes.token + _score_bytes(settings.max_logprobs)
    cost = _Cost(token_bytes, sizes.sliding_token, window_pages * PAGE_SIZE)
    spare = free - model_bytes - states
    most = cost.tokens_in(spare)
    if most <= 0:
        raise StartupError(
            f"Too little memory: the model needs {_gigabytes(model_bytes + states)} "
            f"and {_gigabytes(free)} is free."
        )

    if tokens is None:
        budget = cost.tokens_in(allowed - states)
        if length > most and settings.max_model_len is None and budget > 0:
            length = budget
            _warn_of_cut(length, context_length, f"only {_gigabytes(free)} of memory is free")
        tokens = max(length, min(budget, settings.max_num_seqs * length))
    if tokens > most:
        flag = "--kv-cache-tokens" if settings.kv_cache_tokens else "--max-model-len"
        raise StartupError(
            f"Too little memory: a KV cache of {tokens} tokens needs "
            f"{_gigabytes(cost.of(tokens))} and the model leaves {_gigabytes(spare)}, "
            f"so set {flag} below {most}."
        )
    if settings.max_model_len is None and settings.kv_cache_tokens and length < context_length:
        _warn_of_cut(length, context_length, f"--kv-cache-tokens is {tokens}")
    if slots < wanted:
        logger.warning(
            "at most %d sequences run at once, as each has a recurrent state of %.0f MB",
            *(slots, slot_bytes / 1e6),
        )
    pages = pages_for(tokens)
    return Capacity(
        length,
        pages,
        window_pages if sizes.window and window_pages < pages else None,
        min(pages, _LEAST_SNAPSHOTS + tokens * sizes.token // sizes.state) if has_snapshots else 0,
        slots,
    )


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
