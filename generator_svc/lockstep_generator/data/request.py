"""What goes into the engine and what comes out, as plain types. generator.proto documents them."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "grammar", "choice"]
    text: str  # For a choice, a JSON array of strings.


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    sample_index: int = 0
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int = 0
    prompt_logprobs: int | None = None
    processed_logprobs: bool = False
    speculate: bool = True
    cache_salt: str = ""
    resumed_ids: tuple[int, ...] = ()
    resumed_prompt_rows: int = 0
    constraint: Constraint | None = None
    priority: int = 0
    request_id: str = ""
    adapter: str = ""
    follow_updates: bool = False
    prediction_ids: tuple[int, ...] = ()
    prompt_logprobs_temperature: float = 1.0
    return_routed_experts: bool = False


class Token(NamedTuple):
    id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    drafted: bool = False  # Whether it was a guess that the target kept.
    predicted: bool = False  # Whether it matches the request's prediction.
    experts: list[list[int]] | None = None  # Of the position before it, by layer.


class FinishReason(enum.Enum):
    LENGTH = enum.auto()
    END_TOKEN = enum.auto()
    STOP_TOKEN = enum.auto()
    ABORT = enum.auto()
