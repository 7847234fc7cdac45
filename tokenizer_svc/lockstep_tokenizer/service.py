"""The gRPC face of the tokenizer."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from lockstep._service.limits import check_message_size
from lockstep.errors import InvalidRequestError, LockstepError, MismatchError, abort
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1 import tokenizer_pb2_grpc as rpc
from lockstep_tokenizer.conversation import read_chat
from lockstep_tokenizer.loading import LoadedTokenizer, load_tokenizer
from lockstep_tokenizer.stream import Stream
from lockstep_tokenizer.tools.planning import plan_reply
from lockstep_tokenizer.workers import Workers

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["TokenizerService"].full_name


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
        )

    async def Encode(self, request: pb.EncodeRequest, context: Any) -> pb.EncodeResponse:
        try:
            self._check_fingerprint(request.fingerprint)
            check_message_size(size := request.ByteSize(), self._settings)
            return await self._workers.run(size, self._encode, request)
        except LockstepError as error:
            await abort(context, error)

    async def Decode(self, request: pb.DecodeRequest, context: Any) -> pb.DecodeResponse:
        try:
            check_message_size(request.ByteSize(), self._settings)
        except LockstepError as error:
            await abort(context, error)
        decode = self._tokenizer.vocabulary.decode
        ids, skip = request.ids, request.skip_special_tokens
        return pb.DecodeResponse(text=await self._workers.run(len(ids), decode, ids, skip))

    async def Detokenize(
        self, requests: AsyncIterator[pb.DetokenizeRequest], context: Any
    ) -> AsyncIterator[pb.DetokenizeResponse]:
        run = self._workers.run
        stream = None
        try:
            async for request in requests:
                check_message_size(size := request.ByteSize(), self._settings)
                if stream is None:
                    self._check_fingerprint(request.open.fingerprint)
                    stream = await run(size, Stream, self._tokenizer, self._settings, request)
                yield await run(size, stream.answer, request)
                if stream.finished:
                    return
        except LockstepError as error:
            await abort(context, error)

    def _check_fingerprint(self, expected: str) -> None:
        if expected not in ("", own := self._tokenizer.fingerprint):
            message = f"This tokenizer's fingerprint is {own}, not the one asked for."
            raise MismatchError(message, "fingerprint")

    def _encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        encoder, templates = self._tokenizer.encoder, self._tokenizer.templates
        text, reading, grammar = None, None, ""
        if request.HasField("text"):
            adds = request.add_special_tokens or not request.HasField("add_special_tokens")
            ids, offsets = encoder.encode(request.text, adds)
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
            reading, grammar = plan_reply(template.dialect, chat, text)
            ids, offsets = encoder.encode_chat(parts, request.add_special_tokens)
        names = encoder.names(ids) if request.return_token_names else ()
        return pb.EncodeResponse(
            ids=ids, offsets=offsets, text=text, token_names=names, reading=reading, grammar=grammar
        )
