"""Takes turns, and reports medians with their spread."""

import statistics
import sys
from dataclasses import dataclass, field


def take_turns(jobs, contenders):
    """Each contender's result for each job. Whoever went first goes last the next time."""
    results, names = {name: [] for name in contenders}, list(contenders)
    for job in jobs:
        for name in names:
            results[name].append(contenders[name](job))
        names.append(names.pop(0))
    return results


def spread(values, digits=3):
    def show(value):
        return (
            f"{value:,.0f}"
            if isinstance(value, int) or value >= 10**digits
            else f"{value:#.{digits}g}".rstrip(".")
        )

    middle = show(statistics.median(values))
    return middle if len(values) == 1 else f"{middle} ({show(min(values))}–{show(max(values))})"


def ratios(ours, theirs):
    """Turn by turn, so that a slow minute falls on both."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


@dataclass
class Table:
    rows: list[tuple[str, str, list[float]]] = field(default_factory=list)
    # For the chart: by work and contender, the speed in units of llama.cpp's.
    bars: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    heading: str = ""  # Goes before each work's name.

    def add_bars(self, work, bars):
        self.bars[self.heading + work] = bars

    def add(self, work, measure, values):
        work = self.heading + work
        self.rows.append((work, measure, values))
        print(f"{work}: {measure}: {spread(values)}", file=sys.stderr, flush=True)

    def markdown(self):
        lines, above = ["| work | measure | median (range) |", "|---|---|---|"], None
        for work, measure, values in self.rows:
            lines.append(f"| {'' if work == above else work} | {measure} | {spread(values)} |")
            above = work
        return "\n".join(lines)
