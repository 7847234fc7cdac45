"""Joins the tokenizer and the generator: encode, generate, detokenize."""

from lockstep.client.async_client import AsyncClient
from lockstep.client.inputs import Chat, ConnectionOptions, Message, Options, Prompt
from lockstep.client.results import (
    Alternative,
    Choice,
    Completion,
    Encoding,
    FingerprintChange,
    Info,
    ReplicaStatus,
    Score,
    Status,
    Timing,
    Token,
    ToolCall,
    Usage,
)
from lockstep.client.scores import Perplexity, ScoringOptions
from lockstep.client.stream import AsyncStream
from lockstep.client.sync_client import Client, Stream

__all__ = [
    "Alternative",
    "AsyncClient",
    "AsyncStream",
    "Chat",
    "Choice",
    "Client",
    "Completion",
    "ConnectionOptions",
    "Encoding",
    "FingerprintChange",
    "Info",
    "Message",
    "Options",
    "Perplexity",
    "Prompt",
    "ReplicaStatus",
    "Score",
    "ScoringOptions",
    "Status",
    "Stream",
    "Timing",
    "Token",
    "ToolCall",
    "Usage",
]
