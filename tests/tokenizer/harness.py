"""A tokenizer service on a real port, with blocking calls that return plain values."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import grpc
import pytest

from lockstep._service.serving import CHANNEL_OPTIONS, listening
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService


@dataclass
class Reply:
    """A stream's responses, joined."""

    prompt_text: str = ""
    text: str = ""
    stop: str | None = None
    prompt_pieces: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    chunks: list = field(default_factory=list, compare=False)

    @property
    def tokens(self):
        return [piece.spelling for piece in self.prompt_pieces + self.pieces]

    @property
    def offsets(self):
        return [piece.offset for piece in self.prompt_pieces + self.pieces]

    def assert_tiles(self):
        """For a reply with echo."""
        text, offsets = self.prompt_text + self.text, self.offsets
        slices = [text[start:end] for start, end in pairwise([*offsets, len(text)])]
        assert offsets == sorted(offsets)
        assert not offsets or ("".join(slices), offsets[0]) == (text, 0)
        for piece, own in zip(self.prompt_pieces + self.pieces, slices, strict=True):
            if piece.spelling != own:
                assert piece.spelling == "bytes:" + "".join(f"\\x{b:02x}" for b in piece.data)
                with pytest.raises(UnicodeDecodeError):
                    piece.data.decode()


class Harness:
    def __init__(self, stub, model):
        self.stub = stub
        self.model = model

    def info(self):
        return self.stub.GetInfo(pb.TokenizerServiceGetInfoRequest())

    def encode(self, text, **options):
        return self.stub.Encode(pb.EncodeRequest(text=text, **options))

    def ids(self, text):
        return list(self.encode(text, add_special_tokens=False).ids)

    def decode(self, ids, **options):
        return self.stub.Decode(pb.DecodeRequest(ids=ids, **options)).text

    def chat(self, *messages, add_special_tokens=None, kwargs=None, **options):
        messages = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
        if kwargs is not None:
            options["chat_template_kwargs_json"] = json.dumps(kwargs)
        chat = pb.Chat(messages=messages, **options)
        return self.stub.Encode(pb.EncodeRequest(chat=chat, add_special_tokens=add_special_tokens))

    def opening(self, prompt, **options):
        if not isinstance(prompt, str):
            return pb.Open(prompt_ids=prompt, **options)
        encoded = self.encode(prompt)
        return pb.Open(
            prompt_ids=encoded.ids, prompt_text=prompt, prompt_offsets=encoded.offsets, **options
        )

    def complete(self, prompt, ids=(), cuts=(), top=(), ending=pb.ENDING_LENGTH, **options):
        """Detokenize `ids` after a text or ids. A new message starts at each row in `cuts`."""
        opening = self.opening(prompt, **options)
        rows = [("prompt_rows", i) for i in opening.prompt_ids if opening.echo]
        rows += [("rows", i) for i in ids]
        requests = [pb.DetokenizeRequest(open=opening)]
        for index, (kind, token_id) in enumerate(rows):
            if index in cuts:
                requests.append(pb.DetokenizeRequest())
            getattr(requests[-1], kind).add(id=token_id, top_ids=top)
        requests[-1].ending = ending
        return self.send(*requests)

    def stream(self, prompt, ids, **options):
        """The same, a row a message, after one that only opens."""
        return self.complete(prompt, ids, cuts=range(2**31), **options)

    def send(self, *requests):
        reply = Reply()
        for response in self.stub.Detokenize(iter(requests)):
            reply.chunks.append(response)
            reply.prompt_text += response.prompt_text
            reply.text += response.text
            reply.prompt_pieces += response.prompt_pieces
            reply.pieces += response.pieces
            reply.stop = response.stop if response.HasField("stop") else None
        assert reply.stop is not None or len(reply.chunks) == len(requests)
        return reply


@contextmanager
def running(model, **settings):
    service = TokenizerService.load(Settings(model=str(model), **settings))
    port, done = Future(), Future()

    async def serve():
        async with listening(SERVICE_NAME, service.register, "127.0.0.1", 0) as bound:
            port.set_result(bound)
            await asyncio.wrap_future(done)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port.result(30)}", CHANNEL_OPTIONS) as channel:
            yield Harness(TokenizerServiceStub(channel), model)
    finally:
        done.set_result(None)
        thread.join()


@contextmanager
def refused(param, words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()
    assert dict(caught.value.trailing_metadata())["lockstep-param"] == param


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def byte_ids(data):
    """In both small tokenizers."""
    return [3 + byte for byte in data]
