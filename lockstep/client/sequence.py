"""One sample of one prompt: the generator's ids go through the tokenizer and come out as parts."""

from collections import deque
from collections.abc import Iterable

from lockstep.client.detokenizing import Detokenizing
from lockstep.client.generating import Arrivals, Generating
from lockstep.client.results import Alternative, Choice, Encoding, Token
from lockstep.client.services import Services
from lockstep.client.wire import Template
from lockstep.v1 import generator_pb2, tokenizer_pb2


class Sequence:
    def __init__(
        self, services: Services, template: Template, prompt: Encoding | list[int], index: int
    ) -> None:
        self.prompt_ids = prompt.ids if isinstance(prompt, Encoding) else prompt
        self._services = services
        self._template = template
        self._prompt = prompt
        self._index = index
        self._generating: Generating | None = None
        self._detokenizing: Detokenizing | None = None
        # Tokens that the tokenizer has been sent, and whose pieces it still holds back.
        self._held = deque[generator_pb2.Token]()
        self._first_part: Choice | None = None

    @property
    def cached_tokens(self) -> int | None:
        """None until the generator has begun."""
        return None if self._generating is None else self._generating.cached_tokens

    async def open(self, generator_fingerprint: str) -> None:
        """Start both calls. Returns once both services have accepted, and raises a refusal."""
        request = generator_pb2.GenerateRequest(
            prompt_ids=self.prompt_ids, sample_index=self._index % self._template.n
        )
        request.MergeFrom(self._template.generate)
        self._generating = Generating(self._services.generator, request, generator_fingerprint)
        await self._generating.wait_until_answered()

        self._detokenizing = Detokenizing(self._services.tokenizer)
        response = await self._detokenizing.exchange(self._opening())
        self._first_part = Choice(self._index, "", [], prompt_ids=self.prompt_ids)
        self._first_part.prompt_text = response.prompt_text
        self._first_part.prompt_tokens = _tokens(response.prompt_pieces, [generator_pb2.Token()])
        # gRPC shows a refusal as empty headers and, a moment later, a status: it is here by now.
        await self._generating.wait_until_answered()

    async def next_part(self, at_least: int) -> Choice:
        """Waits for `at_least` more tokens, or the end, and returns those that are now final."""
        assert self._generating is not None
        assert self._detokenizing is not None
        while True:
            await self._generating.wait_for(at_least)
            async with self._services.turns:
                arrivals = self._generating.take()
                response = await self._detokenizing.exchange(_rows(arrivals))
            part = self._first_part or Choice(self._index, "", [])
            if arrivals.prompt_tokens:
                part.prompt_tokens += _tokens(response.prompt_pieces, arrivals.prompt_tokens)
            self._held += arrivals.tokens
            pieces = response.pieces[:]
            if pieces or arrivals.finish:
                break
        self._first_part = None
        part.text = response.text
        part.tokens = _tokens(pieces, [self._held.popleft() for _ in pieces])
        # The generator overruns a stop string by as much as timing allows, so the tokenizer's
        # cut comes before whatever the generator says.
        if response.HasField("stop"):
            part.finish_reason, part.stop_reason = "stop", response.stop
        elif arrivals.finish == generator_pb2.FINISH_REASON_LENGTH:
            part.finish_reason = "length"
        elif arrivals.finish == generator_pb2.FINISH_REASON_STOP_TOKEN:
            part.finish_reason, part.stop_reason = "stop", arrivals.tokens[-1].id
        elif arrivals.finish:
            part.finish_reason = "stop"
        return part

    def cancel(self) -> None:
        if self._generating is not None:
            self._generating.cancel()
        if self._detokenizing is not None:
            self._detokenizing.cancel()

    def _opening(self) -> tokenizer_pb2.DetokenizeRequest:
        request = tokenizer_pb2.DetokenizeRequest(open=self._template.open)
        request.open.prompt_ids.extend(self.prompt_ids)
        if isinstance(self._prompt, Encoding):
            request.open.prompt_text = self._prompt.text
            request.open.prompt_offsets.extend(self._prompt.offsets)
        if self._template.generate.HasField("prompt_logprobs"):
            # The generator has no row for the first token, which nothing predicts.
            request.prompt_rows.add(id=self.prompt_ids[0])
        return request


def _rows(arrivals: Arrivals) -> tokenizer_pb2.DetokenizeRequest:
    request = tokenizer_pb2.DetokenizeRequest()
    for token in arrivals.prompt_tokens:
        request.prompt_rows.add(id=token.id, top_ids=token.top_ids[:])
    add_row = request.rows.add
    for token in arrivals.tokens:
        add_row(id=token.id, top_ids=token.top_ids[:])
    if arrivals.finish == generator_pb2.FINISH_REASON_LENGTH:
        request.ending = tokenizer_pb2.ENDING_LENGTH
    elif arrivals.finish:
        request.ending = tokenizer_pb2.ENDING_STOP_TOKEN
    return request


def _tokens(
    pieces: Iterable[tokenizer_pb2.Piece], scores: Iterable[generator_pb2.Token]
) -> list[Token]:
    """Pairs the tokenizer's account of each token with the generator's."""
    return [
        Token(
            piece.id,
            piece.spelling,
            piece.data,
            piece.offset,
            score.logprob,
            score.rank,
            score.drafted,
            _alternatives(piece, score) if score.top_ids else [],
        )
        for piece, score in zip(pieces, scores, strict=False)
    ]


def _alternatives(piece: tokenizer_pb2.Piece, score: generator_pb2.Token) -> list[Alternative]:
    # A slice copies a repeated field in one call, which is quicker than iterating over it.
    columns = score.top_ids[:], piece.top_spellings[:], piece.top_data[:], score.top_logprobs[:]
    return list(map(Alternative, *columns))
