"""Compiles kernels for this CPU, once for each set of argument types, and keeps them on disk."""

import ctypes
import functools
import hashlib
import logging
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.cpu.disk_cache import cache_folder, unpacked

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# No reference counts and no checks for division by zero: kernels see only numbers and pointers.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


@functools.cache
def cpu_features() -> frozenset[str]:
    """What Numba compiles for: this CPU, unless NUMBA_CPU_FEATURES says otherwise."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def check_cpu() -> None:
    if platform.machine() == "x86_64" and not {"avx2", "fma", "f16c"} <= cpu_features():
        raise StartupError("The CPU backend needs an x86-64 CPU with AVX2, FMA and F16C, or ARM.")


def inline(function: F) -> F:
    """A function that only kernels call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(function, forceinline=True, **wrappers, **_OPTIONS))


def plain(function: F) -> F:
    """An `inline` function as it was written, for Python to call."""
    return cast(F, cast(Any, function).py_func)


@functools.cache
def compile_function(function: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """`function` as native code, at `.address`."""
    signature, before = numba.void(*arguments), numba.config.CACHE_DIR
    with global_compiler_lock:  # CACHE_DIR is shared by all threads.
        try:
            with unpacked(_cache_entry(function, arguments)) as folder:
                numba.config.CACHE_DIR = str(folder)
                return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        except OSError as error:  # A read-only or full disk.
            logger.debug("%s cannot be cached (%s)", function.__name__, error)
            return numba.cfunc(signature, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = before


def callable_without_gil(
    function: Callable[..., None], arguments: tuple[Any, ...]
) -> Callable[..., None]:
    """`function`, to be called from Python with an integer for each argument."""
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    return prototype(compile_function(function, arguments).address)


def _cache_entry(function: Callable[..., None], arguments: tuple[Any, ...]) -> Path:
    """Machines and installs that share a home folder each get entries of their own."""
    build = sys.version, numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    key = repr((build, function.__code__.co_filename, [str(kind) for kind in arguments]))
    return cache_folder() / f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
