"""Tensors under transformers' names, whether they lie in safetensors files or in memory."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.formats.checkpoint import Stack
from lockstep_generator.models.formats.schemes.base import FLOATS, Header, Module, Scheme
from lockstep_generator.models.formats.schemes.modules import quantized_modules
from lockstep_generator.models.formats.stored import StoredCheckpoint

# By the names that safetensors gives them.
DTYPES: Mapping[str, torch.dtype] = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn},
}


class NamedCheckpoint(StoredCheckpoint):
    def __init__(
        self,
        name: str,
        headers: Mapping[str, Header],
        load: Callable[[str], Tensor],
        scheme: Scheme | None,
        dtype: torch.dtype | None,
    ) -> None:
        """With no `dtype`, the model takes the one that most of its weights have."""
        self._headers, self._load = headers, load
        self._unread = set(headers)
        self._quantized = quantized_modules(name, scheme, headers, load)
        self._scheme, self._stacks = scheme, scheme.stack_sizes(headers) if scheme else {}

        floats: Counter[torch.dtype] = Counter()
        for key, header in headers.items():
            if DTYPES.get(header.dtype) in FLOATS and _weight_beside(key) not in self._quantized:
                floats[DTYPES[header.dtype]] += math.prod(header.shape)
        held = dtype or max(floats, key=floats.__getitem__, default=torch.float32)
        sizes = [scheme.size(module) for scheme, module in self._quantized.values()]
        sizes += self._stacks.values()
        super().__init__(
            name,
            held,
            parameters=floats.total() + sum(parameters for parameters, _ in sizes),
            weight_bytes=floats.total() * held.itemsize + sum(size for _, size in sizes),
            quantization=scheme.name if scheme and sizes else None,
        )

    @classmethod
    def of_tensors(
        cls, name: str, tensors: Mapping[str, Tensor], scheme: Scheme | None, dtype: torch.dtype
    ) -> Self:
        spelled = {it: spelling for spelling, it in DTYPES.items()}
        headers = {key: Header(spelled[it.dtype], tuple(it.shape)) for key, it in tensors.items()}
        return cls(name, headers, tensors.__getitem__, scheme, dtype)

    @property
    def unread(self) -> frozenset[str]:
        return frozenset(self._unread)

    def __contains__(self, key: str) -> bool:
        return key in self._headers or key in self._quantized or key in self._stacks

    def differ(self, key: str, other: str) -> bool:
        if key not in self or other not in self:
            return False
        if key in self._quantized or other in self._quantized:
            return True  # At worst, equal tables are held twice.
        self._unread -= {key, other}
        first = self._load(key)
        return not torch.equal(first, self._load(other).to(first.dtype))

    def read(self, key: str, *shape: int) -> Tensor:
        if key in self._quantized:
            raise StartupError(f"In {self.name!r}, {key} is quantized, and only matrices may be.")
        if key not in self._headers:
            raise StartupError(f"The weights of {self.name!r} lack {key}.")
        self._unread.discard(key)
        tensor = self._load(key)
        if tensor.shape != shape or tensor.dtype not in FLOATS:
            raise StartupError(
                f"In {self.name!r}, {key} is {tensor.dtype} {list(tensor.shape)}, where the "
                f"config calls for bfloat16, float16 or float32 {list(shape)}."
            )
        tensor = tensor.to(self.dtype) if len(shape) > 1 else tensor.to(torch.float32, copy=True)
        return self._hashed(tensor)

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        if key not in self._quantized:
            return super().matrix(key, outputs, inputs, transposed)
        scheme, module = self._quantized[key]
        if transposed and not scheme.takes_transposed:
            raise module.error(
                "weight", f"is stored transposed, which {scheme.name} does not support"
            )
        self._unread -= {f"{module.name}.{part}" for part in module.headers if part != "bias"}
        return self._hashed(scheme.matrix(module, outputs, inputs))

    def stack(self, key: str, form: Stack) -> list[WeightSource]:
        name, _, part = key.rpartition(".")
        own = {it: header for it, header in self._headers.items() if it.startswith(key)}
        if self._scheme is None or (key in own and DTYPES.get(own[key].dtype) in FLOATS) or not own:
            return super().stack(key, form)
        self._unread -= own.keys() - {f"{key}_bias"}
        headers = {it.rpartition(".")[2]: header for it, header in own.items()}
        experts = self._scheme.experts(Module(self.name, name, headers, self._load), part, form)
        return [it for expert in experts for it in form.parts_of(self._hashed(expert))]


def _weight_beside(key: str) -> str:
    return f"{key.rpartition('.')[0]}.weight"
