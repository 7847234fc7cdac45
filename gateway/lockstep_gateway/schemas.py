"""The request bodies: their shapes and types. The client and the services check the values."""

import re
import reprlib
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

T = TypeVar("T")
# Stops at the first wrong item, so that a million of them do not become a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]


def _whole(value: object) -> object:
    """20.0 is 20. From 2**53 on, a float may already have lost the integer that was meant."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _whole_items(value: object) -> object:
    if isinstance(value, list) and float in set(map(type, value)):
        return list(map(_whole, value))
    return value


def _prompts(value: object) -> list[Any]:
    """As a list of prompts. The client checks each id."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds <= {int, float}:
            return [_whole_items(value)]
        if kinds <= {str, list}:
            return list(map(_whole_items, value))
    raise ValueError(
        "must be a string, a list of strings, a list of token ids or a list of such lists, "
        f"not {reprlib.repr(value)}"
    )


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _keyed_by_id(value: object) -> object:
    if not isinstance(value, dict):
        return value
    for key, bias in value.items():
        if not re.fullmatch(r"-?[0-9]{1,30}", key):
            raise ValueError(f"has the key {reprlib.repr(key)}, which is not a token id")
        if type(bias) not in (int, float):
            raise ValueError(f"has the value {reprlib.repr(bias)}, which is not a number")
    return {int(key): bias for key, bias in value.items()}


def _parts(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError(f"must be a string or a list of text parts, not {reprlib.repr(value)}")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_whole)]
TokenIds = Annotated[Items[int], BeforeValidator(_whole_items)]
Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]
Stop = Annotated[Items[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
LogitBias = Annotated[
    dict[int, float], BeforeValidator(_keyed_by_id, json_schema_input_type=dict[str, float])
]


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: data[name] for name in cls.model_fields if data.get(name) is not None}
        return data


class Part(Shape):
    """It has the field that its type names."""

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Shape):
    """The chat template sees any other keys too."""

    role: str
    """Any that the chat template takes."""
    content: Annotated[
        Items[Part], BeforeValidator(_parts, json_schema_input_type=str | list[Part])
    ] = []
    """Parts are joined with newlines. Only the assistant's may be left out."""
    name: str | None = None
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """Another name for `reasoning`."""

    _as_sent: dict[str, Any] = PrivateAttr()

    @property
    def as_sent(self) -> dict[str, Any]:
        return self._as_sent

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        message = validate(data)
        if message.role != "assistant" and "content" not in message.model_fields_set:
            raise ValueError("needs a content, as all but the assistant's messages do")
        message._as_sent = data
        return message


class StreamOptions(Shape):
    include_usage: bool = False
    """End with a chunk that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk has its choice's usage so far."""


class Body(Shape):
    model: str | None = None
    """If given, it must be one that `/v1/models` lists: the model, or a LoRA adapter."""


class GenerationBody(Body):
    """Unset fields take their defaults from the services."""

    truncate_prompt_tokens: Integer | None = None
    """Keep only so many of the prompt's last tokens. -1: as many as leave room for the answer."""
    n: Integer = 1
    seed: Integer | None = None
    """Any signed 64-bit integer. Unset: a random one, which the reply reports."""
    temperature: float | None = None
    top_k: Integer | None = None
    """0 or -1: off."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: LogitBias | None = None

    max_tokens: Integer | None = None
    """Unset: 16 for a completion; for a chat, until the context is full."""
    max_completion_tokens: Integer | None = None
    """Takes the place of `max_tokens`."""
    min_tokens: Integer | None = None
    ignore_eos: bool | None = None
    stop: Stop | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None

    response_format: dict[str, Any] | None = None
    """Of type `text`, `json_object` or `json_schema`."""
    structured_outputs: dict[str, Any] | None = None
    """One of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    prompt_logprobs: Integer | None = None
    """Score the prompt, with this many alternatives for each token."""
    prompt_logprobs_temperature: float | None = None
    """The temperature that the prompt is scored at. Unset: 1."""
    logprobs_mode: Literal["raw", "processed"] | None = None
    """The model's own distribution, or the one that was sampled from."""
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """Spell every token in the logprobs as `token_id:N`."""
    return_routed_experts: bool | None = None
    """Add `routed_experts` to each choice: each position's experts, layer by layer."""
    return_speculation: bool = False
    """Add `drafted` to each choice: whether each token was an accepted draft token."""

    prediction: dict[str, Any] | None = None
    """The expected answer, which changes only the speed. Its `content` is a text, token ids, or a
    list of ids for each choice."""
    speculate: bool | None = None
    """False turns speculation off, which changes only the speed."""
    priority: Integer | None = None
    """Lower runs sooner, which changes only the speed. Unset: 0."""
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    """Requests share cached prefixes only when their salts are equal."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class TemplateFields(Shape):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Items[dict[str, Any]] = []
    tool_choice: Any = "auto"
    """Or `none`, `required`, a named function, or `allowed_tools`."""
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    """`none` gives the template `enable_thinking: false`."""


class CompletionBody(GenerationBody):
    prompt: Prompts
    """Ids are used as given, with no BOS."""
    echo: bool = False
    logprobs: Integer | None = None
    """Return logprobs, with this many alternatives for each token."""


class ChatBody(TemplateFields, GenerationBody):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Integer = 0
    """Alternatives for each token; needs `logprobs`."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the message. The model still reasons."""


class TokenizeBody(TemplateFields, Body):
    """Give either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Annotated[Items[ChatMessage], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds
    skip_special_tokens: bool = False
