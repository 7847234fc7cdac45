"""One shape for a choice, from either route, plain or streamed, and where two of them part."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from pydantic import BaseModel


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float | None
    alternatives: list[tuple[str, float]]
    offset: int | None = None


@dataclass
class Answer:
    """Lists are empty, and the count None, where the server did not say."""

    curl: str
    text: str = ""
    finish_reason: str | None = None
    tokens: list[Token] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    completion_tokens: int | None = None  # Of all the reply's choices.


class _Entry(BaseModel):
    token: str
    logprob: float | None = None
    top_logprobs: list["_Entry"] | None = None


class _Logprobs(BaseModel):
    """Chat's shape or that of completions, since some servers use the first for both."""

    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None

    def read(self) -> Iterator[Token]:
        for entry in self.content or ():
            others = entry.top_logprobs or ()
            row = [(it.token, it.logprob) for it in others if it.logprob is not None]
            yield Token(entry.token, entry.logprob, row)
        texts = self.tokens or []
        for name in ("token_logprobs", "top_logprobs", "text_offset"):
            if (column := getattr(self, name)) and len(column) != len(texts):
                raise ValueError(f"it has {len(texts)} tokens and {len(column)} {name}")
        for i, text in enumerate(texts):
            best = self.top_logprobs[i] if self.top_logprobs else None
            yield Token(
                text,
                self.token_logprobs[i] if self.token_logprobs else None,
                list(best.items()) if best else [],
                self.text_offset[i] if self.text_offset else None,
            )


class _Message(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = None  # Its older name.
    content: str | None = None


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Reply(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None
    error: object = None


def read_answers(documents: Iterable[str], curl: str) -> list[Answer]:
    """The choices in a reply, or in a stream's chunks. Raises ValueError if it is malformed."""
    answers: dict[int, Answer] = {}
    count = None
    for reply in map(_Reply.model_validate_json, documents):
        if reply.error:
            raise ValueError(f"it holds the error {reply.error}")
        count = reply.usage.completion_tokens if reply.usage else count
        for choice in reply.choices:
            answer = answers.setdefault(choice.index, Answer(curl))
            said = choice.message or choice.delta or _Message(content=choice.text)
            answer.text += (said.reasoning or said.reasoning_content or "") + (said.content or "")
            answer.finish_reason = choice.finish_reason or answer.finish_reason
            answer.tokens += choice.logprobs.read() if choice.logprobs else ()
            answer.ids += choice.token_ids or ()
            answer.prompt_ids = (
                answer.prompt_ids or choice.prompt_token_ids or reply.prompt_token_ids or []
            )
    if not answers:
        raise ValueError("it has no choices")
    for answer in answers.values():
        answer.completion_tokens = count
    return [answers[index] for index in sorted(answers)]


def first_unequal(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), None)


def first_difference(a: Answer, b: Answer, there: str, here: str) -> str | None:
    """A sentence on where `a`, got `there`, parts from `b`, got `here`. Tokens count from 0."""

    def contrast(what: str, ours: object, theirs: object) -> str:
        return f"{what} is {ours} {there} and {theirs} {here}."

    found = []
    at = first_unequal(a.ids, b.ids) if a.ids and b.ids else None
    if a.tokens and b.tokens:
        if not (a.ids and b.ids):
            at = first_unequal([it.text for it in a.tokens], [it.text for it in b.tokens])
        ours, theirs = ([token.logprob for token in it.tokens[:at]] for it in (a, b))
        if (drift := first_unequal(ours, theirs)) is not None:
            what = f"The logprob of token {drift}, {_token(a, drift)},"
            found.append(contrast(what, *(_at(it, drift) for it in (ours, theirs))))
    if at is not None:
        found.insert(0, contrast(f"Token {at}", _token(a, at), _token(b, at)))
    elif (at := first_unequal(a.text, b.text)) is not None:
        excerpts = (repr(it.text[at : at + 30]) for it in (a, b))
        found.append(contrast(f"From character {at}, the text", *excerpts))
    elif a.finish_reason != b.finish_reason:
        found.append(contrast("The finish reason", repr(a.finish_reason), repr(b.finish_reason)))
    return " ".join(found) or None


def _at(values: Sequence[object], index: int) -> object:
    return values[index] if index < len(values) else "missing"


def _token(answer: Answer, index: int) -> str:
    names = [repr(token.text) for token in answer.tokens[index : index + 1]]
    names += [f"(id {token_id})" for token_id in answer.ids[index : index + 1]]
    return " ".join(names) or "missing"
