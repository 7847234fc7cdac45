"""Rotary position tables, computed in float64 so that every machine rounds them alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

FIXED_LONGROPE = "fixed longrope"


def frequencies(rope: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Radians a position for each pair of so many dimensions, from `rope_parameters`."""
    kind = rope.get("rope_type", "default")
    if kind == "dynamic":
        raise ValueError("dynamic rope scaling makes a token's result depend on later tokens")
    if kind not in ("default", "linear", "llama3", "yarn", FIXED_LONGROPE):
        raise ValueError(f"{kind} rope scaling is not supported")
    if kind != "default" and not rope.get("factor"):
        raise ValueError(f"{kind} rope scaling needs a factor")

    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    slowed = plain if kind == "default" else plain / np.array(rope["factor"])
    if kind == "llama3":
        # Pairs that turn often within the original context stay as they are; the rest slow down.
        turns = plain * rope["original_max_position_embeddings"] / math.tau
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        slowed = kept * plain + (1 - kept) * slowed
    elif kind == "yarn":
        kept = np.interp(np.arange(len(plain)), _yarn_ramp(rope, head_dim), (1, 0))
        slowed = kept * plain + (1 - kept) * slowed
    # Rounded as the models were trained, which also hides the last bit of this machine's pow.
    return tuple(slowed.astype(np.float32).tolist())


def fixed_longrope(rope: Mapping[str, Any], stated: int, length: int | None) -> dict[str, Any]:
    """With one set of factors, for sequences of up to `length`, or else the `stated` context.

    transformers changes them as a sequence grows, so that a token's result depends on later ones.
    """
    original = rope["original_max_position_embeddings"]
    growth = max(1, rope.get("factor") or stated / original)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(growth, original))
    factors = rope["long_factor" if (length or stated) > original else "short_factor"]
    return {**rope, "rope_type": FIXED_LONGROPE, "factor": factors, "attention_factor": gain}


def rotated_gain(rope: Mapping[str, Any], is_partial: bool) -> float:
    """What the rotated dimensions are multiplied by, where `score_gain` cannot stand for that."""
    if rope.get("rope_type") == FIXED_LONGROPE:
        return float(np.float32(rope["attention_factor"]))
    return float(np.float32(math.sqrt(score_gain(rope)))) if is_partial else 1.0


def score_gain(rope: Mapping[str, Any]) -> float:
    """YaRN lengthens queries and keys alike, which multiplies scores by the square."""
    if rope.get("rope_type") != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope["factor"], 1))
    length = rope.get("attention_factor")
    if length is None:
        over, under = rope.get("mscale"), rope.get("mscale_all_dim")
        length = (1 + over * growth) / (1 + under * growth) if over and under else 1 + growth
    return float(np.float32(length * length))  # Rounded, to hide the last bit of log.


def context_length(rope: Mapping[str, Any], stated: int) -> int:
    """YaRN is switched on by adding it to a config, which goes on stating the old length."""
    if rope.get("rope_type") != "yarn":
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def _yarn_ramp(rope: Mapping[str, Any], head_dim: int) -> tuple[float, float]:
    """The last pair that stays as it is, and the first that is fully slowed."""
    most = rope["original_max_position_embeddings"] / math.tau  # The turns that pair 0 makes.
    first, last = (
        head_dim / 2 * math.log(most / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return first, max(min(last, head_dim - 1), first + 1e-3)


def rotary_table(frequencies: Sequence[float], length: int, gain: float = 1.0) -> Tensor:
    """float32 [length, twice the frequencies]: cosines, then sines."""
    angles = np.outer(np.arange(length), frequencies)
    return torch.from_numpy((gain * np.hstack((np.cos(angles), np.sin(angles)))).astype(np.float32))
