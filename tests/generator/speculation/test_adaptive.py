"""`--speculate auto` on a made-up clock: it wins where a fixed depth does, and never loses."""

import random

import pytest

from lockstep_generator.speculation.adaptive import AdaptiveDepth
from lockstep_generator.speculation.estimates import PassCost
from lockstep_generator.speculation.policy import FixedDepth
from tests.support.simulation import (
    SLOTS,
    Script,
    Simulation,
    draft_seconds,
    target_seconds,
)


def auto(**options):
    costs = (PassCost(seconds(1), seconds(48) / 48) for seconds in (target_seconds, draft_seconds))
    return Simulation(AdaptiveDepth(*costs, SLOTS), **options)


def scripts(count, acceptance, prompt=50, answer=96, seed=0):
    """Text that never repeats. The draft's margin tends to be larger when it is right."""
    rng = random.Random(seed)

    def guess(token):
        right = rng.random() < acceptance
        return (token, rng.expovariate(0.3)) if right else (0, rng.expovariate(1.2))

    texts = [rng.sample(range(1, 10**6), prompt + answer) for _ in range(count)]
    return [Script(it[:prompt], it[prompt:], list(map(guess, it[prompt:]))) for it in texts]


def in_turn(simulation, scripts, at_once=1):
    groups = (scripts[start : start + at_once] for start in range(0, len(scripts), at_once))
    return sum(map(simulation.seconds_for, groups))


@pytest.mark.parametrize("at_once", [1, 2, 4, 16, 64])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.4, 0.8, 0.98])
def test_it_is_about_as_fast_as_the_best_fixed_depth_or_none(acceptance, at_once):
    work = scripts(max(8, at_once), acceptance)
    rivals = [None, *map(FixedDepth, (1, 2, 3, 5, 8))]
    off, *fixed = (in_turn(Simulation(policy), work, at_once) for policy in rivals)
    seconds = in_turn(auto(), work, at_once)
    assert off / seconds > 0.97
    assert min(fixed) / seconds > 0.95


def test_a_draft_that_rested_is_tried_again():
    simulation, good = auto(), scripts(4, 0.9, seed=1)
    in_turn(simulation, scripts(8, 0))
    assert in_turn(simulation, good) < in_turn(Simulation(None), good) / 1.8


@pytest.mark.parametrize(("prompt", "answer"), [(512, 1), (4096, 8)])
def test_the_draft_never_reads_a_prompt_that_it_could_not_pay_for(prompt, answer):
    simulation = auto()
    simulation.seconds_for(scripts(1, 0.9, prompt, answer))
    assert simulation.draft_rows == 0


@pytest.mark.parametrize("with_draft", [True, False])
def test_lookup_runs_long_on_a_copy(with_draft):
    (script,) = scripts(1, 0, prompt=200, answer=200)
    script.answer = script.prompt
    simulation = auto(with_draft=with_draft)
    assert simulation.seconds_for([script]) < Simulation(None).seconds_for([script]) / 3
    assert simulation.longest_run > 10


def test_the_cost_of_a_pass_is_learned_from_a_poor_start():
    cost, rng = PassCost(0.5, 0.001), random.Random(0)
    for _ in range(300):
        rows = rng.choice([1, 5, 64])
        cost.record(rows, target_seconds(rows))
    for rows in (1, 6, 16, 200):
        assert cost(rows) == pytest.approx(target_seconds(rows), rel=0.12)


def test_the_cost_of_waking_more_experts_is_learned():
    true, cost = PassCost(0.01, 1e-4, 0.09, 1 / 16), PassCost(0.01, 1e-4, 0.02, 1 / 16)
    for rows in [1, 3, 5, 9] * 100:
        cost.record(rows, true(rows))
    assert cost.of_next_rows(1, 4) == pytest.approx(true.of_next_rows(1, 4), rel=0.05)
    assert cost.of_next_rows(1, 1)[0] > 0.5 * cost(1)  # With no experts, it is next to nothing.
