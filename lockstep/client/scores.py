"""What `score` and `perplexity` take, and what `perplexity` gives."""

import math
from dataclasses import dataclass
from typing import TypedDict


class ScoringOptions(TypedDict, total=False):
    """Those of `Options` that bear on scoring, with the same meanings."""

    adapter: str | None
    prompt_logprobs_temperature: float
    priority: int
    cache_salt: str
    request_id: str
    timeout: float | None


@dataclass(frozen=True)
class Perplexity:
    """How well the model predicts a text. A token that no window scores is in no field."""

    logprob: float
    """The sum over the scored tokens."""
    token_count: int
    byte_count: int
    """Of those tokens' text, in UTF-8."""
    window: int
    stride: int
    system_fingerprint: str

    @property
    def perplexity(self) -> float:
        """Per token, so comparable only between models that share a tokenizer."""
        try:
            return math.exp(-self.logprob / self.token_count)
        except OverflowError:
            return math.inf

    @property
    def bits_per_byte(self) -> float:
        return -self.logprob / math.log(2) / self.byte_count
