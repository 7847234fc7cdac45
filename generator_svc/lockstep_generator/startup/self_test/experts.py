"""Trials of the kernels that route rows, multiply them by their experts and add the results."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lockstep_generator.kernels.routing import EXPERT_COLUMNS, Router, Routing
from lockstep_generator.kernels.sources import Dense, WeightSource, dequantized
from lockstep_generator.models.blocks.experts import ExpertsConfig
from lockstep_generator.startup.self_test.inputs import Inputs
from lockstep_generator.startup.self_test.matmul import Variant, batch_sizes
from lockstep_generator.startup.self_test.quantized import exact_activations, random_source
from lockstep_generator.startup.self_test.trial import FEW, Trial

_INPUTS, _OUTPUTS = 256, 80
_FEW_EXPERTS = Router(experts=4, chosen=2)  # So that each has many rows, and the matrix is small.


def route(make: Inputs) -> Iterator[Trial]:
    for router in {it.router for it in make.config.blocks(ExpertsConfig)}:
        yield route_trial(make, router)


def route_trial(make: Inputs, router: Router) -> Trial:
    values = torch.randn(FEW, router.experts, generator=make.generator)
    biases = torch.randn(router.experts, generator=make.generator) / 4 if router.sigmoid else None
    logits, routing = make.activations(values, torch.float32), new_routing(make, router, FEW)
    bias = None if biases is None else biases.to(make.kernels.device)
    return Trial(
        lambda at: make.kernels.route(logits[at], router, bias, _of_rows(routing, at)),
        [routing.experts, routing.weights],
        list(routed_by_torch(values, router, biases)),
    )


def experts(make: Inputs) -> Iterator[Trial]:
    rows = batch_sizes(make)[-1]
    for layer in dict.fromkeys(make.config.blocks(ExpertsConfig)):
        up = Variant(layer.names.interleaved, layer.activation, gated=True)
        for variant in (up, Variant(layer.names.interleaved, float32=True)):
            shape = _FEW_EXPERTS.experts * EXPERT_COLUMNS, _INPUTS
            gate, weight = (Dense(make.random(*shape) / _INPUTS**0.5) for _ in range(2))
            yield experts_trial(make, variant, make.random(rows, _INPUTS), weight, gate)
            for encoding in sorted(make.encodings, key=str):
                if not encoding.is_reordered:
                    pair = [random_source(encoding, *shape, make.generator) for _ in range(2)]
                    values = exact_activations(rows, pair[0], make.generator)
                    yield experts_trial(make, variant, values, *pair)


def experts_trial(
    make: Inputs, variant: Variant, values: Tensor, weight: WeightSource, gate: WeightSource
) -> Trial:
    """From routing to each pair's result, which is put back in the order of the rows."""
    kernels, router, rows = make.kernels, _FEW_EXPERTS, len(values)
    parts = [gate, weight] if variant.gated else [weight]
    bias = make.random(len(parts), router.experts, EXPERT_COLUMNS).float()
    matrix = kernels.pack(
        weight,
        gate=gate if variant.gated else None,
        bias=bias.flatten() if variant.biased else None,
        activation=variant.activation,
    )
    scores = torch.randn(rows, router.experts, generator=make.generator)
    logits, x = make.activations(scores, torch.float32), make.activations(values)
    routing, pairs = new_routing(make, router, rows), rows * router.chosen
    inputs = kernels.new_activations(pairs, values.shape[1], make.dtype)
    dtype = torch.float32 if variant.float32 else make.dtype
    results = kernels.new_activations(pairs, _OUTPUTS, dtype)
    out = make.activations(torch.ones(rows, _OUTPUTS), torch.float32)
    widened = (
        results if variant.float32 else kernels.new_activations(pairs, _OUTPUTS, torch.float32)
    )
    in_order = make.integers(range(pairs))

    def run(at: slice) -> None:
        own = _of_rows(routing, at)
        here = slice(len(own.places))
        kernels.route(logits[at], router, None, own)
        if variant.gated:  # As in a model, where that is an expert's first matmul.
            kernels.expert_linear(x[at], matrix, own, results[here], by_row=True)
        else:
            kernels.pick(x[at], own.sources, inputs[here])
            kernels.expert_linear(inputs[here], matrix, own, results[here])
        if widened is not results:
            kernels.pick(results, in_order[here], widened[here])
        kernels.combine(widened[here], own, out[at])

    weights = torch.stack([dequantized(it).view(*bias.shape[1:], -1) for it in parts]).double()
    sums = torch.einsum("ri,peoi->repo", values.double(), weights[:, :, :_OUTPUTS])
    sums += variant.biased * bias[:, :, :_OUTPUTS].transpose(0, 1)
    each = variant._replace(biased=False).finished(sums.flatten(0, 1).flatten(1), torch.zeros(()))
    chosen, shares = routed_by_torch(scores, router, None)
    taken = each.view(rows, router.experts, -1)[torch.arange(rows)[:, None], chosen]
    trial = Trial(run, [out], [1 + (taken * shares[:, :, None]).sum(1)])
    return replace(trial, suffixes=batch_sizes(make)[:-1])


def new_routing(make: Inputs, router: Router, rows: int) -> Routing:
    pairs = rows * router.chosen
    chosen, places, sources, groups = (
        make.integers([0] * size) for size in (pairs, pairs, pairs, router.group_words)
    )
    weights = make.activations(torch.zeros(rows, router.chosen), torch.float32)
    return Routing(chosen.view(rows, -1), weights, places, sources, groups)


def _of_rows(routing: Routing, at: slice) -> Routing:
    chosen, weights, places, sources, groups = routing
    pairs = chosen[at].numel()
    return Routing(chosen[at], weights[at], places[:pairs], sources[:pairs], groups)


def routed_by_torch(logits: Tensor, router: Router, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    keys = (scores if bias is None else scores + bias).view(len(logits), router.groups, -1)
    if router.groups > 1:
        worse = keys.topk(2).values.sum(2).argsort(descending=True)[:, router.chosen_groups :]
        keys = keys.scatter(1, worse[:, :, None].expand(-1, -1, keys.shape[2]), -torch.inf)
    chosen = keys.flatten(1).argsort(descending=True, stable=True)[:, : router.chosen]
    weights = scores.gather(1, chosen)
    return chosen, router.gain * weights / (
        weights.sum(1, keepdim=True) if router.normalized else 1
    )
