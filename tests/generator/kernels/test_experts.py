"""Routing, grouped matmul and combining: against torch, and alone against in a batch."""

from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import SHAPES
from lockstep_generator.kernels.routing import EXPERT_COLUMNS, Router
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.startup.self_test.experts import experts_trial, new_routing, route_trial
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.matmul import Variant
from lockstep_generator.startup.self_test.quantized import exact_activations
from lockstep_generator.startup.self_test.trial import fault_in
from tests.support.kernels import put, randn
from tests.support.quantized import random_source

GROUPED = Router(24, 5, sigmoid=True, groups=6, chosen_groups=2, gain=2.5)
VARIANTS = {
    "gated": Variant(activation="silu", gated=True),
    "clamped": Variant(biased=True, activation="clamped", gated=True),
    "down": Variant(biased=True, float32=True),
}
HEIGHT = 4 * EXPERT_COLUMNS


@pytest.fixture
def make(kernels):
    return Inputs(kernels, SHAPES["toy"], torch.bfloat16)


def routed(make, router, logits):
    routing = new_routing(make, router, len(logits))
    make.kernels.route(put(make.kernels, logits, torch.float32), router, None, routing)
    return routing._make(tensor.cpu() for tensor in routing)


@pytest.mark.parametrize(
    "router",
    [Router(7, 3), Router(60, 4, normalized=False), GROUPED, replace(GROUPED, normalized=False)],
    ids=str,
)
def test_routing_agrees_with_torch(make, router):
    assert fault_in(route_trial(make, router), make.kernels, 1e-5) is None


@pytest.mark.parametrize("router", [Router(24, 5), GROUPED], ids=str)
def test_ties_go_to_the_lowest_expert_and_any_logits_give_distinct_ones(make, router):
    logits = torch.tensor([0.5, torch.nan, -torch.inf, torch.inf])[:, None].repeat(1, 24)
    assert routed(make, router, logits).experts.tolist() == [[0, 1, 2, 3, 4]] * 4


def test_pairs_are_sorted_by_expert_and_then_by_row(make):
    router = Router(7, 5)
    routing = routed(make, router, randn(230, 7))  # More pairs than a GPU lists at a time.
    experts = routing.experts.flatten()
    order = experts.argsort(stable=True)
    assert routing.places.tolist() == order.argsort().tolist()
    assert routing.sources.tolist() == (order // router.chosen).tolist()
    assert routing.groups[:8].tolist() == [0, *experts.bincount().cumsum(0).tolist()]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_rows_result_is_torchs_in_any_batch(kernels, variant, dtype):
    make, sharpness = Inputs(kernels, SHAPES["toy"], dtype), 3 if variant == "clamped" else 9
    weights = [Dense(make.random(HEIGHT, 78) / sharpness) for _ in range(2)]
    trial = experts_trial(make, VARIANTS[variant], make.random(70, 78), *weights)
    assert fault_in(replace(trial, suffixes=(1, 9)), kernels, make.tolerance) is None


@pytest.mark.parametrize(
    ("form", "variant"), [("q5_0", "clamped"), ("awq", "down"), ("fp8_block", "gated")]
)
def test_so_it_is_with_quantized_experts(make, form, variant):
    weights = [random_source(form, HEIGHT, 256, seed) for seed in range(2)]
    values = exact_activations(70, weights[0], make.generator)
    trial = experts_trial(make, VARIANTS[variant], values, *weights)
    assert fault_in(replace(trial, suffixes=(1, 9)), make.kernels, make.tolerance) is None
