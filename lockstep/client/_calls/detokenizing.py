"""One sequence's text, from as many Detokenize calls as it takes.

What a tokenizer releases depends only on the rows it was sent, so a new call is brought to the old
one's state, held-back text included, by sending them again and discarding the answers.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from lockstep.client._calls.generating import Arrivals, Generating
from lockstep.client._cancelling import cancel_call, outcome
from lockstep.client._replicas.failover import Failover
from lockstep.client._replicas.pool import Pool
from lockstep.client._replicas.replica import Tokenizer
from lockstep.errors import LockstepError
from lockstep.v1 import generator_pb2
from lockstep.v1 import tokenizer_pb2 as pb

_REPLAYED_ROWS_A_MESSAGE = 512


class Detokenizing:
    """Every request has exactly one response."""

    _tokenizer: Tokenizer

    def __init__(
        self,
        tokenizers: Pool[Tokenizer],
        opening: pb.DetokenizeRequest,
        source: Generating,
        request_id: str,
    ) -> None:
        self._failover = Failover(tokenizers, opening.open.fingerprint, request_id)
        self._opening = opening
        self._source = source
        self._call: Any = None
        self._cancelled = False
        # gRPC leaks a read whose task is cancelled. Meanwhile, `cancel` alone ends that task.
        self.is_exchanging = False
        # What has been answered: prompt rows, generated tokens whose pieces have come, and those
        # whose pieces the tokenizer still holds back.
        self._prompt_rows = len(opening.prompt_rows)
        self._released = 0
        self._held = deque[generator_pb2.Token]()

    async def open(self) -> pb.DetokenizeResponse:
        """Raises a refusal."""
        return await self._failover.run(self._open_on)

    async def advance(self) -> tuple[Arrivals, pb.DetokenizeResponse, list[generator_pb2.Token]]:
        """Send on what has arrived. Also returns the generator's token for each piece."""
        arrivals = None
        while True:
            try:
                async with self._tokenizer.turns:
                    arrivals = arrivals or self._source.take()
                    response = await self._interruptible_exchange(_rows(arrivals))
                break
            except LockstepError as error:
                await self._failover.survive(self._tokenizer, error)
                await self.open()
        self._prompt_rows += len(arrivals.prompt_tokens)
        self._held += arrivals.tokens
        self._released += (count := len(response.pieces))
        return arrivals, response, [self._held.popleft() for _ in range(count)]

    def cancel(self) -> None:
        self._cancelled = True
        self._end_call()

    def _end_call(self) -> None:
        if self._call is not None:
            cancel_call(self._call)

    async def _open_on(self, tokenizer: Tokenizer) -> pb.DetokenizeResponse:
        self._end_call()
        self._tokenizer, self._call = tokenizer, tokenizer.start(tokenizer.stub.Detokenize)
        with tokenizer.calling():
            opened = await outcome(self._call, self._exchange(self._opening))
        for request in self._replay():
            await self._exchange(request)
        self._failover.accepted(tokenizer)
        return opened

    def _replay(self) -> Iterator[pb.DetokenizeRequest]:
        """Only a piece that is still to come needs its alternatives."""
        rows = [pb.Row(id=each) for each in self._source.output_ids[: self._released]]
        rows += [pb.Row(id=token.id, top_ids=token.top_ids) for token in self._held]
        name = "rows"
        if not rows:  # Else no more of the prompt's pieces will be asked for.
            ids = self._opening.open.prompt_ids[len(self._opening.prompt_rows) : self._prompt_rows]
            name, rows = "prompt_rows", [pb.Row(id=each) for each in ids]
        for start in range(0, len(rows), _REPLAYED_ROWS_A_MESSAGE):
            request = pb.DetokenizeRequest()
            getattr(request, name).extend(rows[start : start + _REPLAYED_ROWS_A_MESSAGE])
            yield request

    async def _interruptible_exchange(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self.is_exchanging = True
        try:
            return await self._exchange(request)
        finally:
            self.is_exchanging = False
            if self._cancelled:
                raise asyncio.CancelledError

    async def _exchange(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        with self._tokenizer.calling():
            try:
                await self._call.write(request)
            except (asyncio.InvalidStateError, grpc.aio.AioRpcError) as error:
                # A refusal answers a request, so a call that ends between two has lost its server.
                raise self._tokenizer.unavailable() from error
            response = await self._call.read()
        if not isinstance(response, pb.DetokenizeResponse):
            raise self._tokenizer.unavailable()
        return response


def _rows(arrivals: Arrivals) -> pb.DetokenizeRequest:
    request = pb.DetokenizeRequest()
    _add_rows(request.prompt_rows.add, arrivals.prompt_tokens)
    _add_rows(request.rows.add, arrivals.tokens)
    if arrivals.finish in (generator_pb2.FINISH_REASON_LENGTH, generator_pb2.FINISH_REASON_ABORT):
        request.ending = pb.ENDING_LENGTH
    elif arrivals.finish:
        request.ending = pb.ENDING_STOP_TOKEN
    return request


def _add_rows(add: Callable[[], pb.Row], tokens: list[generator_pb2.Token]) -> None:
    for token in tokens:
        row = add()  # With keywords it takes twice as long.
        row.id = token.id
        if top_ids := token.top_ids:
            row.top_ids.extend(top_ids[:])
