"""Unpacks GGUF's quantized blocks into `Grouped` sources. No stored value changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep._service.gguf.header import BLOCKS
from lockstep_generator.kernels.sources import Grouped

_Bytes: TypeAlias = NDArray[np.uint8]
_Fields: TypeAlias = dict[str, NDArray[Any]]  # Of `Grouped`, each with a row for each block.

_WEIGHTS_AT_ONCE = 2**19  # So that temporaries stay in the CPU's cache.


def _halves(blocks: _Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view("<f2")


def _bit_fields(packed: _Bytes, width: int, run: int, to_bit: int = 0) -> _Bytes:
    """A byte for each field of `width` bits, moved up by `to_bit`.

    Each `run` bytes hold that many weights in their lowest fields, the next in the fields above.
    """
    # Eight bytes at a time. The mask drops what a shift brings in from the next byte.
    words = np.ascontiguousarray(packed).view("<u8")
    mask = np.uint64((2**width - 1) * 0x0101_0101_0101_0101)
    fields = [((words >> shift) & mask) << to_bit for shift in range(0, 8, width)]
    runs = [field.view(f"V{run}") for field in fields]
    return np.stack(runs, axis=-1).reshape(len(packed), -1).view(np.uint8)


def _centered(values: _Bytes, bits: int) -> NDArray[np.int8]:
    return values.view(np.int8) - np.int8(2 ** (bits - 1))


def _q8_0(blocks: _Bytes) -> _Fields:
    return {"scales": _halves(blocks, 0), "values": blocks[:, 2:].view(np.int8)}


def _q4_0(blocks: _Bytes) -> _Fields:
    return {"scales": _halves(blocks, 0), "values": _centered(_bit_fields(blocks[:, 2:], 4, 16), 4)}


def _q5_0(blocks: _Bytes) -> _Fields:
    fifth = np.unpackbits(blocks[:, 2:6].ravel(), bitorder="little").reshape(-1, 32) * np.uint8(16)
    values = _bit_fields(blocks[:, 6:], 4, 16) | fifth
    return {"scales": _halves(blocks, 0), "values": _centered(values, 5)}


def _k_scales(blocks: _Bytes) -> _Fields:
    """Q4_K's and Q5_K's: two float16, then 8 + 8 multipliers of 6 bits in three words.

    The first two words hold the first four of each kind, under the top two bits of the last four.
    The third holds the low four bits of those.
    """
    *words, third = np.ascontiguousarray(blocks[:, 4:16]).view("<u4").T
    fields: _Fields = {"scales": _halves(blocks, 0), "offsets": _halves(blocks, 2)}
    for name, word, shift in zip(("multipliers", "offset_multipliers"), words, (0, 4), strict=True):
        last_four = (third >> shift) & 0x0F0F_0F0F | (word >> 2) & 0x3030_3030
        fields[name] = np.stack([word & 0x3F3F_3F3F, last_four], axis=1).view(np.int8)
    return fields


def _q4_k(blocks: _Bytes) -> _Fields:
    return _k_scales(blocks) | {"values": _bit_fields(blocks[:, 16:], 4, 32).view(np.int8)}


def _q5_k(blocks: _Bytes) -> _Fields:
    values = _bit_fields(blocks[:, 48:], 4, 32) | _bit_fields(blocks[:, 16:48], 1, 32, to_bit=4)
    return _k_scales(blocks) | {"values": values.view(np.int8)}


def _q6_k(blocks: _Bytes) -> _Fields:
    low, high = blocks[:, :128], blocks[:, 128:192]
    return {
        "values": _centered(_bit_fields(low, 4, 64) | _bit_fields(high, 2, 32, to_bit=4), 6),
        "multipliers": blocks[:, 192:208].view(np.int8),
        "scales": _halves(blocks, 208),
    }


class _Form(NamedTuple):
    fields: Callable[[_Bytes], _Fields]
    bits: int
    signed: bool = True


_FORMS: Mapping[str, _Form] = {
    "Q8_0": _Form(_q8_0, 8),
    "Q4_0": _Form(_q4_0, 4),
    "Q5_0": _Form(_q5_0, 5),
    "Q4_K": _Form(_q4_k, 4, signed=False),
    "Q5_K": _Form(_q5_k, 5, signed=False),
    "Q6_K": _Form(_q6_k, 6),
}


def unpack(kind: str, rows: _Bytes) -> Grouped:
    """`rows` holds each output's blocks as they are stored."""
    form, (block, size) = _FORMS[kind], BLOCKS[kind]
    blocks, step = rows.reshape(-1, size), _WEIGHTS_AT_ONCE // block
    fields = {
        name: np.empty((len(blocks), field.shape[1]), field.dtype)
        for name, field in form.fields(blocks[:1]).items()
    }
    for first in range(0, len(blocks), step):
        for name, field in form.fields(blocks[first : first + step]).items():
            fields[name][first : first + step] = field
    tensors = {name: torch.from_numpy(it).view(len(rows), -1) for name, it in fields.items()}
    return Grouped(bits=form.bits, block=block, signed=form.signed, **tensors)
