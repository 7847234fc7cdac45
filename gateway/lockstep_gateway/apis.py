"""The APIs that generate. They differ only in how a request is read and its reply is written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol

from lockstep.client import AsyncStream
from lockstep.settings import Settings
from lockstep_gateway.dialects.messages.reply import MessagesWriter
from lockstep_gateway.dialects.messages.request import MessagesBody, messages_job
from lockstep_gateway.dialects.responses.reply import ResponsesWriter
from lockstep_gateway.dialects.responses.request import ResponsesBody, responses_job
from lockstep_gateway.replies import Asked, ChatReply, CompletionReply
from lockstep_gateway.reply_size import ReplySize
from lockstep_gateway.schemas import ChatBody, CompletionBody
from lockstep_gateway.sending import EventWriter
from lockstep_gateway.translation import Job, chat_job, completion_job
from lockstep_gateway.writing import ReplyWriter


class Writer(Protocol):
    """Reads one request's stream, and writes its reply."""

    async def plain(self, size: ReplySize) -> list[bytes]:
        """The whole reply's JSON, in pieces."""

    async def write_chunks(self, events: EventWriter, size: ReplySize) -> None: ...

    async def write_failure(self, events: EventWriter, error: Exception) -> None:
        """Reports the error that broke off a stream."""

    async def end(self, events: EventWriter) -> None:
        """Ends a stream that has begun, whether or not it failed."""


@dataclass(frozen=True)
class Api(Generic[Asked]):
    schema: type[Asked]
    translate: Callable[[Asked, Settings], Job]
    id_prefix: str
    writer: Callable[[Asked, str, str, AsyncStream], Writer]
    """Takes the body, the reply's id, the model's name and the open stream."""
    max_tokens_may_pass_context: bool = False
    """Whether a limit that the context has no room for lets the answer fill it, or is refused."""


COMPLETIONS = Api(
    CompletionBody,
    completion_job,
    f"{CompletionReply.id_prefix}-",
    partial(ReplyWriter, CompletionReply),
)
CHAT = Api(ChatBody, chat_job, f"{ChatReply.id_prefix}-", partial(ReplyWriter, ChatReply))
RESPONSES = Api(ResponsesBody, responses_job, "resp_", ResponsesWriter)
# Its max_tokens is required, so clients send defaults that are larger than many contexts.
MESSAGES = Api[MessagesBody](
    MessagesBody, messages_job, "msg_", MessagesWriter, max_tokens_may_pass_context=True
)
