"""Compiles kernels for this CPU, once for each set of argument types, and keeps them on disk."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

from lockstep._service.startup import StartupError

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
    before = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_cache_folder())
    try:
        return numba.cfunc(numba.void(*arguments), cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = before


def callable_without_gil(
    function: Callable[..., None], arguments: tuple[Any, ...]
) -> Callable[..., None]:
    """`function`, to be called from Python with an integer for each argument."""
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    return prototype(compile_function(function, arguments).address)


@functools.cache
def _cache_folder() -> Path:
    """Named after all kernel sources, since Numba misses a change to a file that one calls into."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(root).expanduser() / "lockstep" / f"kernels-{digest}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="lockstep-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
