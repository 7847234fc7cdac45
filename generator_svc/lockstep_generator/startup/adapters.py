"""Reads the adapters of --lora, and decides how much room to keep for adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.kernels.lora import LoraLimits
from lockstep_generator.models.adapters.peft import AdapterWeights, read_adapter
from lockstep_generator.models.decoder import Decoder

# With --allow-updates and no limit given: the room for adapters that are loaded while serving.
_LATER_ADAPTERS, _LATER_RANK = 4, 64


@dataclass(frozen=True)
class PlannedAdapters:
    limits: LoraLimits
    weights: Mapping[str, AdapterWeights]  # By name.

    @property
    def folders(self) -> dict[str, Path]:
        return {name: it.folder for name, it in self.weights.items() if it.folder}

    def add_to(self, decoder: Decoder) -> tuple[Adapter, ...]:
        added = []
        for name, weights in self.weights.items():
            decoder.adapters.check(name, weights)
            added.append(decoder.adapters.add(name, weights))
        return tuple(added)


def plan_adapters(settings: Settings) -> PlannedAdapters:
    count, most, highest = len(settings.lora), settings.max_loras, settings.max_lora_rank
    if most is not None and count > most:
        raise StartupError(f"--lora names {count} adapters, and --max-loras is {most}.")
    weights = {name: read_adapter(path) for name, path in settings.lora}
    for it in weights.values():
        if highest is not None and it.rank > highest:
            raise it.options.refusal(f"has the rank {it.rank}, and --max-lora-rank is {highest}")
    rank = max((it.rank for it in weights.values()), default=0)
    if not settings.allow_updates or most == 0:
        return PlannedAdapters(LoraLimits(count, rank), weights)
    limits = LoraLimits(most or count + _LATER_ADAPTERS, highest or max(rank, _LATER_RANK), spare=1)
    return PlannedAdapters(limits, weights)
