"""Makes a trainer's routers choose the experts that Lockstep chose.

Near a tie, the last bit of a logit picks another expert, whose gradient has nothing to do with the
rollout's. The experts' weights still come from the trainer's own logits, so the router learns.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from lockstep.errors import MismatchError


class Choice(NamedTuple):
    router: Any  # It returns its logits, the chosen experts' weights, and those experts.
    experts: Tensor  # [rows, chosen]


def choices(layers: Sequence[nn.Module], routing: Tensor | None) -> list[Choice | None]:
    """For each layer."""
    routers = [next(filter(_is_router, layer.modules()), None) for layer in layers]
    served = [] if routing is None else list(routing)
    if (count := sum(it is not None for it in routers)) != len(served):
        raise MismatchError(
            f"The model has {count} routers of a kind that is known, and the server's has "
            f"{len(served)} layers with experts."
        )
    return [None if router is None else Choice(router, served.pop(0)) for router in routers]


@contextmanager
def choosing(choice: Choice | None) -> Iterator[None]:
    if choice is None:
        yield
        return
    with choice.router.register_forward_hook(lambda _, __, own: _rerouted(choice, *own)):
        yield


def _is_router(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith("topkrouter")


def _rerouted(choice: Choice, logits: Tensor, own: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    router, experts = choice.router, choice.experts.to(logits.device)
    is_sigmoid = hasattr(router, "e_score_correction_bias")
    weights = (logits.float().sigmoid() if is_sigmoid else logits.float().softmax(-1)).gather(
        -1, experts
    )
    if getattr(router, "norm_topk_prob", True):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return logits, (weights * getattr(router, "routed_scaling_factor", 1)).to(own.dtype), experts
