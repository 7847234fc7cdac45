"""Cuts a choice's parts into the blocks that both dialects show: reasoning, text, then calls.

The blocks do not depend on how the answer was cut into parts, so a stream adds up to the plain
reply. That is why calls come last, and whole: a model may write more text after a call, and neither
dialect can reopen a block.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import orjson

from lockstep.client import Choice, Token

_END_OF_REASONING = b"</think>"

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """An output item of the Responses API, or a content block of the Messages API."""

    kind: Kind
    index: int
    id: str
    """Hex digits that follow from the prompt and the seed, as a call's id does."""
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


Step = tuple[Literal["opened", "grew", "closed"], Block]
"""After "grew", the new text is the block's last piece."""


class Answer:
    def __init__(self, seed: int, shows_reasoning: bool, needs_text_block: bool) -> None:
        self.blocks: list[Block] = []
        self.choice = Choice(0, "", [])
        """The parts so far, joined, without their tokens and texts."""
        self.token_ids: list[int] = []
        self.drafted: list[bool] = []
        self._shows_reasoning, self._needs_text_block = shows_reasoning, needs_text_block
        self._id_source = hashlib.sha256(b"%d " % seed)
        self._has_reasoned = False
        self._tokens_until_tag = 0
        self._last_bytes = b""

    @property
    def reasoning_tokens(self) -> int:
        """With the tags around them."""
        return self._tokens_until_tag if self._has_reasoned else 0

    def add(self, part: Choice) -> None:
        """Counts a part in. `steps` then puts its text into blocks."""
        if part.prompt_ids:
            self.choice.prompt_ids = part.prompt_ids
            self._id_source.update(orjson.dumps(part.prompt_ids))
        self.choice.extend(replace(part, text="", tokens=[], content="", reasoning=""))
        self.token_ids += [token.id for token in part.tokens]
        self.drafted += [token.drafted for token in part.tokens]
        self._has_reasoned |= bool(part.reasoning)
        self._count_until_tag(part.tokens)

    def steps(self, part: Choice) -> Iterator[Step]:
        """Changes the blocks as it goes, so that each step shows its block as it then is."""
        if part.reasoning and self._shows_reasoning:
            yield from self._write("reasoning", part.reasoning)
        if part.content:
            yield from self._write("text", part.content)
        if part.finish_reason:
            yield from self._finish(cut=part.finish_reason in ("length", "abort"))

    def _finish(self, cut: bool) -> Iterator[Step]:
        calls = self.choice.tool_calls
        if self._needs_text_block or not (self.blocks or calls):
            yield from self._write("text", "")
        yield from self._close(whole=not cut or bool(calls))
        for call in calls:
            block = self._append("call")
            block.call_id, block.name = call.id, call.name
            yield "opened", block
            yield from self._write("call", call.arguments)
            yield from self._close(
                self.choice.finish_reason == "tool_calls" or is_object(block.text)
            )

    def _write(self, kind: Kind, text: str) -> Iterator[Step]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._close(whole=True)
            yield "opened", self._append(kind)
        self.blocks[-1].pieces.append(text)
        yield "grew", self.blocks[-1]

    def _append(self, kind: Kind) -> Block:
        digest = self._id_source.copy()
        digest.update(b"%d" % len(self.blocks))
        self.blocks.append(Block(kind, len(self.blocks), digest.hexdigest()[:32]))
        return self.blocks[-1]

    def _close(self, whole: bool) -> Iterator[Step]:
        if self.blocks:
            self.blocks[-1].status = "completed" if whole else "incomplete"
            yield "closed", self.blocks[-1]

    def _count_until_tag(self, tokens: list[Token]) -> None:
        for token in tokens:
            if _END_OF_REASONING in self._last_bytes:
                return
            self._tokens_until_tag += 1
            self._last_bytes = self._last_bytes[-len(_END_OF_REASONING) :] + token.data


def is_object(arguments: str) -> bool:
    """False for a call that was cut off, or that an unconstrained model got wrong."""
    try:
        return isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return False
