"""The memory that updates are copied into is used again, and the system may take it back."""

import asyncio
import io
import re
import sys
from pathlib import Path

import pytest
import torch

from lockstep_generator.models.formats.update_memory import UpdateMemory

MB = 2**20


def marked_free():
    return 1024 * int(
        re.search(r"LazyFree:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]
    )


def test_tensors_do_not_overlap_within_it_or_past_its_end():
    memory = UpdateMemory(MB)
    forms = [((3,), torch.int8), ((0, 5), torch.float32), ((), torch.float64)]
    forms += [((300, 1000), torch.bfloat16)] * 3 + [((7, 9), torch.float32)]
    tensors = [memory.allocate(*form).fill_(at) for at, form in enumerate(forms)]
    assert [(it.shape, it.dtype) for it in tensors] == forms
    assert all((it == at).all() for at, it in enumerate(tensors))


def test_a_tensor_is_sent_to_other_ranks_without_the_rest():
    torch.save(UpdateMemory(MB).allocate((8,), torch.float32), saved := io.BytesIO())
    assert saved.tell() < MB / 100


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_its_pages_are_marked_free_while_no_update_holds_them():
    memory, before = UpdateMemory(40 * MB + 1), marked_free()
    while not memory.is_warm:
        memory.warm_some()
    assert marked_free() - before > 30 * MB
    first = memory.allocate((40 * MB,), torch.int8).fill_(1)
    assert marked_free() - before < 10 * MB
    memory.release()
    assert marked_free() - before > 30 * MB
    assert memory.allocate((8,), torch.int8).data_ptr() == first.data_ptr()


@pytest.mark.anyio
async def test_warming_it_waits_for_an_update(serve, trained, fresh, monkeypatch):
    """Else it would write over weights that have been checked."""

    def never_done(memory):
        memory._warm = 0
        warm_some(memory)

    warm_some = UpdateMemory.warm_some
    expected = await fresh(trained)
    monkeypatch.setattr(UpdateMemory, "is_warm", False)
    monkeypatch.setattr(UpdateMemory, "warm_some", never_done)
    async with serve() as caller:
        update = await caller.turn()
        await update.check_folder(trained)
        await asyncio.sleep(0.1)
        await update.commit()
        assert await caller.answer() == expected
