"""Reads adapter_config.json. An option that is switched on is implemented, or refused by name."""

import math
from collections.abc import Mapping
from typing import Any

import regex

from lockstep._service.startup import StartupError

_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "init_lora_weights", "ensure_weight_tying"),
}
# These change nothing once an adapter is trained, or count only with an option that is refused.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "peft_version"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The other ways to start an adapter, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_KNOWN_AS = {"use_dora": " (DoRA)", "alora_invocation_tokens": " (activated LoRA)"}
_MATCH_SECONDS = 10  # Of the whole process's CPU time. A sound pattern takes microseconds.


class LoraOptions:
    """A module is named as in transformers, with its root: "model.layers.0.mlp.up_proj"."""

    def __init__(self, label: str, config: Mapping[str, Any]) -> None:
        self._label, self._config = label, config
        self._refuse_what_is_not_implemented()
        self._rank, self._alpha = self._number("r"), self._number("lora_alpha")
        self._ranks, self._alphas = self._pattern("rank_pattern"), self._pattern("alpha_pattern")
        self._stabilized = self._switch("use_rslora")
        self.ties_weights = self._switch("ensure_weight_tying")
        self._targets = self._one_or_many("target_modules", str)
        self._excluded = self._one_or_many("exclude_modules", str)
        self._layers = _as_list(self._one_or_many("layers_to_transform", int))
        self._layer_lists = _as_list(self._one_or_many("layers_pattern", str) or None)

    def rank(self, module: str) -> float:
        return self._lookup(self._ranks, module, self._rank)

    def scale(self, module: str) -> float:
        alpha, rank = self._lookup(self._alphas, module, self._alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._stabilized else rank)

    def targets(self, module: str, in_a_layer: bool) -> bool | None:
        """Whether PEFT adapts the module. None if the config leaves that to PEFT's defaults."""
        if not self._targets:
            return None
        if self._excluded and self._is_among(module, self._excluded):
            return False
        if isinstance(self._targets, str) and self._targets.lower() == "all-linear":
            return in_a_layer
        if not self._is_among(module, self._targets):
            return False
        if isinstance(self._targets, str) or module in self._targets or not self._layers:
            return True
        return self._layer_index(module) in self._layers

    def refusal(self, problem: str) -> StartupError:
        return StartupError(f"The adapter {self._label!r} {problem}.")

    def _refuse_what_is_not_implemented(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self.refusal(
                f"has the peft_type {config.get('peft_type')!r:.80}, and only LORA is supported"
            )
        for option in sorted(config.keys() - _READ - _WITHOUT_EFFECT):
            if config[option]:
                known_as = _KNOWN_AS.get(option, "")
                raise self.refusal(f"sets {option!r:.80}{known_as}, which is not supported")
        if config.get("bias") not in (None, "none"):
            raise self.refusal(f"sets 'bias' to {config['bias']!r:.80}, which is not supported")
        if (init := config.get("init_lora_weights")) not in (None, *_PLAIN_INITS):
            raise self.refusal(
                f"sets 'init_lora_weights' to {init!r:.80}, which is not supported, since it may "
                "change the base model too: convert it to a plain LoRA adapter with PEFT"
            )

    def _number(self, option: str) -> float:
        value = self._config.get(option, 8)  # PEFT's default for both.
        if not _is_number(value):
            raise self._wrong(option, "a number")
        return float(value)

    def _switch(self, option: str) -> bool:
        if self._config.get(option) not in (None, False, True):
            raise self._wrong(option, "true or false")
        return bool(self._config.get(option))

    def _pattern(self, option: str) -> Mapping[str, float]:
        pattern = self._config.get(option) or {}
        if not isinstance(pattern, Mapping) or not all(map(_is_number, pattern.values())):
            raise self._wrong(option, "an object of numbers")
        return pattern

    def _one_or_many(self, option: str, kind: type) -> Any:
        value = self._config.get(option)
        if not all(type(item) is kind for item in _as_list(value)):
            raise self._wrong(option, f"one {kind.__name__} or a list of them")
        return value

    def _wrong(self, option: str, wanted: str) -> StartupError:
        return self.refusal(f"has {self._config[option]!r:.80} as {option}, which must be {wanted}")

    def _lookup(self, pattern: Mapping[str, float], module: str, default: float) -> float:
        """The first key that matches the end of the name wins."""
        found = (it for key, it in pattern.items() if self._match(rf"(.*\.)?({key})", module))
        return next(found, default)

    def _is_among(self, module: str, names: Any) -> bool:
        """One string is a regular expression, and a list holds the ends of names."""
        if isinstance(names, str):
            return bool(self._match(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _layer_index(self, module: str) -> int | None:
        for layers in self._layer_lists or ["[^.]+"]:
            if found := self._match(rf"(.*?\.)?({layers})\.(?P<index>\d+)\..*", module):
                return int(found["index"])
        return None

    def _match(self, pattern: str, module: str) -> Any:
        """Unlike `re`, `regex` has a timeout, and lets the other threads run meanwhile."""
        try:
            return regex.fullmatch(pattern, module, concurrent=True, timeout=_MATCH_SECONDS)
        except (regex.error, RecursionError, TimeoutError) as error:
            raise self.refusal(
                f"has a pattern that cannot be used, {pattern!r:.200} ({error})"
            ) from error


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set):
        return list(value)
    return [] if value is None else [value]
