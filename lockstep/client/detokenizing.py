"""One Detokenize call, in which every request has exactly one response."""

import asyncio

import grpc

from lockstep.client.services import Tokenizer
from lockstep.v1 import tokenizer_pb2


class Detokenizing:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        with tokenizer.calling():
            self._call = tokenizer.stub.Detokenize()

    async def exchange(
        self, request: tokenizer_pb2.DetokenizeRequest
    ) -> tokenizer_pb2.DetokenizeResponse:
        with self._tokenizer.calling():
            try:
                await self._call.write(request)
            except (asyncio.InvalidStateError, grpc.aio.AioRpcError) as error:
                # A refusal answers a request, so a call that ends between two has lost its server.
                raise self._tokenizer.unavailable() from error
            response = await self._call.read()
        if not isinstance(response, tokenizer_pb2.DetokenizeResponse):
            raise self._tokenizer.unavailable()
        return response

    def cancel(self) -> None:
        self._call.cancel()
