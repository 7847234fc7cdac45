"""The short cut for whole chunks reads and writes what protobuf does."""

import random

import pytest
from safetensors.torch import load_file

from lockstep._service.update_codec import CHUNK_BYTES, decode, encode_chunk
from lockstep.v1.weights_pb2 import TensorChunk, UpdateRequest
from tests.support.models import write_model
from tests.support.replicas import replicas_of
from tests.support.tokenizers import write_byte_level_tokenizer

DATA = random.Random(0).randbytes(CHUNK_BYTES + 1)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES - 3, CHUNK_BYTES, CHUNK_BYTES + 1])
@pytest.mark.parametrize("name", ["", "w"])
def test_a_chunk_on_the_wire(name, size):
    """With the name and 3 bytes fewer, a request is as long as a whole chunk's."""
    request = UpdateRequest(tensor=TensorChunk(name=name, data=DATA[:size]))
    encoded = encode_chunk(memoryview(DATA)[:size], TensorChunk(name=name) if name else None)
    assert encoded == request.SerializeToString()
    assert decode(encoded) == (DATA[:size] if size == CHUNK_BYTES and not name else request)


def test_a_field_after_a_whole_chunk_is_not_taken_for_data():
    later = UpdateRequest(tensor=TensorChunk(name="w")).SerializeToString()
    request = decode(encode_chunk(memoryview(DATA)[:CHUNK_BYTES]) + later)
    assert request.tensor == TensorChunk(name="w", data=DATA[:CHUNK_BYTES])


def test_tensors_of_several_chunks_arrive_as_their_folder_does(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    write_model(tmp_path, 30_000)
    tensors = load_file(tmp_path / "model.safetensors")
    assert max(it.nbytes for it in tensors.values()) > 3 * CHUNK_BYTES
    to_be_rounded = {name: it.float().numpy() for name, it in tensors.items()}
    with replicas_of(tmp_path) as shared, shared.session() as replicas:
        replicas.add().start()
        fingerprints = set(
            map(replicas.client().update_weights, (tmp_path, tensors, to_be_rounded))
        )
    assert len(fingerprints) == 1
