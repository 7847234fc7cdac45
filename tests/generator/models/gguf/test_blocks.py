"""Each type is read as the `gguf` package dequantizes it, bit for bit."""

import gguf
import numpy as np
import pytest
import torch

from lockstep._service.gguf.header import BLOCKS
from lockstep._service.gguf.model import GgufModel
from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import dequantized
from lockstep_generator.models.formats.gguf.tensors import read_tensor
from tests.support.gguf_files import QUANTIZED, Type, random_blocks, write_gguf
from tests.support.quantized import random_source


def stored(folder, kind, rows):
    path = write_gguf(folder / "a.gguf", {"general.architecture": "llama"}, {"w": (kind, rows)})
    return GgufModel(path).tensors["w"]


@pytest.mark.parametrize("shape", [(1, 256), (7, 768), (1100, 512)], ids=str)
@pytest.mark.parametrize("kind", BLOCKS)
def test_values(tmp_path, kind, shape):
    if kind in QUANTIZED:
        rows = random_blocks(kind, *shape)
    else:
        rows = gguf.quantize(np.random.default_rng(0).standard_normal(shape, "f4"), Type[kind])
    weight = read_tensor(stored(tmp_path, kind, rows))
    assert torch.equal(dequantized(weight), torch.tensor(gguf.dequantize(rows, Type[kind])))
    if kind in QUANTIZED:
        assert weight.encoding == random_source(kind.lower(), *shape).encoding


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_scale_that_is_not_finite(tmp_path, kind):
    rows = random_blocks(kind, 3, 256)
    rows[1] = 0xFF
    with pytest.raises(StartupError, match="w has a scale that is not finite"):
        read_tensor(stored(tmp_path, kind, rows))


def test_a_file_that_shrinks_after_its_header_was_read(tmp_path):
    tensor = stored(tmp_path, "Q8_0", random_blocks("Q8_0", 3, 256))
    tensor.path.write_bytes(tensor.path.read_bytes()[:-100])
    with pytest.raises(StartupError, match="truncated"):
        read_tensor(tensor)
