"""What a caller passes in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict


class Message(TypedDict):
    """The chat template sees any other keys too."""

    role: str
    content: str | Sequence[Mapping[str, Any]] | None
    """Text and refusal parts are joined with newlines. Only the assistant's may be None."""
    name: NotRequired[str | None]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]] | None]
    """As OpenAI writes them. `Choice.message` has them in this shape."""
    tool_call_id: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    """vLLM's name for `reasoning_content`. Either will do."""


@dataclass(frozen=True)
class Chat:
    """A prompt that the model's chat template writes."""

    messages: Sequence[Message]
    add_generation_prompt: bool | None = None
    """Open the assistant's turn. None: unless `continue_final_message` is set."""
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Further variables for the template, as JSON values."""
    tools: Sequence[Mapping[str, Any]] = ()
    """Each is `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    tool_choice: str | Mapping[str, Any] = "auto"
    """Or "none", "required", `{"type": "function", "function": {"name": ...}}`, or
    `{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}`."""
    parallel_tool_calls: bool = True


Prompt: TypeAlias = str | Sequence[int] | Chat
"""A text, a chat, or ids, which are used as given."""


class Options(TypedDict, total=False):
    """How to generate. The names are OpenAI's and vLLM's; None is the same as leaving one out."""

    adapter: str | None
    """The name of a LoRA adapter. Default: the base model."""
    truncate_prompt_tokens: int | None
    """Keep only so many of the prompt's last tokens. -1: as many as leave room for `max_tokens`."""
    n: int
    """Samples of each prompt. Default: 1."""
    seed: int | None
    """Any signed 64-bit integer. Default: a random one, which the result reports."""
    temperature: float
    """Default: 1. 0 is greedy."""
    top_k: int
    """0 or -1: off."""
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]

    max_tokens: int | None
    """Default: until the context is full. 0 generates nothing."""
    min_tokens: int
    ignore_eos: bool
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool

    response_format: Mapping[str, Any] | None
    """`{"type": "json_object"}`, or `{"type": "json_schema", "json_schema": {"schema": ...}}`."""
    structured_outputs: Mapping[str, Any] | None
    """One of the keys `json`, `json_object`, `regex`, `choice` and `grammar`."""

    logprobs: int
    """Alternatives for each generated token. Its own logprob and rank always come."""
    prompt_logprobs: int | None
    """Score the prompt, with this many alternatives for each token."""
    prompt_logprobs_temperature: float
    """The temperature that the prompt is scored at. Default: 1."""
    logprobs_mode: Literal["raw", "processed"]
    """The model's own distribution (default), or the one that was sampled from."""
    return_routed_experts: bool
    """Fill `Choice.routed_experts`. The prompt is then scored too."""
    echo: bool
    """Return the prompt's text in `Choice.prompt_text`."""
    add_special_tokens: bool | None
    """Default: true for a text, false for a chat, whose template writes its own."""
    skip_special_tokens: bool
    """Default: true."""

    prediction: str | Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Any] | None
    """The expected answer, which changes only the speed: a text, ids, a list of ids for each
    choice, or OpenAI's `{"type": "content", "content": ...}`."""
    speculate: bool
    """False turns speculation off, which changes only the speed."""
    priority: int
    """Lower runs sooner, which changes only the speed. Default: 0."""
    cache_salt: str
    """Requests share cached prefixes only when their salts are equal."""
    request_id: str
    """Appears in the client's and the generator's logs. The services share their work evenly
    between ids. Default: a random one."""
    follow_updates: bool
    """False fails the request where it would meet other weights than it was sent to.
    Default: true, unless `info` is given."""
    timeout: float | None
    """Seconds for the whole request. The generator is told, and frees the sequences by itself."""


class ConnectionOptions(TypedDict, total=False):
    """How to reach the services. Each has the meaning and the default of the gateway's flag."""

    api_key: str | None
    tls_ca: str | None
    hang_seconds: int
    resume_seconds: int
    max_resumes: int
