"""Brings Triton's interpreter closer to a GPU. The kernels themselves are run as they are.

Its `tl.dot` is NumPy's matmul, whose order of summation follows the operands' shapes, and which
takes bfloat16's bits for integers. Here it is one chain over the inner dimension, so a test on the
interpreter shows that the kernels cut and order their sums alike, and says nothing of tensor cores.
"""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


def mend(patch):
    cast, launch = InterpreterBuilder.cast_impl, interpreter.GridExecutor.__call__
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_any_numpy(tensor, scope):
        """Triton 3.6 calls `int` on a scalar's array of one element, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def cast_to_nearest(self, source, wanted):
        """The interpreter's own cast to bfloat16 truncates."""
        kinds = source.dtype.scalar, wanted.scalar
        if kinds == (tl.bfloat16, tl.float32):
            return TensorHandle(_widened(source), tl.float32)
        if kinds == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return cast(self, source, wanted)

    def launch_quietly(self, *arguments, **options):
        """A GPU does not warn of NaN."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return launch(self, *arguments, **options)

    builder = interpreter.interpreter_builder
    patch.setattr(InterpreterBuilder, "create_dot", _dot)
    patch.setattr(InterpreterBuilder, "cast_impl", cast_to_nearest)
    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_for_any_numpy)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_quietly)
    # The rest save most of its time. It computes its overflow checks only to ignore them, and
    # patches the language anew for every launch and every call, where once is enough.
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    scope = interpreter._LangPatchScope
    with pytest.MonkeyPatch.context() as recording:
        recording.setattr(scope, "set_attr", lambda _, *change: patch.setattr(*change, False))
        interpreter._patch_lang(tl.sum.fn)  # Triton's own helpers see only `tl.core`.
        interpreter._patch_lang(_dot)
    patch.setattr(interpreter, "_patch_lang", lambda _: scope())
    patch.setattr(InterpretedFunction, "__call__", lambda f, *a, **k: f.rewrite()(*a, **k))


def reverse_programs(patch):
    """Runs a grid from its last program to its first. A GPU may take any order."""
    place = InterpreterBuilder.set_grid_idx

    def mirrored(self, *indexes):
        place(self, *(size - 1 - at for size, at in zip(self.grid_dim, indexes, strict=True)))

    patch.setattr(InterpreterBuilder, "set_grid_idx", mirrored)


def _widened(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _dot(_builder, a, b, sums, *_precision):
    total = sums.data.copy()
    for column, row in zip(_widened(a).T, _widened(b), strict=True):
        total += column[:, None] * row
    return TensorHandle(total, sums.dtype.scalar)
