"""One sample of one prompt: the generator's ids go through the tokenizer and come out as parts."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager

from lockstep.client._calls.detokenizing import Detokenizing
from lockstep.client._calls.generating import Generating
from lockstep.client._calls.prompt_scores import PromptScores
from lockstep.client._replicas.services import EncodedPrompt, Services
from lockstep.client._requests.wire import Template
from lockstep.client.results import (
    Alternative,
    Choice,
    FingerprintChange,
    Info,
    Timing,
    Token,
    ToolCall,
    system_fingerprint,
)
from lockstep.errors import InvalidRequestError
from lockstep.v1 import generator_pb2, tokenizer_pb2


class Sequence:
    def __init__(
        self,
        services: Services,
        template: Template,
        prompt: EncodedPrompt | list[int],
        index: int,
        prompt_scores: PromptScores | None,
        prediction_ids: list[int],
    ) -> None:
        self.prediction_ids = prediction_ids
        self.prompt_ids = prompt.ids if isinstance(prompt, EncodedPrompt) else prompt
        self._services = services
        self._template = template
        self._prompt = prompt
        self._index = index
        self._prompt_scores = prompt_scores
        self._scores_prompt = prompt_scores is not None and index % template.n == 0
        self._grammar, self._reading = _reply_plan(prompt, template)
        self._generating: Generating | None = None
        self._detokenizing: Detokenizing | None = None
        self._first_part: Choice | None = None
        self._tokenizer_fingerprint = ""
        self._final_tokens = 0

    @property
    def cached_tokens(self) -> int | None:
        """None until the generator has begun."""
        return None if self._generating is None else self._generating.cached_tokens

    def predicted_among(self, count: int) -> int:
        """How many of its first `count` tokens the prediction foresaw."""
        return 0 if self._generating is None else bisect_left(self._generating.predicted, count)

    def timing(self, began: float) -> Timing | None:
        """None until a token has come."""
        source = self._generating
        if source is None or not source.output_ids:
            return None
        later, seconds = len(source.output_ids) - 1, source.last_token_at - source.first_token_at
        return Timing(source.first_token_at - began, seconds / later if later else None)

    async def open(self, info: Info, deadline: float | None) -> None:
        """Start both calls. Returns once both services have accepted, and raises a refusal."""
        request = generator_pb2.GenerateRequest(
            prompt_ids=self.prompt_ids,
            prediction_ids=self.prediction_ids,
            sample_index=self._index % self._template.n,
        )
        request.MergeFrom(self._template.generate)
        if not self._scores_prompt:
            request.ClearField("prompt_logprobs")
        if self._grammar:
            request.constraint.grammar = self._grammar
        request.resume.fingerprint = info.generator_fingerprint
        self._tokenizer_fingerprint = info.tokenizer_fingerprint
        self._generating = Generating(self._services.generators, request, deadline)
        await self._generating.wait_until_accepted()

        self._detokenizing = Detokenizing(
            self._services.tokenizers, self._opening(info), self._generating, request.request_id
        )
        response = await self._detokenizing.open()
        self._first_part = Choice(self._index, "", [], prompt_ids=self.prompt_ids)
        self._first_part.prompt_text = response.prompt_text
        self._first_part.prompt_tokens = _tokens(response.prompt_pieces, [generator_pb2.Token()])

    async def run(
        self,
        at_least: int,
        turn: AbstractAsyncContextManager[object],
        deliver: Callable[[Choice], Awaitable[None]],
    ) -> None:
        """Deliver the parts, waiting for `at_least` more tokens, or the end, before each.

        A part is made and delivered inside `turn`, which the request's sequences share.
        """
        assert self._generating is not None
        assert self._first_part is not None
        part, self._first_part, shared = self._first_part, None, self._prompt_scores
        if shared and self._scores_prompt:
            await self._generating.wait_for(1)
            await shared.places.acquire()  # Released when the first part is read.
        elif shared:
            await shared.wait()
        while True:
            await self._generating.wait_for(at_least)
            async with turn:
                if not await self._advance(part):
                    continue
                if shared:
                    if self._scores_prompt:
                        shared.give(part.prompt_tokens)
                    part.prompt_tokens, shared = shared.take(), None
                if part.finish_reason:
                    self.cancel()
                    return await deliver(part)
                await deliver(part)
            part = Choice(self._index, "", [])

    @property
    def is_exchanging(self) -> bool:
        """If so, `cancel` ends the task that is in `next_part`, which must not be cancelled."""
        return self._detokenizing is not None and self._detokenizing.is_exchanging

    def cancel(self) -> None:
        if self._generating is not None:
            self._generating.cancel()
        if self._detokenizing is not None:
            self._detokenizing.cancel()

    async def _advance(self, part: Choice) -> bool:
        """Add what has arrived to the part. True once it has final tokens, or the end."""
        assert self._detokenizing is not None
        arrivals, response, scores = await self._detokenizing.advance()
        if self._template.generate.return_routed_experts and not all(
            token.expert_layers for token in arrivals.prompt_tokens + arrivals.tokens
        ):
            raise InvalidRequestError(
                "The generator is of a release that has no return_routed_experts.",
                "return_routed_experts",
            )
        if arrivals.prompt_tokens:
            part.prompt_tokens += _tokens(response.prompt_pieces, arrivals.prompt_tokens)
        part.text += response.text  # The end of an echoed prompt may come before any piece.
        if not scores and not arrivals.finish:
            return False
        part.tokens = _tokens(response.pieces[:], scores)
        self._note_fingerprints(part)
        # The generator overruns a stop string by as much as timing allows, so the tokenizer's
        # cut comes before whatever the generator says.
        if response.HasField("stop"):
            part.finish_reason, part.stop_reason = "stop", response.stop
        elif arrivals.finish == generator_pb2.FINISH_REASON_LENGTH:
            part.finish_reason = "length"
        elif arrivals.finish == generator_pb2.FINISH_REASON_ABORT:
            part.finish_reason = "abort"
        elif arrivals.finish == generator_pb2.FINISH_REASON_STOP_TOKEN:
            part.finish_reason, part.stop_reason = "stop", arrivals.tokens[-1].id
        elif arrivals.finish:
            part.finish_reason = "stop"
        if self._reading is None:
            part.content = part.text
        else:
            _add_delta(part, response.delta)
        return True

    def _note_fingerprints(self, part: Choice) -> None:
        assert self._generating is not None
        first, self._final_tokens = self._final_tokens, self._final_tokens + len(part.tokens)
        for position, generator in self._generating.fingerprints.items():
            if first <= position < self._final_tokens:
                joined = system_fingerprint(self._tokenizer_fingerprint, generator)
                part.fingerprints.append(FingerprintChange(position, joined))

    def _opening(self, info: Info) -> tokenizer_pb2.DetokenizeRequest:
        request = tokenizer_pb2.DetokenizeRequest(open=self._template.open)
        request.open.fingerprint = info.tokenizer_fingerprint
        request.open.prompt_ids.extend(self.prompt_ids)
        if isinstance(self._prompt, EncodedPrompt) and self._prompt.offsets:
            request.open.prompt_text = self._prompt.text
            request.open.prompt_offsets.extend(self._prompt.offsets)
        if self._reading is not None:
            request.open.reading.CopyFrom(self._reading)
            seed, sample = self._template.generate.sampling.seed, self._index % self._template.n
            request.open.reading.call_id_salt = f"{seed} {sample}"
        if self._scores_prompt:
            # The generator has no row for the first token, which nothing predicts.
            request.prompt_rows.add(id=self.prompt_ids[0])
        return request


def _reply_plan(
    prompt: EncodedPrompt | list[int], template: Template
) -> tuple[str, tokenizer_pb2.Reading | None]:
    """The tokenizer's grammar and reading, which cannot make room inside a caller's own grammar."""
    if isinstance(prompt, list) or prompt.reading is None:
        return "", None
    if template.generate.constraint.WhichOneof("kind") in (None, "json_schema"):
        return prompt.grammar, prompt.reading
    if prompt.reading.tool_names:
        raise InvalidRequestError(
            "structured_outputs can go with tools only as JSON, or with tool_choice 'none'.",
            "structured_outputs",
        )
    return "", None


def _add_delta(part: Choice, delta: tokenizer_pb2.MessageDelta) -> None:
    part.content, part.reasoning = delta.content, delta.reasoning
    part.tool_calls = [ToolCall(it.index, it.id, it.name, it.arguments) for it in delta.tool_calls]
    if delta.calls_complete and part.finish_reason == "stop":
        part.finish_reason = "tool_calls"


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
            _experts(score) if score.expert_layers else None,
        )
        for piece, score in zip(pieces, scores, strict=False)
    ]


def _experts(score: generator_pb2.Token) -> list[list[int]]:
    chosen = len(score.experts) // score.expert_layers
    return [score.experts[at : at + chosen] for at in range(0, len(score.experts), chosen)]


def _alternatives(piece: tokenizer_pb2.Piece, score: generator_pb2.Token) -> list[Alternative]:
    # A slice copies a repeated field in one call, which is quicker than iterating over it.
    columns = score.top_ids[:], piece.top_spellings[:], piece.top_data[:], score.top_logprobs[:]
    return list(map(Alternative, *columns))
