"""Lays quantized weights out as layout.py describes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep_generator.kernels.cpu.panels import by_panel
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.quantized.layout import PANEL, STEPS, Layout, blocking
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.sources import CHUNK, Encoding, Quantized, take_outputs

_VALUES_AT_ONCE = 2**22  # Bounds the copies that packing makes.
_EACH_BYTE = 0x01010101
_TABLES = "scales", "offsets", "multipliers", "offset_multipliers"  # In a record's order.


def matrix_shape(encoding: Encoding, outputs: int, inputs: int) -> tuple[int, int, int]:
    """Panels, records and a record's bytes. With a gate, `outputs` counts both parts."""
    records, chunks = blocking(encoding, inputs)
    return -(-outputs // PANEL), records, Layout.of(encoding).record_bytes(chunks)


def write_panels(team: Team, parts: Sequence[Quantized], data: Tensor) -> None:
    """`parts` are a weight, or a gate and its partner."""
    share, inputs = PANEL // len(parts), parts[0].values.shape[1]
    at_once = max(1, _VALUES_AT_ONCE // (PANEL * inputs))
    for first in range(0, len(data), at_once):
        outputs = slice(first * share, (first + at_once) * share)
        pieces = [take_outputs(part, outputs) for part in parts]
        _write_tables(pieces, data[first : first + at_once])
        _write_values(team, pieces, data[first : first + at_once])


def _write_tables(parts: Sequence[Quantized], data: Tensor) -> None:
    (panels, records, _), start = data.shape, 0
    for name in _TABLES:
        if getattr(parts[0], name, None) is None:
            continue
        table = by_panel([getattr(part, name) for part in parts], PANEL)
        if parts[0].encoding.is_float8:
            table = table * 256
        table = table.transpose(1, 2).contiguous().view(torch.int8).view(panels, records, -1)
        data[:, :, start : start + table.shape[2]] = table
        start += table.shape[2]


def _write_values(team: Team, parts: Sequence[Quantized], data: Tensor) -> None:
    encoding, inputs = parts[0].encoding, parts[0].values.shape[1]
    layout, (records, chunks) = Layout.of(encoding), blocking(encoding, inputs)
    values = by_panel([part.values.view(torch.int8) for part in parts], PANEL)
    if missing := records * chunks * CHUNK - inputs:
        values = pad(values, (0, missing))
    out = data[:, :, layout.values_at :]
    if encoding.is_float8:
        by_input = values.view(len(data), PANEL, records, -1).permute(0, 2, 3, 1)
        out.view(by_input.shape).copy_(by_input)
        return
    words = out.view(torch.int32)
    form = records, chunks, layout.bits, layout.zero_point
    arguments = values.view(torch.int32), *form, words, words.stride(1)
    team.run(Program([Launch(_interleave, len(data), arguments)]))


def _interleave(
    panel: int,
    _: Pointer,
    values: Pointer,  # [panels, PANEL, steps], four values to a word.
    records: int,
    chunks: int,
    bits: int,
    zero_point: int,
    out: Pointer,
    record_stride: int,
) -> None:
    # Flipping the sign bit adds the zero point.
    flip, spare = zero_point * _EACH_BYTE, bits - 4
    low, high = 15 * _EACH_BYTE, ((1 << spare) - 1) * _EACH_BYTE
    for index in range(records * chunks):
        record, chunk = divmod(index, chunks)
        planes = out + ((panel * records + record) * record_stride + chunk * bits * PANEL)
        for column in range(PANEL):
            steps = values + ((panel * PANEL + column) * records * chunks + index) * STEPS
            if bits == 8:
                for step in range(STEPS):
                    planes[step * PANEL + column] = steps[step] ^ flip
                continue
            for plane in range(4):
                first, second = steps[2 * plane] ^ flip, steps[2 * plane + 1] ^ flip
                planes[plane * PANEL + column] = first & low | (second & low) << 4
            for plane in range(spare):
                word, count = 0, STEPS // spare
                for at in range(count):
                    word |= ((steps[plane * count + at] ^ flip) >> 4 & high) << at * spare
                planes[(4 + plane) * PANEL + column] = word
