"""Writes a reply as its parts come, so that the gateway holds its JSON and not its tokens.

Each per-token field of a choice, such as `token_ids` or `top_logprobs`, is a list. Its items are
encoded a few tokens at a time into a *column*, which is spliced into the finished choice. A
prompt's columns are encoded once, and all of its samples refer to the same bytes.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from lockstep.client import AsyncStream, Choice, Token
from lockstep_gateway.errors import describe
from lockstep_gateway.replies import Json, Reply
from lockstep_gateway.reply_size import ReplySize
from lockstep_gateway.schemas import GenerationBody
from lockstep_gateway.sending import EventWriter

Columns = dict[str, list[bytes]]
"""By field: pieces of JSON that join into the list's first items, without its brackets."""

# A small request needs some thirty passes of the event loop, and each may hold one piece.
_LOGPROBS_A_PIECE = 512


class ReplyWriter:
    def __init__(
        self,
        kind: type[Reply[Any]],
        body: GenerationBody,
        reply_id: str,
        model: str,
        stream: AsyncStream,
    ) -> None:
        self._reply, self._stream, self._n = kind(body, reply_id, model, stream), stream, body.n
        self._prompt_columns: dict[int, Columns] = {}
        self._samples_seen = Counter[int]()

    async def write_chunks(self, events: EventWriter, size: ReplySize) -> None:
        """A chunk is not kept once it is sent, so it adds nothing to `size`."""
        reply = self._reply
        async for part in self._stream:
            columns = await self._take_prompt(part) if part.prompt_tokens else None
            if not events.started:
                for chunk in reply.opening_chunks(part):
                    await events.write_pieces(_spliced(chunk, columns or {}))
            if columns:
                await events.write_pieces(_spliced(reply.chunk(part), columns))
            else:
                await events.write(reply.chunk(part))
        for chunk in reply.closing_chunks():
            await events.write(chunk)

    async def write_failure(self, events: EventWriter, error: Exception) -> None:
        await events.write(describe(error)[1])

    async def end(self, events: EventWriter) -> None:
        await events.end(b"data: [DONE]\n\n")

    async def plain(self, size: ReplySize) -> list[bytes]:
        """The whole reply, in pieces."""
        unfinished: dict[int, tuple[Choice, Columns]] = {}
        finished: dict[int, list[bytes]] = {}
        async for part in await self._stream.batched():
            size.add_generated(len(part.tokens))
            if part.index in unfinished:
                choice, columns = unfinished[part.index]
                choice.extend(part)
            else:
                shared = await self._take_prompt(part) if part.prompt_tokens else {}
                choice, columns = part, {name: pieces.copy() for name, pieces in shared.items()}
                unfinished[part.index] = choice, columns
                if part.index == 0:  # A chat reply has the prompt's fields at its top.
                    first, top_columns = part, shared
            if len(choice.tokens) >= _tokens_a_piece(choice.tokens):
                for some in _pieces(choice.tokens):
                    await self._encode_into(columns, Choice(choice.index, "", some))
                choice.tokens = []
            if choice.finish_reason:
                finished[choice.index] = _spliced(self._reply.choice(choice), columns)
                del unfinished[choice.index]
        choices: list[bytes] = []
        for index in sorted(finished):
            _append(choices, finished[index])
        return _spliced(self._reply.plain(first), top_columns | {"choices": choices})

    async def _take_prompt(self, part: Choice) -> Columns:
        """Takes the prompt's scores out of a choice's first part, and returns them as columns."""
        prompt, tokens, part.prompt_tokens = part.index // self._n, part.prompt_tokens, []
        if prompt not in self._prompt_columns:
            columns = self._prompt_columns[prompt] = {}
            for some in _pieces(tokens):
                # `prompt_ids` only marks a first part. The choice itself brings the real ones.
                await self._encode_into(
                    columns, Choice(0, "", [], prompt_ids=[0], prompt_tokens=some)
                )
            columns.pop("prompt_token_ids", None)
        self._samples_seen[prompt] += 1
        if self._samples_seen[prompt] == self._n:
            return self._prompt_columns.pop(prompt)
        return self._prompt_columns[prompt]

    async def _encode_into(self, columns: Columns, piece: Choice) -> None:
        fields = self._reply.choice(piece)
        if fields.get("prompt_logprobs") is None:  # A chat has them outside its choices.
            fields |= self._reply.prompt_fields(piece)
        for name, items in _lists(fields):
            if items:
                _append(columns.setdefault(name, []), [orjson.dumps(items)[1:-1]])
        await asyncio.sleep(0)  # Other requests run between two pieces.


def _tokens_a_piece(tokens: list[Token]) -> int:
    alternatives = len(tokens[-1].alternatives) if tokens else 0
    return max(1, _LOGPROBS_A_PIECE // (1 + alternatives))


def _pieces(tokens: list[Token]) -> Iterator[list[Token]]:
    size = _tokens_a_piece(tokens)
    return (tokens[start : start + size] for start in range(0, len(tokens), size))


def _append(column: list[bytes], pieces: list[bytes]) -> None:
    column += [b",", *pieces] if column else pieces


def _lists(fields: Json) -> Iterator[tuple[str, list[Any]]]:
    """Those of a reply, a chunk or a choice. No two have the same name."""
    for name, value in fields.items():
        if name == "logprobs" and value:
            yield from _lists(value)
        elif name == "choices" and value:
            yield from _lists(value[0])
        elif isinstance(value, list):
            yield name, value


def _spliced(fields: Json, columns: Columns) -> list[bytes]:
    """The JSON of `fields`, with each column at the start of the list of its name."""
    for name, items in list(_lists(fields)):
        if columns.get(name):
            # JSON text has no NUL of its own.
            items.insert(0, orjson.Fragment(f"\0{name}\0"))
    pieces: list[bytes] = []
    for at, text in enumerate(orjson.dumps(fields).split(b"\0")):
        pieces += columns[text.decode()] if at % 2 else [text]
    return pieces
