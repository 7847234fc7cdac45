"""The adapters that a model holds on its device."""

import functools
from collections.abc import Mapping, Sequence

import torch

from lockstep_generator.data.adapter import Adapter
from lockstep_generator.models.adapters.peft import AdapterWeights, BaseCopy, LowRank
from lockstep_generator.models.adapters.targets import Target, Targets
from lockstep_generator.models.shard import Shard

# Of a model that also sees images. They are not loaded, and change no answer to a text.
_VISION_PARTS = {"vision_tower", "multi_modal_projector", "visual"}
_ROUTED_PARTS = {"experts", "gate", "router", "input_linear", "output_linear"}


class AdapterStore:
    """`check` may run in any thread. The rest belongs to the engine's."""

    def __init__(
        self, targets: Targets, roots: Sequence[str], heads: Sequence[str], shard: Shard
    ) -> None:
        """An adapter may name a module under any of `roots`, and the head by any of `heads`."""
        self.limits, self._targets = targets.limits, targets
        self._roots, self._heads, self._shard = roots, heads, shard
        self._names: dict[int, str] = {}  # By index. Replaced on each change, so it needs no lock.

    def check(self, name: str, weights: AdapterWeights) -> None:
        """Refuse an adapter that is not for this model, or that it has no room for."""
        self._check_room(name, weights)
        modules = self._modules(weights)
        for target, module in modules.items():
            self._check_fit(weights, module, target)
        self._check_completeness(weights, modules)
        for module, copy in weights.copies.items():
            self._check_copy(weights, module, copy)

    def add(self, name: str, weights: AdapterWeights) -> Adapter:
        """After `check`. It takes a free index, so an adapter of the same name stays intact."""
        index = min(set(range(1, self.limits.places + 1)) - self._names.keys())
        self.write(index, {own: weights.modules[it] for own, it in self._modules(weights).items()})
        self._names = self._names | {index: name}
        return Adapter(name, weights.digest, index, functools.partial(self._release, index))

    def write(self, index: int, modules: Mapping[str, LowRank]) -> None:
        with self._shard.order("write adapter", index, modules):
            for name, (a, b, _) in modules.items():
                target = self._targets.by_name[name]
                for part, kept in target.parts:
                    target.stack.write(index, part, a, b[kept] * target.gain)

    def clear(self, index: int) -> None:
        with self._shard.order("clear adapter", index):
            for target in self._targets.by_name.values():
                target.stack.clear(index)

    def _release(self, index: int) -> None:
        self.clear(index)
        self._names = {other: name for other, name in self._names.items() if other != index}

    def _check_room(self, name: str, weights: AdapterWeights) -> None:
        limits, names, refusal = self.limits, self._names, weights.options.refusal
        if len(set(names.values()) - {name}) >= limits.count:
            raise refusal(
                f"finds no room: --max-loras is {limits.count}, and an unloaded adapter counts "
                "until its last request ends"
            )
        if len(names) >= limits.places:
            raise refusal(
                "finds no room, since requests still use an adapter that was replaced: try again "
                "when they have ended"
            )
        if weights.rank > limits.rank:
            raise refusal(f"has the rank {weights.rank}, and --max-lora-rank is {limits.rank}")

    def _modules(self, weights: AdapterWeights) -> dict[str, str]:
        """For each target that the adapter changes, the adapter's name for it."""
        found: dict[str, str] = {}
        sees_images = any("language_model" in root for root in self._roots)
        for module in weights.modules:
            if sees_images and _VISION_PARTS & set(module.split(".")):
                continue
            target = self._target_of(module)
            if target is None and _ROUTED_PARTS & set(module.split(".")):
                raise weights.options.refusal(
                    f"adapts {module!r}, and adapters on routed experts or their router are not "
                    "supported"
                )
            if target is None:
                raise weights.options.refusal(
                    f"adapts {module!r}, which this model lacks: it is for another base model"
                )
            if found.setdefault(target, module) != module:
                raise weights.options.refusal(f"adapts both {found[target]!r} and {module!r}")
        return found

    def _target_of(self, module: str) -> str | None:
        if module in self._heads:
            return self._heads[0]
        names = (module.removeprefix(root) for root in self._roots if module.startswith(root))
        return next((name for name in names if name in self._targets.by_name), None)

    def _check_fit(self, weights: AdapterWeights, module: str, name: str) -> None:
        target, given = self._targets.by_name[name], weights.modules[module]
        if _described(given) != _described(target):
            raise weights.options.refusal(
                f"adapts {module!r} as {_described(given)}, and this model's is "
                f"{_described(target)}: it is for another base model"
            )
        held = target.stack.a.dtype
        largest = max(given.a.abs().max().item(), given.b.abs().max().item() * target.gain)
        if largest > torch.finfo(held).max:
            raise weights.options.refusal(f"has a value for {module!r} that overflows {held}")

    def _check_completeness(self, weights: AdapterWeights, modules: dict[str, str]) -> None:
        """PEFT would skip a tensor that the config does not name, and make up a missing one."""
        options, head = weights.options, self._heads[0]
        roots = (module.removesuffix(name) for name, module in modules.items() if name != head)
        root = next(roots, self._roots[0])
        for name, target in self._targets.by_name.items():
            in_a_layer = name != head and not target.is_embedding
            if options.ties_weights and not in_a_layer:
                continue  # PEFT then adapts the embedding and the head if it is told of either.
            module = modules.get(name, name if name == head else root + name)
            wanted = options.targets(module, in_a_layer)
            if wanted is True and name not in modules:
                raise options.refusal(
                    f"has no tensors for {module!r}, which its config targets: it is incomplete, "
                    "or for another base model"
                )
            if wanted is False and name in modules:
                raise options.refusal(f"has tensors for {module!r}, which its config leaves out")

    def _check_copy(self, weights: AdapterWeights, module: str, copy: BaseCopy) -> None:
        """PEFT would load the copy over the base model's weight, so the two must be equal."""
        name, refusal = self._target_of(module), weights.options.refusal
        target = self._targets.by_name.get(name or "")
        if not (name and target and (target.is_embedding or name == self._heads[0])):
            raise refusal(f"has the tensor {copy.key!r}, which plain LoRA does not use")
        is_a_table = copy.values.ndim == 2 and copy.values.is_floating_point()
        equal = is_a_table and self._targets.holds(name, copy.values)
        if equal is None:
            raise refusal(
                f"has {copy.key!r}, which cannot be compared with this model's, as that is "
                "quantized: if it was not trained, save with save_embedding_layers=False"
            )
        if not equal:
            raise refusal(
                f"has {copy.key!r} with other values than this model's, and replacing a whole "
                "weight is not supported"
            )


def _described(module: LowRank | Target) -> str:
    outputs, inputs = (
        (len(module.b), module.a.shape[1]) if isinstance(module, LowRank) else module[:2]
    )
    if module.is_embedding:
        return f"an embedding of {inputs} entries and width {outputs}"
    return f"a matrix of {inputs} inputs and {outputs} outputs"
