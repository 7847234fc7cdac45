"""Between the protos and the engine's plain types."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from lockstep.errors import InvalidRequestError
from lockstep.v1 import generator_pb2 as pb
from lockstep_generator.data.request import Constraint, FinishReason, Request, Sampling, Token
from lockstep_generator.scheduling.sequence import Update

_REASONS = {
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.END_TOKEN: pb.FINISH_REASON_END_TOKEN,
    FinishReason.STOP_TOKEN: pb.FINISH_REASON_STOP_TOKEN,
    FinishReason.ABORT: pb.FINISH_REASON_ABORT,
}
# With 1,024 alternatives each, still under the 4 MiB that a gRPC client takes by default.
_TOKENS_A_MESSAGE = 256


def read_request(message: pb.GenerateRequest) -> Request:
    if message.logprobs_mode not in pb.LogprobsMode.values():
        raise InvalidRequestError(
            f"logprobs_mode {message.logprobs_mode} is not known.", "logprobs_mode"
        )
    # Fields that are not set keep the defaults of `Sampling`.
    given = {field.name: value for field, value in message.sampling.ListFields()}
    given["logit_bias"] = dict(message.sampling.logit_bias)
    given.setdefault("seed", secrets.randbits(53))
    return Request(
        prompt_ids=tuple(message.prompt_ids),
        sampling=Sampling(**given),
        sample_index=message.sample_index,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        min_tokens=message.min_tokens,
        ignore_eos=message.ignore_eos,
        stop_token_ids=tuple(message.stop_token_ids),
        logprobs=message.logprobs,
        prompt_logprobs=message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
        processed_logprobs=message.logprobs_mode == pb.LOGPROBS_MODE_PROCESSED,
        speculate=message.speculate or not message.HasField("speculate"),
        cache_salt=message.cache_salt,
        resumed_ids=tuple(message.resume.output_ids),
        resumed_prompt_rows=message.resume.prompt_rows,
        constraint=_read_constraint(message.constraint),
        priority=message.priority,
        request_id=message.request_id,
        adapter=message.adapter,
        follow_updates=message.follow_updates,
        prediction_ids=tuple(message.prediction_ids),
        prompt_logprobs_temperature=(
            message.prompt_logprobs_temperature
            if message.HasField("prompt_logprobs_temperature")
            else 1.0
        ),
        return_routed_experts=message.return_routed_experts,
    )


def _read_constraint(message: pb.Constraint) -> Constraint | None:
    kind = message.WhichOneof("kind")
    if kind == "choice":
        return Constraint(kind, json.dumps(message.choice.texts[:], ensure_ascii=False))
    return Constraint(kind, getattr(message, kind)) if kind else None


def write_update(update: Update) -> Iterator[pb.GenerateResponse]:
    """At least one message. Each is made only when it is asked for."""
    scores = chain.from_iterable(part.tokens() for part in update.scores)
    tokens, sequence = iter(update.tokens), update.sequence
    total = sum(map(len, update.scores)) + len(update.tokens)
    starts = range(0, max(1, total), _TOKENS_A_MESSAGE)
    for start in starts:
        message = pb.GenerateResponse()
        _write_tokens(message.prompt_tokens.add, islice(scores, _TOKENS_A_MESSAGE))
        room = _TOKENS_A_MESSAGE - len(message.prompt_tokens)
        _write_tokens(message.tokens.add, islice(tokens, room))
        if start == 0:
            message.fingerprint = update.fingerprint
        if update.finish_reason and start == starts[-1]:
            finish = pb.Finish(
                reason=_REASONS[update.finish_reason],
                prompt_tokens=sequence.prompt_length,
                output_tokens=len(sequence.ids) - sequence.prompt_length,
                guesses=sequence.guesses,
                kept_guesses=sequence.kept_guesses,
            )
            message.finish.CopyFrom(finish)
        yield message


def _write_tokens(add: Callable[[], pb.Token], tokens: Iterable[Token]) -> None:
    """In place, and only the fields in use: protobuf's constructors take several times as long."""
    for token in tokens:
        written = add()
        written.id, written.logprob, written.rank = token.id, token.logprob, token.rank
        if token.drafted or token.predicted:
            written.drafted, written.predicted = token.drafted, token.predicted
        if token.top_ids:
            written.top_ids.extend(token.top_ids)
            written.top_logprobs.extend(token.top_logprobs)
        if token.experts:
            written.experts.extend(chain.from_iterable(token.experts))
            written.expert_layers = len(token.experts)
