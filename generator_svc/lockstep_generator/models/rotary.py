"""Rotary position tables, computed in float64 so that every machine rounds them alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def frequencies(rope: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Radians a position for each pair of dimensions, from a config's `rope_parameters`."""
    kind = rope.get("rope_type", "default")
    if kind in ("dynamic", "longrope"):
        raise ValueError(f"{kind} rope scaling makes a token's result depend on later tokens")
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"{kind} rope scaling is not supported")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")
    if kind != "default" and not rope.get("factor"):
        raise ValueError(f"{kind} rope scaling needs a factor")

    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    slowed = plain if kind == "default" else plain / rope["factor"]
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


def rotary_table(frequencies: Sequence[float], length: int) -> Tensor:
    """float32 [length, head_dim]: cosines, then sines."""
    angles = np.outer(np.arange(length), frequencies)
    return torch.from_numpy(np.hstack((np.cos(angles), np.sin(angles))).astype(np.float32))
