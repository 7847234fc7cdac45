"""Turns a trainer's named tensors into encoded messages, without importing torch or numpy."""

import asyncio
import reprlib
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from lockstep._service.update_codec import CHUNK_BYTES, encode_chunk
from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError
from lockstep.v1 import weights_pb2 as pb

NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""torch tensors on any device, or numpy arrays, as from `state_dict` or `named_parameters`."""

_WANTED = "a folder's path, or (name, tensor) pairs such as model.named_parameters()"
# From the names that torch and numpy share to those of safetensors.
_DTYPES = MappingProxyType(
    {
        "float64": "F64",
        "float32": "F32",
        "float16": "F16",
        "bfloat16": "BF16",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
        "int64": "I64",
        "int32": "I32",
        "int16": "I16",
        "int8": "I8",
        "uint8": "U8",
        "bool": "BOOL",
    }
)


class _HostTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


def pairs(tensors: NamedTensors) -> Iterator[object]:
    if isinstance(tensors, bytes) or not isinstance(tensors, Iterable):
        raise InvalidRequestError(
            f"weights must be {_WANTED}, not a {type(tensors).__name__}.", "weights"
        )
    return iter(tensors.items() if isinstance(tensors, Mapping) else tensors)


async def tensor_messages(remaining: Iterator[object], served_dtype: str) -> AsyncIterator[bytes]:
    """One tensor at a time is taken from the iterator and copied to the host, in a thread.

    torch's float32 matrices are first rounded to `served_dtype`, as the generator would round them.
    """
    while tensor := await asyncio.to_thread(_next_on_host, remaining, served_dtype):
        header = pb.TensorChunk(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape)
        for start in range(0, max(len(tensor.data), 1), CHUNK_BYTES):
            yield encode_chunk(tensor.data[start : start + CHUNK_BYTES], None if start else header)
        del tensor  # Else two would be on the host while the next is copied.


def _next_on_host(remaining: Iterator[object], served_dtype: str) -> _HostTensor | None:
    for pair in remaining:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InvalidRequestError(
                f"weights must be {_WANTED}, but it holds a {type(pair).__name__} that is no such "
                "pair.",
                "weights",
            )
        if not checks.text("weights", pair[0]):
            raise InvalidRequestError("weights holds a tensor with an empty name.", "weights")
        return _on_host(pair[0], pair[1], served_dtype)
    return None


def _on_host(name: str, tensor: Any, served_dtype: str) -> _HostTensor:
    def refusal(problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"The tensor {name[:200]!r} {problem}.", "weights")

    # Whoever holds a tensor has imported its library already.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
    elif numpy and isinstance(tensor, numpy.ndarray):
        dtype = tensor.dtype.name
    else:
        raise refusal(f"must be a torch tensor or a numpy array, not {reprlib.repr(tensor)}")
    if dtype not in _DTYPES:
        raise refusal(f"has the dtype {dtype}, which cannot be sent")
    if hasattr(tensor, "full_tensor"):
        raise refusal("is sharded over ranks; send what its full_tensor() returns")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            if dtype == "float32" and tensor.ndim > 1 and served_dtype in _DTYPES:
                dtype = served_dtype
            tensor = tensor.detach().to(getattr(torch, dtype))
            flat = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        else:
            flat = tensor.astype(tensor.dtype.newbyteorder("<"), copy=False).ravel().view("uint8")
    except (RuntimeError, TypeError) as error:  # Such as one on the meta device, or a sparse one.
        raise refusal(f"cannot be read: {str(error).rstrip('.')}") from error
    return _HostTensor(name, _DTYPES[dtype], tuple(tensor.shape), memoryview(flat))
