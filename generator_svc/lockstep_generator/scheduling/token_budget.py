"""Shares a step's tokens between requests, when their sequences want more than it has."""

import numpy as np

from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.slot_table import SlotTable


def share_tokens(
    table: SlotTable, slots: Array, wanted: Array, budget: int, by_priority: bool
) -> Array:
    """How many tokens each slot gets. A request's share goes to decoding, then oldest first."""
    _, firsts, groups = np.unique(table.group[slots], return_index=True, return_inverse=True)
    demands = np.bincount(groups, wanted).astype(np.int64)
    shares = _by_priority(demands, table.priority[slots[firsts]] * by_priority, budget)

    order = np.lexsort((table.admission[slots], wanted > 1, groups))
    ahead = np.empty_like(wanted)  # What the slots before each, in its own request, want.
    ahead[order] = wanted[order].cumsum() - wanted[order]
    ahead -= (demands.cumsum() - demands)[groups]
    counts: Array = np.minimum(np.maximum(shares[groups] - ahead, 0), wanted)
    return counts


def _by_priority(demands: Array, priorities: Array, budget: int) -> Array:
    """Lower priorities are met in full, and the one at which the budget runs out is shared."""
    order = priorities.argsort()
    last = priorities[order[demands[order].cumsum().searchsorted(budget)]]
    shares: Array = demands * (priorities < last)
    shares[priorities == last] = _max_min(demands[priorities == last], budget - int(shares.sum()))
    return shares


def _max_min(demands: Array, budget: int) -> Array:
    """Max-min fairness: equal shares, and what a small demand leaves goes to the others."""
    rising, others = np.sort(demands), np.arange(len(demands))[::-1]
    met = int((rising.cumsum() + rising * others).searchsorted(budget, side="right"))
    if met == len(demands):
        return demands
    level, odd = divmod(budget - int(rising[:met].sum()), len(demands) - met)
    shares: Array = np.minimum(demands, level)
    shares[(demands > level).nonzero()[0][:odd]] += 1
    return shares
