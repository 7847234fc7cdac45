"""Builds an engine around loaded models, and warms it up."""

import time

from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.engine.loop import Engine
from lockstep_generator.execution.executor import Executor
from lockstep_generator.execution.runner import Batch, ModelRunner
from lockstep_generator.execution.seating import Seating
from lockstep_generator.execution.transfer import download
from lockstep_generator.grammars.compiler import GrammarCompiler
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Chunk, Sequence
from lockstep_generator.speculation.adaptive import AdaptiveDepth
from lockstep_generator.speculation.drafter import Drafter
from lockstep_generator.speculation.estimates import PassCost
from lockstep_generator.speculation.policy import FixedDepth, Policy
from lockstep_generator.speculation.speculator import Speculator
from lockstep_generator.startup.loading import Models

_TIMED_ROWS = 48
_TIMING_SECONDS = 0.5


def build_engine(models: Models, settings: Settings) -> Engine:
    config, capacity = models.target.config, models.capacity
    limits = Limits(
        vocab_size=config.vocab_size,
        end_token_ids=config.end_token_ids,
        max_model_len=capacity.max_model_len,
        max_logprobs=min(settings.max_logprobs, config.vocab_size),
        max_logit_bias=settings.max_logit_bias,
    )
    step_tokens = settings.max_num_batched_tokens or models.target.kernels.step_tokens
    slots = min(settings.max_num_seqs, step_tokens)  # Each running sequence is in every step.
    scheduler = Scheduler(capacity.pages, slots, step_tokens, not settings.no_prefix_cache)
    seating = Seating(models.target.kernels.device, slots, limits, step_tokens)

    def runner(decoder: Decoder) -> ModelRunner:
        built = ModelRunner(
            decoder,
            seating,
            pages=capacity.pages,
            max_rows=step_tokens,
            max_length=limits.max_model_len,
            vocab_size=limits.vocab_size,
        )
        built.warm_up()
        return built

    target, draft = runner(models.target), runner(models.draft) if models.draft else None
    executor = Executor(target, limits.max_logprobs)
    # This compiles every kernel, so that no request waits for one.
    executor.run([Chunk(_in_first_slot(limits), 0, 1)])
    draft_cost = _measure(draft) if draft else None

    speculator = None
    if settings.speculate not in ("off", 0):
        policy: Policy
        if isinstance(settings.speculate, int):
            policy = FixedDepth(settings.speculate)
        else:
            policy = AdaptiveDepth(_measure(target), draft_cost)
        speculator = Speculator(scheduler, seating, policy, Drafter(draft) if draft else None)
    grammars = GrammarCompiler(
        models.tokenizer_json,
        limits.vocab_size,
        limits.end_token_ids,
        settings.max_constraint_bytes,
    )
    return Engine(limits, scheduler, seating, executor, speculator, grammars)


def _in_first_slot(limits: Limits) -> Sequence:
    sequence = Sequence(Request((0,), max_tokens=1), limits)
    sequence.slot = 0
    return sequence


def _measure(runner: ModelRunner) -> PassCost:
    """Time passes over the first slot, which is still empty: token 0 on page 0, over and over."""

    def seconds(rows: int) -> float:
        batch, started = Batch(), time.perf_counter()
        batch.add(0, range(rows))
        runner.forward(batch)
        for ids, _ in runner.extend([rows - 1]):
            download(ids)  # Waits for the device.
        return time.perf_counter() - started

    def least_seconds(rows: int) -> float:
        """A stall counts for little in a long pass, so that is not repeated."""
        times = [seconds(rows)]
        while len(times) < 3 and sum(times) < _TIMING_SECONDS:
            times.append(seconds(rows))
        return min(times)

    # Enough rows for arithmetic, not memory, to set the time; a GPU needs many more.
    rows = max(runner.kernels.graph_sizes, default=_TIMED_ROWS)
    rows = min(rows, runner.max_rows, runner.max_length)
    return PassCost(least_seconds(1), least_seconds(rows) / rows)
