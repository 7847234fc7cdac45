"""The tokenizers and the generators, and the calls to them that have a single answer."""

import asyncio
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from operator import length_hint
from typing import Any

from lockstep._service.limits import check_count
from lockstep.client._replicas.failover import Failover
from lockstep.client._replicas.generators import GeneratorPool
from lockstep.client._replicas.pool import Pool
from lockstep.client._replicas.replica import Generator, GeneratorInfo, Tokenizer, TokenizerInfo
from lockstep.client._requests import wire
from lockstep.client._tasks import off_loop_if, together
from lockstep.client.inputs import Chat
from lockstep.client.results import Encoding, Info, ReplicaStatus, Status, system_fingerprint
from lockstep.errors import MismatchError
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2

# A generator that takes longer than this is reported as it last was.
_STATUS_SECONDS = 0.025
_MANY_ITEMS = 256


@dataclass(frozen=True)
class EncodedPrompt(Encoding):
    grammar: str
    """For a chat: the constraint on the reply, where that involves calls or reasoning."""
    reading: tokenizer_pb2.Reading | None
    """For a chat whose reply may hold those: how the tokenizer is to find them."""


class Services:
    def __init__(
        self, tokenizer: str | Sequence[str], generator: str | Sequence[str], settings: Settings
    ) -> None:
        self.tokenizers = Pool(Tokenizer, tokenizer, settings)
        self.generators = GeneratorPool(generator, settings)
        # A pool's own tasks keep it alive, so it must be told when nobody is left to close it.
        for pool in (self.tokenizers, self.generators):
            weakref.finalize(self, pool.close_soon).atexit = False

    async def info(self) -> Info:
        """Never cached: either service may have restarted with another model since last asked.

        Where replicas differ, as in a rolling update, it is of the least loaded.
        """
        asking: list[Any] = [
            Failover(self.tokenizers).run(Tokenizer.ask_info),
            self._generator_info(),
        ]
        return _joined(*await together(asking))

    async def encode(
        self,
        prompt: str | Chat,
        add_special_tokens: bool | None,
        return_token_names: bool = False,
        fingerprint: str = "",
        answer_schema: str = "",
        max_model_len: int = 0,
        request_id: str = "",
    ) -> EncodedPrompt:
        async def encode(tokenizer: Tokenizer) -> Any:
            heavy = isinstance(prompt, Chat) and _count_items(prompt, tokenizer.info) > _MANY_ITEMS
            request = await off_loop_if(
                heavy, wire.encode_request, prompt, add_special_tokens, return_token_names
            )
            request.fingerprint, request.max_model_len = fingerprint, max_model_len
            request.request_id = request_id or secrets.token_hex(16)
            if isinstance(prompt, Chat):
                request.chat.answer_schema_json = answer_schema
            return await tokenizer.ask(tokenizer.stub.Encode, request)

        answer = await Failover(self.tokenizers, fingerprint).run(encode)
        text = prompt if isinstance(prompt, str) else answer.text
        reading = answer.reading if answer.HasField("reading") else None
        return EncodedPrompt(
            answer.ids[:], answer.offsets[:], text, answer.token_names[:], answer.grammar, reading
        )

    async def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        request = tokenizer_pb2.DecodeRequest(ids=ids, skip_special_tokens=skip_special_tokens)

        async def decode(tokenizer: Tokenizer) -> str:
            return str((await tokenizer.ask(tokenizer.stub.Decode, request)).text)

        return await Failover(self.tokenizers).run(decode)

    async def status(self) -> Status:
        await self.tokenizers.start()
        await self.generators.start()
        generators = list(self.generators.replicas.values())
        if checks := [each.check() for each in generators if each.reachable and not each.slow]:
            await asyncio.wait(checks, timeout=_STATUS_SECONDS)
        replicas = [*self.tokenizers.replicas.values(), *generators]
        resumes = {"tokenizer": self.tokenizers.resumes, "generator": self.generators.resumes}
        return Status([_status(each) for each in replicas], resumes)

    async def close(self) -> None:
        await together([self.tokenizers.close(), self.generators.close()])

    async def _generator_info(self) -> GeneratorInfo:
        async def ask(generator: Generator) -> GeneratorInfo | None:
            info = await generator.ask_info()
            return None if generator.kept_out else info  # This very answer may have shown that.

        while (info := await Failover(self.generators).run(ask)) is None:
            pass
        return info


def _count_items(chat: Chat, limits: TokenizerInfo) -> int:
    """Its messages and tools. Too many are refused here, before any is read."""
    messages, tools = length_hint(chat.messages), length_hint(chat.tools)
    if limits.max_messages:  # An older tokenizer has no such limits.
        settings = Settings(max_messages=limits.max_messages, max_tools=limits.max_tools)
        check_count("messages", messages, "max_messages", settings)
        check_count("tools", tools, "max_tools", settings)
    return messages + tools


def _status(replica: Any) -> ReplicaStatus:
    if not replica.usable:
        kept_out = replica.kept_out if replica.reachable else ""
        return ReplicaStatus(replica.service, replica.address, serving=False, kept_out=kept_out)
    info = replica.info
    parts = (info.load, info.totals) if isinstance(replica, Generator) else ()
    counts = {name: getattr(it, name) for it in parts for name in it.DESCRIPTOR.fields_by_name}
    return ReplicaStatus(replica.service, replica.address, True, info.model, counts)


def _joined(tokenizer: TokenizerInfo, generator: GeneratorInfo) -> Info:
    known_vocabularies = {tokenizer.vocabulary_hash, generator.vocabulary_hash} - {""}
    if len(known_vocabularies) > 1:
        raise MismatchError(
            f"The tokenizer runs {tokenizer.model!r} and the generator {generator.model!r}, "
            "whose vocabularies differ."
        )
    return Info(
        model=generator.model,
        draft_model=generator.draft_model or None,
        backend=generator.backend,
        vocab_size=generator.vocab_size,
        max_model_len=generator.max_model_len,
        max_logprobs=generator.max_logprobs,
        tokenizer_class=tokenizer.tokenizer_class,
        chat_template=tokenizer.chat_template if tokenizer.HasField("chat_template") else None,
        special_tokens=dict(tokenizer.special_tokens),
        tokenizer_fingerprint=tokenizer.fingerprint,
        generator_fingerprint=generator.fingerprint,
        system_fingerprint=system_fingerprint(tokenizer.fingerprint, generator.fingerprint),
        adapters={each.name: each.fingerprint for each in generator.adapters},
    )
