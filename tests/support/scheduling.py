"""Drives a scheduler with no model."""

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import SlotLayout
from lockstep_generator.engine.updates import updates_of
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.speculation.acceptance import accept
from tests.support.simulation import made_up_outputs

LIMITS = Limits(10**5, (2,), 128, 20, 16)


def scheduler(pages=64, slots=8, step_tokens=256, prefix_cache=True, limits=LIMITS):
    return Scheduler(SlotLayout(slots, limits), pages, step_tokens, prefix_cache)


def add(scheduler, prompt_length, first_id=10, **options):
    prompt = tuple(range(first_id, first_id + prompt_length))
    sequence = Sequence(Request(prompt, **options), LIMITS)
    scheduler.add(sequence)
    return sequence


def finish(scheduler, step, samples=()):
    """Commits a step whose samples are these, and then all 7. Returns its updates."""
    table = scheduler.table
    plan = step.plan(table)
    table.edits_arrived()
    outputs = made_up_outputs(plan, table, [*samples, *[7] * (len(plan.sampled) - len(samples))])
    commit = scheduler.commit(step, outputs, accept(step, outputs, table.is_stop))
    scheduler.cache_decoded_pages(commit)
    return updates_of(commit)


def step(scheduler):
    """Runs a step. Returns each sequence's span and update."""
    planned = scheduler.schedule()
    spans = zip(planned.starts.tolist(), planned.ends.tolist(), strict=True)
    updates = finish(scheduler, planned) if planned.rows else []
    return {it.sequence: (span, it) for span, it in zip(spans, updates, strict=True)}


def spans(scheduler):
    return {sequence: span for sequence, (span, _) in step(scheduler).items()}
