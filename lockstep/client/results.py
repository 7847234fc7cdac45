"""What a caller gets back. Types made once a token are not frozen: that triples their cost."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Literal

from lockstep.client.inputs import Message
from lockstep.errors import InvalidRequestError


@dataclass(slots=True)
class Alternative:
    """One of the likeliest tokens at a position."""

    id: int
    text: str
    """Distinct within its position: one whose string is taken is spelled `token_id:N`."""
    data: bytes
    logprob: float


@dataclass(slots=True)
class Token:
    id: int
    text: str
    r"""Its slice of the text, or `bytes:\xe2\x80` where it is not whole UTF-8."""
    data: bytes
    """Its own bytes."""
    offset: int
    """Where its slice starts, in code points of prompt + completion."""
    logprob: float
    """A float32 value; -inf for probability zero."""
    rank: int
    """From 1. A prompt's first token, which nothing predicts, has rank 0 and logprob 0."""
    drafted: bool
    """Whether it was a draft token that the target accepted."""
    alternatives: list[Alternative]
    """Best first. They need not include the token itself."""
    routed_experts: list[list[int]] | None = None
    """If asked for: layer by layer, the experts of the position before it, which chose it."""


@dataclass(slots=True)
class ToolCall:
    """A call or, in a stream, the next part of one. Only its first part has the id and name."""

    index: int
    id: str
    name: str
    arguments: str
    """The text of a JSON object."""


@dataclass(frozen=True, slots=True)
class FingerprintChange:
    """The weights were updated while a choice was paused."""

    first_token: int
    """The position, among the choice's generated tokens, of the first under the new weights."""
    system_fingerprint: str


@dataclass(slots=True)
class Choice:
    """One sample of one prompt or, in a stream, the next part of it."""

    index: int
    """The prompt's position times `n`, plus the sample's."""
    text: str
    """All that was generated, reasoning and calls included."""
    tokens: list[Token]
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None = None
    """Set in a choice's last part. "abort" comes only from `pause("abort")`."""
    stop_reason: str | int | None = None
    """The stop string or stop token that ended it."""
    content: str = ""
    """`text`, less a chat's reasoning and calls."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    """This and the next two fields are set in a choice's first part."""
    prompt_text: str = ""
    """Under `echo`."""
    prompt_tokens: list[Token] = field(default_factory=list)
    """Under `prompt_logprobs`."""
    fingerprints: list[FingerprintChange] = field(default_factory=list)
    """Empty unless the weights changed. The request's fingerprint holds until the first change."""

    @property
    def routed_experts(self) -> list[list[list[int]]]:
        """If asked for: [position][layer][expert], from the prompt's first token to the last but
        one of the answer, since the model never reads the last."""
        tokens = self.prompt_tokens + self.tokens
        return [token.routed_experts for token in tokens if token.routed_experts]

    @property
    def message(self) -> Message:
        """A whole choice as the assistant's turn, to append to the conversation."""
        message = Message(role="assistant", content=self.content)
        if self.reasoning:
            message["reasoning"] = message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": it.id,
                    "type": "function",
                    "function": {"name": it.name, "arguments": it.arguments},
                }
                for it in self.tool_calls
            ]
        return message

    def extend(self, part: "Choice") -> None:
        """Add the part that follows."""
        self.text += part.text
        self.tokens += part.tokens
        self.fingerprints += part.fingerprints
        self.content += part.content
        self.reasoning += part.reasoning
        for call in part.tool_calls:
            if call.index == len(self.tool_calls):
                self.tool_calls.append(ToolCall(call.index, call.id, call.name, ""))
            self.tool_calls[call.index].arguments += call.arguments
        self.finish_reason, self.stop_reason = part.finish_reason, part.stop_reason


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    """Each prompt counts once, whatever `n` is."""
    completion_tokens: int
    cached_tokens: int
    """Prompt tokens that were not computed again."""
    accepted_prediction_tokens: int = 0
    """The prediction's tokens that appeared in the answer, summed over the choices."""
    rejected_prediction_tokens: int = 0
    """Those that did not."""


@dataclass(frozen=True, slots=True)
class Timing:
    """Of one choice, as its tokens reached the client."""

    first_token_seconds: float
    """From when the stream was entered."""
    seconds_per_token: float | None
    """The mean over the tokens after the first, if there are any."""


@dataclass(frozen=True)
class Completion:
    choices: list[Choice]
    usage: Usage
    seed: int
    """The same request with this seed gives the same bits, while the fingerprint is the same."""
    system_fingerprint: str

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


@dataclass(frozen=True)
class Score:
    """How likely a continuation is."""

    logprob: float
    """The sum over `tokens`."""
    is_greedy: bool
    """Whether greedy decoding would have chosen each of them."""
    tokens: list[Token]
    system_fingerprint: str


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    offsets: list[int]
    """Where each token starts in `text`."""
    text: str
    """The text as given, or as the chat template wrote it."""
    token_names: list[str]
    """Each id's entry in the vocabulary, if asked for."""


@dataclass(frozen=True)
class Info:
    """What the two services run."""

    model: str
    draft_model: str | None
    backend: str
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    tokenizer_class: str
    chat_template: str | None
    special_tokens: dict[str, str]
    """By role, such as "eos_token"."""
    tokenizer_fingerprint: str
    generator_fingerprint: str
    system_fingerprint: str
    """Changes when anything that decides ids, logprobs or text does."""
    adapters: dict[str, str] = field(default_factory=dict)
    """Each LoRA adapter's generator fingerprint, by its name."""

    def with_adapter(self, name: str) -> "Info":
        """The same, with the fingerprints that this adapter's answers have."""
        if name not in self.adapters:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            message = f"There is no adapter {name[:200]!r}; the generator has {loaded}."
            raise InvalidRequestError(message, "adapter")
        generator = self.adapters[name]
        joined = system_fingerprint(self.tokenizer_fingerprint, generator)
        return replace(self, generator_fingerprint=generator, system_fingerprint=joined)


def system_fingerprint(tokenizer_fingerprint: str, generator_fingerprint: str) -> str:
    both = f"{tokenizer_fingerprint}\n{generator_fingerprint}"
    return "fp_" + hashlib.sha256(both.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ReplicaStatus:
    service: str
    """Either tokenizer or generator."""
    address: str
    serving: bool
    model: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    """A serving generator's `Load` and `Totals`, by their names in generator.proto."""
    kept_out: str = ""
    """Why a generator that is up takes no requests: it lacks the current weights or adapters."""


@dataclass(frozen=True)
class Status:
    replicas: list[ReplicaStatus]
    resumes: dict[str, int]
    """How often this client has resumed a sequence, by the service that it had lost."""
