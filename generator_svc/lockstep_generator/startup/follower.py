"""A rank other than 0: it holds its share of the models, and does what it is ordered to."""

from collections.abc import Callable
from functools import partial

from lockstep.settings import Settings
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.execution.tracer import Tracer
from lockstep_generator.ranks.checkpoint import reload_all_ranks
from lockstep_generator.ranks.ranks import Ranks
from lockstep_generator.startup.assembly import build_executors
from lockstep_generator.startup.loading import Models


def follow(ranks: Ranks, models: Models, settings: Settings) -> None:
    decoder = models.target
    orders: dict[str, Callable[..., object]] = {
        "reload": partial(reload_all_ranks, decoder),
        "write adapter": decoder.adapters.write,
        "clear adapter": decoder.adapters.clear,
    }
    for executor in filter(None, build_executors(models, settings)):
        orders[f"launch {executor.role}"] = executor.launch
        orders[f"sample {executor.role}"] = executor.sample

    def begin_trace(request: Request, limits: Limits, logprobs_only: bool) -> None:
        orders.pop("trace", None)  # To free the last one's cache first.
        orders["trace"] = Tracer(decoder, request, limits, logprobs_only).next_chunk

    orders["begin trace"] = begin_trace
    ranks.follow(orders)
