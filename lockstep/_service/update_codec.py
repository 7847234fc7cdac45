"""Encodes and decodes `UpdateRequest`, with a short cut for the messages that are only data.

protobuf copies a `bytes` field six times between the sender's tensor and the generator's. Nearly
all of an update's messages are a whole chunk and nothing else, and so begin with the same few
bytes. Those take one copy here. On the wire they are what protobuf writes.
"""

from lockstep.v1 import weights_pb2 as pb

UPDATE_METHOD = "/lockstep.v1.WeightsService/Update"
CHUNK_BYTES = 2**20


def _prefix() -> bytes:
    request = pb.UpdateRequest(tensor=pb.TensorChunk(data=bytes(CHUNK_BYTES)))
    return request.SerializeToString()[:-CHUNK_BYTES]


_PREFIX = _prefix()


def encode_chunk(data: memoryview, header: pb.TensorChunk | None = None) -> bytes:
    """A request with these bytes of a tensor. Its first has the `header`."""
    if header is None and len(data) == CHUNK_BYTES:
        return _PREFIX + data
    request = pb.UpdateRequest(tensor=header)
    request.tensor.data = bytes(data)
    return request.SerializeToString()


def encode(request: pb.UpdateRequest | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()


def decode(encoded: bytes) -> pb.UpdateRequest | memoryview:
    """Of a request that is only a whole chunk, just the data."""
    if len(encoded) == len(_PREFIX) + CHUNK_BYTES and encoded.startswith(_PREFIX):
        return memoryview(encoded)[len(_PREFIX) :]
    return pb.UpdateRequest.FromString(encoded)
