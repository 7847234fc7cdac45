"""Turns a caller's prompts and options into protobuf messages."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from google.protobuf.message import Message as ProtobufMessage

from lockstep.client._requests import checks, constraints
from lockstep.client._requests.chats import chat_message
from lockstep.client._requests.prediction import prediction
from lockstep.client.inputs import Chat, Options, Prompt
from lockstep.errors import InvalidRequestError
from lockstep.v1 import generator_pb2, tokenizer_pb2

# JavaScript reads JSON numbers as doubles, and could not replay a wider seed.
_SEED_BITS = 53
_LONGEST_TIMEOUT = 10**6


@dataclass(frozen=True)
class Template:
    """What all the sequences of a request share: its messages, less the prompt."""

    generate: generator_pb2.GenerateRequest
    open: tokenizer_pb2.Open
    n: int
    add_special_tokens: bool | None
    timeout: float | None
    constraint_option: str | None
    """The option that `generate.constraint` came from."""
    truncate_prompt_tokens: int | None
    prediction: str | list[list[int]]


def template(options: Options) -> Template:
    if unknown := sorted(options.keys() - _CHECKS.keys()):
        raise TypeError(f"There is no option {unknown[0]!r}.")
    given = {name: _CHECKS[name](name, it) for name, it in options.items() if it is not None}
    given.setdefault("seed", secrets.randbits(_SEED_BITS))
    given.setdefault("request_id", secrets.token_hex(16))
    if given.get("return_routed_experts"):
        given.setdefault("prompt_logprobs", 0)  # The prompt's experts come with its scores.
    constraining = [
        it for it in ("response_format", "structured_outputs") if given.get(it) is not None
    ]
    if len(constraining) > 1:
        raise InvalidRequestError(
            f"{constraining[1]} cannot go with {constraining[0]}.", constraining[1]
        )
    if constraining:
        given["constraint"] = given[constraining[0]]

    def fields_of(message: type[ProtobufMessage]) -> dict[str, Any]:
        """An option goes to each message that has a field of its name."""
        return {name: given[name] for name in message.DESCRIPTOR.fields_by_name if name in given}

    return Template(
        generator_pb2.GenerateRequest(
            sampling=generator_pb2.Sampling(**fields_of(generator_pb2.Sampling)),
            **fields_of(generator_pb2.GenerateRequest),
        ),
        tokenizer_pb2.Open(**fields_of(tokenizer_pb2.Open)),
        given.get("n", 1),
        given.get("add_special_tokens"),
        given.get("timeout"),
        constraining[0] if constraining else None,
        given.get("truncate_prompt_tokens"),
        given.get("prediction") or [[]],
    )


def prompt_list(prompt: Prompt | Sequence[Prompt]) -> list[str | Chat | Collection[object]]:
    """One prompt or several, as a list. Ids are not read: there may be too many to be worth it."""
    if isinstance(prompt, str | Chat):
        return [prompt]
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise checks.refusal("prompt", "a string, a Chat, token ids or a list of these", prompt)
    items = _unread_ids(prompt)
    first = next(iter(items), None)
    if isinstance(first, Mapping):
        raise InvalidRequestError("prompt holds a message: pass Chat(messages).", "prompt")
    if not isinstance(first, Chat | Iterable):
        return [items]
    return [it if isinstance(it, str | Chat) else _unread_ids(it) for it in items]


def _unread_ids(values: object) -> Collection[object]:
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise checks.refusal("prompt", "a list of token ids", values)
    return values if isinstance(values, Collection) else list(values)


def encode_request(
    prompt: str | Chat, add_special_tokens: bool | None, return_token_names: bool
) -> tokenizer_pb2.EncodeRequest:
    request = tokenizer_pb2.EncodeRequest(
        add_special_tokens=add_special_tokens, return_token_names=return_token_names
    )
    if isinstance(prompt, Chat):
        request.chat.CopyFrom(chat_message(prompt))
    else:
        request.text = checks.text("prompt", prompt)
    return request


def _top_k(param: str, value: object) -> int:
    return max(checks.integer(param, value, low=-1), 0)


def _truncate_prompt_tokens(param: str, value: object) -> int:
    if not (kept := checks.integer(param, value, low=-1)):
        raise checks.refusal(param, "at least 1, or -1", value)
    return kept


def _timeout(param: str, value: object) -> float:
    if not 0 < (seconds := checks.number(param, value)) <= _LONGEST_TIMEOUT:
        raise checks.refusal(param, f"above 0 and at most {_LONGEST_TIMEOUT}", value)
    return seconds


def _logit_bias(param: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refusal(param, "a mapping from token ids to numbers", value)
    biases = [checks.number(param, bias) for bias in value.values()]
    return dict(zip(checks.token_ids(param, value), biases, strict=True))


def _stop(param: str, value: object) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    return [checks.text(param, each) for each in value]


def _logprobs_mode(param: str, value: object) -> int:
    if value not in ("raw", "processed"):
        raise checks.refusal(param, "'raw' or 'processed'", value)
    return generator_pb2.LogprobsMode.Value("LOGPROBS_MODE_" + value.upper())


_CHECKS: Mapping[str, Callable[[str, object], Any]] = MappingProxyType(
    {
        "adapter": checks.text,
        "truncate_prompt_tokens": _truncate_prompt_tokens,
        "n": partial(checks.integer, low=1),
        "seed": partial(checks.integer, low=-(2**63), high=2**63 - 1),
        "temperature": checks.number,
        "top_k": _top_k,
        "top_p": checks.number,
        "min_p": checks.number,
        "repetition_penalty": checks.number,
        "frequency_penalty": checks.number,
        "presence_penalty": checks.number,
        "logit_bias": _logit_bias,
        "max_tokens": checks.integer,
        "min_tokens": checks.integer,
        "ignore_eos": checks.switch,
        "stop": _stop,
        "stop_token_ids": checks.token_ids,
        "include_stop_str_in_output": checks.switch,
        "response_format": constraints.response_format,
        "structured_outputs": constraints.structured_outputs,
        "logprobs": checks.integer,
        "prompt_logprobs": checks.integer,
        "prompt_logprobs_temperature": checks.number,
        "logprobs_mode": _logprobs_mode,
        "return_routed_experts": checks.switch,
        "echo": checks.switch,
        "add_special_tokens": checks.switch,
        "skip_special_tokens": checks.switch,
        "prediction": prediction,
        "speculate": checks.switch,
        "priority": partial(checks.integer, low=-(2**63), high=2**63 - 1),
        "cache_salt": checks.text,
        "request_id": checks.text,
        "follow_updates": checks.switch,
        "timeout": _timeout,
    }
)
