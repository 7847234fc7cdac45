"""Finding GGUF files, and refusing those that are damaged."""

import random
import struct

import gguf
import numpy as np
import pytest

from lockstep._service import hub
from lockstep._service.gguf.header import BLOCKS
from lockstep._service.gguf.model import GgufModel
from lockstep._service.gguf.naming import choose_file
from lockstep._service.startup import StartupError
from lockstep.cli.serve import welcome
from lockstep.settings import Settings
from tests.support.gguf_files import FIXTURES, Type, edited, read_gguf

LLAMA = FIXTURES / "llama.gguf"


def refusal(path):
    with pytest.raises(StartupError) as caught:
        GgufModel(path)
    return str(caught.value)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda it: it.stem)
def test_the_header_reads_as_the_gguf_package_reads_it(path):
    model = GgufModel(path)
    assert model.metadata == read_gguf(path)[0]
    assert [(it.name, it.type, it.start, it.size) for it in model.tensors.values()] == [
        (it.name, it.tensor_type.name, it.data_offset, it.n_bytes)
        for it in gguf.GGUFReader(path).tensors
    ]


@pytest.mark.parametrize(
    "kind", [it for it in Type if it.name not in BLOCKS], ids=lambda it: it.name
)
def test_another_type_is_refused_by_name(tmp_path, kind):
    rows = np.zeros((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    path = edited(tmp_path, tensors={"output.weight": (kind.name, rows)})
    assert f"stores 'output.weight' as {kind.name}, and only" in refusal(path)


def test_a_file_cut_anywhere(tmp_path):
    data, path = LLAMA.read_bytes(), tmp_path / "cut.gguf"
    for length in range(4, len(data), 97):
        path.write_bytes(data[:length])
        assert "is truncated" in refusal(path)


def test_a_damaged_header_gives_no_other_error(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.gguf", 0
    header = min(it.start for it in GgufModel(LLAMA).tensors.values())
    for _ in range(400):
        data = bytearray(LLAMA.read_bytes())
        data[rng.randrange(header)] = rng.choice([0, 9, 0x7F, 0xFF])
        path.write_bytes(data)
        try:
            GgufModel(path)
        except StartupError:
            refused += 1
    assert refused > 100


def _after(name, data, skip, new):
    start = data.index(name) + len(name) + skip
    return data[:start] + new + data[start + len(new) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: b"", "is not a GGUF file"),
        (lambda it: b"version https://git-lfs", "is not a GGUF file"),
        (lambda it: _after(b"GGUF", it, 0, struct.pack("<I", 1)), "version 1 of GGUF"),
        (lambda it: _after(b"GGUF", it, 0, struct.pack(">I", 3)), "big-endian"),
        (lambda it: _after(b"ggml.token_type", it, 8, b"\xff" * 8), "truncated or damaged"),
        (lambda it: _after(b"output_norm.weight", it, 16, bytes(8)), "overlaps"),
        (lambda it: _after(b"output_norm.weight", it, 16, b"\x01"), "not aligned"),
        (lambda it: _after(b"output_norm.weight", it, 12, b"\x08"), "not whole blocks of Q8_0"),
        (lambda it: _after(b"output_norm.weight", it, 12, b"\xc8"), "as type 200"),
        (lambda it: it.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "'blk.0.ffn_up.weight' twice"),
        (lambda it: it.replace(b"general.name", b"general.type"), "'general.type' twice"),
    ],
)
def test_damage(tmp_path, damage, cause):
    (path := tmp_path / "damaged.gguf").write_bytes(damage(LLAMA.read_bytes()))
    assert cause in refusal(path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_splits(tmp_path, small_first_shard):
    edited(tmp_path, split_max_tensors=12, small_first_shard=small_first_shard)
    first, second, *_, last = sorted(tmp_path.iterdir())
    assert GgufModel(last).path == first
    assert GgufModel(last).tensors.keys() == GgufModel(LLAMA).tensors.keys()

    kept = second.read_bytes()
    second.write_bytes(kept[:-100])
    assert f"{second} is truncated" in refusal(first)
    second.write_bytes(last.read_bytes())
    assert f"{second} has split.no" in refusal(first)
    second.unlink()
    assert f"split {second.name} is missing" in refusal(first)
    assert "Splits must keep their names" in refusal(first.rename(tmp_path / "renamed.gguf"))


FILES = [
    *("README.md", "m-BF16.gguf", "m-f16.gguf", "mmproj-m-f16.gguf", "m.Q4_K_M.gguf"),
    *("m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("a-Q4_0.gguf", "b-Q4_0.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k_m", "m.Q4_K_M.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("b-Q4_0.gguf", "b-Q4_0.gguf"),
    ],
)
def test_a_tag_names_one_file(tag, file):
    assert choose_file("owner/name", tag, FILES) == file


def test_a_tag_that_names_none_or_several():
    with pytest.raises(StartupError, match=r"several GGUF files .*: a-Q4_0.gguf, b-Q4_0.gguf"):
        choose_file("owner/name", "Q4_0", FILES)
    with pytest.raises(StartupError, match=r"no GGUF file for 'Q4_K': it has .*m.Q4_K_M.gguf"):
        choose_file("owner/name", "Q4_K", FILES)


def test_local_names(tmp_path):
    (file := tmp_path / "a:b-Q8_0.gguf").touch()
    for name in (str(file), f"{tmp_path}:Q8_0"):
        assert (hub.fetch_gguf(name, None), hub.pinned_revision(name, None)) == (file, None)
    assert hub.fetch_gguf(str(tmp_path), None) is hub.fetch_gguf("owner/name", None) is None
    with pytest.raises(StartupError, match=r"There is no file 'models/absent\.gguf'"):
        hub.fetch_gguf("models/absent.gguf", None)


def test_the_welcome_offers_a_chat_only_with_a_template(tmp_path):
    assert "/v1/chat/completions" in welcome(Settings(), LLAMA)
    plain = edited(tmp_path, metadata={"tokenizer.chat_template": None})
    assert "/v1/completions" in welcome(Settings(), plain)
