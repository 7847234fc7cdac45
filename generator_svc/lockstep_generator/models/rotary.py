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
    if kind not in ("default", "linear", "llama3"):
        raise ValueError(f"{kind} rope scaling is not supported")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")

    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    slowed = plain if kind == "default" else plain / rope["factor"]
    if kind == "llama3":
        # Pairs that turn often within the original context stay as they are; the rest slow down.
        turns = plain * rope["original_max_position_embeddings"] / math.tau
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        slowed = kept * plain + (1 - kept) * slowed
    # Rounded as the models were trained, which also hides the last bit of this machine's pow.
    return tuple(slowed.astype(np.float32).tolist())


def rotary_table(frequencies: Sequence[float], length: int) -> Tensor:
    """float32 [length, head_dim]: cosines, then sines."""
    angles = np.outer(np.arange(length), frequencies)
    return torch.from_numpy(np.hstack((np.cos(angles), np.sin(angles))).astype(np.float32))
