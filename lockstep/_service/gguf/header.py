"""Parses one GGUF file's header: its metadata, and where its tensors lie.

The `gguf` package's reader makes NumPy arrays for each string, which takes it many seconds on a
large vocabulary, and it does not check that the tensors fit the file.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lockstep._service.startup import StartupError

_MAX_HEADER_BYTES = 2**27  # The largest vocabularies take a tenth of this.
_STRING, _ARRAY = 8, 9
_SCALARS = "BbHhIif?  Qqd"  # `struct` codes, by the number of a value's type.
_LENGTH = struct.Struct("<Q")

# By their numbers. A dash stands for one that was withdrawn.
_TENSOR_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS "
    "IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - "
    "MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3"
)
# The types that are read: how many weights a block holds, in how many bytes.
BLOCKS: Mapping[str, tuple[int, int]] = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q5_0": (32, 22),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}


class StoredTensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # Outermost first, as in torch. The file lists them the other way.
    path: Path
    start: int

    @property
    def size(self) -> int:
        """In bytes."""
        weights, size = BLOCKS[self.type]
        return math.prod(self.shape) // weights * size


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(f"{path} is not a GGUF file.")
            size = path.stat().st_size
            length = min(size, _MAX_HEADER_BYTES)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
                header = _parse(_Cursor(data), path)
        _check_extents(header.tensors, size)
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}).") from error
    except (struct.error, OverflowError) as error:
        raise StartupError(f"{path} is truncated or damaged: its header does not end.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is damaged: its header has text that is not UTF-8.") from error
    except ValueError as error:
        raise StartupError(f"{path} {error}.") from error
    return header


class _Cursor:
    """Reading past the end raises struct.error or OverflowError."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position = data, 4

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return list(values)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self.position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise OverflowError
            strings.append(data[start:end].decode())
        self.position = end
        return strings

    def value(self, key: str) -> Any:
        kind = self.number("I")
        is_array = kind == _ARRAY
        kind, count = (self.number("I"), self.number("Q")) if is_array else (kind, 1)
        if kind == _ARRAY or kind >= len(_SCALARS):
            raise ValueError(f"is damaged: {key!r} has a value of no known type")
        values = self.strings(count) if kind == _STRING else self.numbers(_SCALARS[kind], count)
        return values if is_array else values[0]


def _parse(cursor: _Cursor, path: Path) -> Header:
    version = cursor.number("I")
    if version and not version & 0xFFFF:
        raise ValueError("is big-endian, which is not supported")
    if version not in (2, 3):
        raise ValueError(f"is in version {version} of GGUF, and only 2 and 3 are supported")
    tensor_count, key_count = cursor.numbers("Q", 2)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        if key in metadata:
            raise ValueError(f"is damaged: it has the key {key!r} twice")
        metadata[key] = cursor.value(key)
    tensors = [_parse_tensor(cursor, path) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or any(it.start % alignment for it in tensors):
        raise ValueError("is damaged: its tensors are not aligned as general.alignment says")
    first = cursor.position + -cursor.position % alignment
    return Header(metadata, [it._replace(start=first + it.start) for it in tensors])


def _parse_tensor(cursor: _Cursor, path: Path) -> StoredTensor:
    (name,) = cursor.strings(1)
    dimensions = cursor.number("I")
    if not 1 <= dimensions <= 4:
        raise ValueError(f"is damaged: {name!r} has {dimensions} dimensions")
    shape = tuple(reversed(cursor.numbers("Q", dimensions)))
    number = cursor.number("I")
    kind = dict(enumerate(_TENSOR_TYPES.split())).get(number, "-")
    if kind not in BLOCKS:
        raise ValueError(
            f"stores {name!r} as {f'type {number}' if kind == '-' else kind}, and only these types "
            f"are supported: {', '.join(BLOCKS)}"
        )
    if shape[-1] % BLOCKS[kind][0]:
        raise ValueError(f"is damaged: the rows of {name!r} are not whole blocks of {kind}")
    return StoredTensor(name, kind, shape, path, cursor.number("Q"))


def _check_extents(tensors: list[StoredTensor], file_size: int) -> None:
    end = 0
    for tensor in sorted(tensors, key=lambda it: it.start):
        if tensor.start < end:
            raise ValueError(f"is damaged: {tensor.name!r} overlaps another tensor")
        end = tensor.start + tensor.size
    if end > file_size:
        raise ValueError(f"is truncated: it has {file_size:,} bytes, and its tensors need {end:,}")
