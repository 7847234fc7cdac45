"""A kernel whose cached file is damaged, or is being written by another process."""

import ctypes
import random

import pytest
from numba import types

from lockstep_generator.kernels.cpu.compiler import compile_function
from lockstep_generator.kernels.cpu.disk_cache import cache_folder, unpacked

WORDS = (types.CPointer(types.int64),)


def triple(words):
    words[0] *= 3


def start():
    """Whether a new process would find `triple` in the cache. Either way it must work."""
    code, word = compile_function.__wrapped__(triple, WORDS), ctypes.c_int64(14)
    code.ctypes(ctypes.byref(word))
    assert word.value == 42
    return code.cache_hits == 1


def zeroed(data, first, count):
    return data[:first] + bytes(len(data[first : first + count])) + data[first + count :]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: zeroed(data, len(data) // 3, 512),
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "truncated", "partly zeroed", "zeroed"],
)
def test_a_damaged_kernel_is_compiled_again_once(damage, caplog):
    assert [start(), start(), caplog.text] == [False, True, ""]
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(), start()] == [False, True]
    assert caplog.messages == [f"{entry} is damaged; compiling that kernel again"]


def test_no_damage_gets_through(tmp_path):
    entry, rng = tmp_path / "entry", random.Random(0)
    with unpacked(entry) as folder:
        folder.mkdir()
        (folder / "code").write_bytes(rng.randbytes(100))
    intact = entry.read_bytes()
    for at in range(len(intact)):
        for damaged in {intact[:at], zeroed(intact, at, 16)} - {intact}:
            entry.write_bytes(damaged)
            with unpacked(entry) as folder:
                assert not folder.exists()


def test_two_writers_at_once_leave_one_whole_entry(tmp_path):
    entry = tmp_path / "entry"
    with unpacked(entry) as first, unpacked(entry) as second:
        for folder, text in ((first, "first"), (second, "second")):
            folder.mkdir()
            (folder / "index").write_text(text)
            (folder / text).write_text(text)
    with unpacked(entry) as folder:
        files = {path.name: path.read_text() for path in folder.iterdir()}
    assert files == {"index": "first", "first": "first"}
    assert list(tmp_path.iterdir()) == [entry]


def test_with_nowhere_to_write_every_start_compiles(tmp_path):
    (tmp_path / "lockstep").write_text("not a folder")
    assert [start(), start()] == [False, False]
