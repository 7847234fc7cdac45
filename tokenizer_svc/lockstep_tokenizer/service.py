"""The gRPC face of the tokenizer."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

import grpc

from lockstep._service.gate import Gate
from lockstep._service.limits import check_count, check_message_size, over_context
from lockstep._service.watchdog import watch_for_stalls
from lockstep.errors import InvalidRequestError, LockstepError, MismatchError, abort
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1 import tokenizer_pb2_grpc as rpc
from lockstep_tokenizer.conversation import read_chat
from lockstep_tokenizer.loading import LoadedTokenizer, load_tokenizer
from lockstep_tokenizer.stream import Stream
from lockstep_tokenizer.tools.planning import plan_reply
from lockstep_tokenizer.workers import SMALL, Job, Workers

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["TokenizerService"].full_name

T = TypeVar("T")


class TokenizerService(rpc.TokenizerServiceServicer):
    def __init__(self, tokenizer: LoadedTokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._workers = Workers()

    @classmethod
    def load(cls, settings: Settings) -> "TokenizerService":
        return cls(load_tokenizer(settings), settings)

    def register(self, server: grpc.aio.Server) -> None:
        rpc.add_TokenizerServiceServicer_to_server(self, server)

    async def watch(self, gate: Gate) -> None:
        """While a thread is stuck, send the callers elsewhere and take no others."""
        workers, limit = self._workers, self._settings.max_step_seconds
        await watch_for_stalls("tokenizer", gate, limit, workers.is_stuck, workers.fail_with)

    async def GetInfo(
        self, request: pb.TokenizerServiceGetInfoRequest, context: Any
    ) -> pb.TokenizerServiceGetInfoResponse:
        tokenizer = self._tokenizer
        return pb.TokenizerServiceGetInfoResponse(
            model=self._settings.model,
            fingerprint=tokenizer.fingerprint,
            vocabulary_hash=tokenizer.vocabulary_hash,
            vocab_size=tokenizer.vocabulary.size,
            chat_template=tokenizer.template_source,
            special_tokens=tokenizer.special_tokens,
            tokenizer_class=tokenizer.class_name,
            max_messages=self._settings.max_messages,
            max_tools=self._settings.max_tools,
        )

    async def Encode(self, request: pb.EncodeRequest, context: Any) -> pb.EncodeResponse:
        try:
            self._check_fingerprint(request.fingerprint)
            messages = request.chat.messages
            check_count("messages", len(messages), "max_messages", self._settings)
            check_count("tools", len(request.chat.tools), "max_tools", self._settings)
            written = len(request.text) + sum(len(message.content) for message in messages)
            check_message_size(size := request.ByteSize(), self._settings, written)
            # A chat template is a program, which may take any time however small the chat is.
            if size < SMALL and not request.HasField("chat"):
                return self._encode(request, Job())
            return await self._workers.run(size, request.request_id, partial(self._encode, request))
        except LockstepError as error:
            await abort(context, error)

    async def Decode(self, request: pb.DecodeRequest, context: Any) -> pb.DecodeResponse:
        decode, ids = self._tokenizer.vocabulary.decode, request.ids
        try:
            check_message_size(request.ByteSize(), self._settings, len(ids))
            # It has no request_id, so each call counts as a request.
            text = await self._run(len(ids), context, decode, ids, request.skip_special_tokens)
        except LockstepError as error:
            await abort(context, error)
        return pb.DecodeResponse(text=text)

    async def Detokenize(
        self, requests: AsyncIterator[pb.DetokenizeRequest], context: Any
    ) -> AsyncIterator[pb.DetokenizeResponse]:
        stream, request_id = None, ""
        try:
            async for request in requests:
                check_message_size(size := request.ByteSize(), self._settings)
                if stream is None:
                    request_id = request.open.request_id
                    stream = await self._open(request, size)
                yield await self._run(size, request_id, stream.answer, request)
                if stream.finished:
                    return
        except LockstepError as error:
            await abort(context, error)

    async def _open(self, request: pb.DetokenizeRequest, size: int) -> Stream:
        opening, settings = request.open, self._settings
        self._check_fingerprint(opening.fingerprint)
        if not opening.HasField("prompt_text"):  # Else the ids are Encode's, not the user's.
            check_message_size(size, settings, len(opening.prompt_ids))
        return await self._run(size, opening.request_id, Stream, self._tokenizer, settings, request)

    async def _run(self, size: int, request: object, work: Callable[..., T], *args: object) -> T:
        if size < SMALL:
            return work(*args)
        return await self._workers.run(size, request, lambda job: work(*args))

    def _check_fingerprint(self, expected: str) -> None:
        if expected not in ("", own := self._tokenizer.fingerprint):
            message = f"This tokenizer's fingerprint is {own}, not the one asked for."
            raise MismatchError(message, "fingerprint")

    def _encode(self, request: pb.EncodeRequest, job: Job) -> pb.EncodeResponse:
        def progress(count: int) -> None:
            job.checkpoint()
            if 0 < request.max_model_len < count:
                param = "messages" if request.HasField("chat") else "prompt"
                raise over_context(request.max_model_len, f"the prompt has at least {count}", param)

        encoder, templates = self._tokenizer.encoder, self._tokenizer.templates
        text, reading, grammar = None, None, ""
        if request.HasField("text"):
            adds = request.add_special_tokens or not request.HasField("add_special_tokens")
            ids, offsets = encoder.encode(request.text, adds, progress)
        elif not request.HasField("chat"):
            raise InvalidRequestError("Give a text or a chat to encode.", "input")
        elif templates is None:
            raise InvalidRequestError(
                "This model has no chat template; start the server with --chat-template, "
                "or send a plain prompt.",
                "messages",
            )
        else:
            chat = read_chat(request.chat, self._settings.max_json_depth)
            template = templates.pick(chat)
            parts = template.render(chat)
            text = "".join(parts)
            ids, offsets = encoder.encode_chat(parts, request.add_special_tokens, progress)
            reading, grammar = plan_reply(template.dialect, chat, text)
        names = encoder.names(ids) if request.return_token_names else ()
        return pb.EncodeResponse(
            ids=ids, offsets=offsets, text=text, token_names=names, reading=reading, grammar=grammar
        )
