"""Builds an engine around loaded models, and warms it up."""

import time
from functools import partial

import numpy as np

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.plan import Plan
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.engine.loop import Engine
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.execution.executor import DraftExecutor, TargetExecutor
from lockstep_generator.grammars.compiler import GrammarCompiler
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.scheduling.retention import Retention
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.slot_table import SlotTable
from lockstep_generator.scheduling.snapshots import Snapshots
from lockstep_generator.scheduling.windows import Windows
from lockstep_generator.speculation.adaptive import AdaptiveDepth
from lockstep_generator.speculation.drafter import Drafter
from lockstep_generator.speculation.estimates import PassCost
from lockstep_generator.speculation.policy import FixedDepth, Policy
from lockstep_generator.speculation.speculator import Speculator
from lockstep_generator.startup.loading import Models

_TIMED_ROWS = 48
_TIMING_SECONDS = 0.5
_EXPERTS_SHARE = 0.5  # Of one row's weights, until passes have been timed.


def build_executors(
    models: Models, settings: Settings
) -> tuple[TargetExecutor, DraftExecutor | None]:
    config, capacity = models.target.config, models.capacity
    limits = Limits(
        vocab_size=config.vocab_size,
        end_token_ids=config.end_token_ids,
        max_model_len=capacity.max_model_len,
        max_logprobs=min(settings.max_logprobs, config.vocab_size),
        max_logit_bias=settings.max_logit_bias,
        routing_shape=config.routing_shape,
    )
    kernels = models.target.kernels
    step_tokens = settings.max_num_batched_tokens or kernels.step_tokens
    # No more slots than tokens, so that a step can give every sequence its next token.
    count = min(capacity.slots or settings.max_num_seqs, settings.max_num_seqs, step_tokens)
    layout = SlotLayout(count, limits, step_tokens, capacity.window_pages is not None)
    if layout.words >= 2**31:
        raise StartupError(
            "The tables of the running sequences would take over 8 GiB: lower --max-num-seqs, "
            "--max-model-len or --max-num-batched-tokens."
        )
    slots = DeviceSlots(layout, kernels.device)
    sizes = {"pages": capacity.pages, "max_rows": step_tokens, "max_length": limits.max_model_len}
    retained = {"window_pages": capacity.window_pages, "snapshots": capacity.snapshots}
    ranks = models.target.shard
    target = TargetExecutor(models.target, slots, ranks, **sizes, **retained)
    draft = DraftExecutor(models.draft, slots, ranks, **sizes) if models.draft else None
    executors: list[TargetExecutor | DraftExecutor] = [target, draft] if draft else [target]
    for executor in executors:
        executor.warm_up()
        _trial_pass(executor, 1, limits.max_logprobs)  # Loads the kernels that torch itself calls.
    return target, draft


def build_engine(models: Models, settings: Settings) -> Engine:
    target, draft = build_executors(models, settings)
    models.target.shard.lead()
    layout, kernels, limits = target.slots.layout, target.kernels, target.slots.layout.limits
    scheduler = Scheduler(
        *(layout, models.capacity.pages, target.max_rows, not settings.no_prefix_cache),
        retention=partial(_retention, models),
        is_recurrent=any(it.config.is_recurrent for it in (models.target, models.draft) if it),
    )

    speculator = None
    if settings.speculate not in ("off", 0):
        policy: Policy
        if isinstance(settings.speculate, int):
            policy = FixedDepth(settings.speculate)
        else:
            draft_cost = _measure(draft, models.draft) if draft and models.draft else None
            policy = AdaptiveDepth(_measure(target, models.target), draft_cost, layout.count)
        drafter = None
        if draft:
            drafter = Drafter(draft, scheduler.table, scheduler.pool, kernels.asynchronous)
        speculator = Speculator(scheduler, policy, drafter, kernels.asynchronous)
    grammars = GrammarCompiler(
        models.tokenizer_json,
        limits.vocab_size,
        limits.end_token_ids,
        settings.max_constraint_bytes,
    )
    engine = Engine(
        limits, scheduler, target, speculator, grammars, kernels.asynchronous, models.fingerprint
    )
    for adapter in models.adapters:
        engine.adapters.load(adapter)
    return engine


def _retention(models: Models, table: SlotTable) -> Retention:
    config, capacity = models.target.config, models.capacity
    if config.is_recurrent:
        return Snapshots(table, capacity.snapshots, capacity.pages)
    if capacity.window_pages:
        return Windows(table, config.longest_window, capacity.window_pages)
    return Retention()


def _trial_pass(runner: TargetExecutor | DraftExecutor, rows: int, alternatives: int = 0) -> None:
    """Over the first slot, which is still empty: token 0 on page 0, over and over."""
    positions, edit = np.arange(rows), np.zeros((2, 1), np.int64)
    outputs = positions[-1:], positions[:0], np.array([alternatives])
    runner.launch(Plan(positions * 0, positions, *outputs, edit))
    runner.sample()
    runner.collect()


def _measure(runner: TargetExecutor | DraftExecutor, decoder: Decoder) -> PassCost:
    def seconds(rows: int) -> float:
        started = time.perf_counter()
        _trial_pass(runner, rows)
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
    cost = PassCost(least_seconds(1), least_seconds(rows) / rows)
    for experts in decoder.config.blocks(ExpertsConfig)[:1]:
        share = cost.chosen_share = experts.router.chosen / experts.router.experts
        cost.sleeping = _EXPERTS_SHARE * cost.floor * (1 / share - 1)
    return cost
