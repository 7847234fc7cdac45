"""Lockstep: tokens and logprobs that depend on the request alone."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep.client import AsyncClient, Chat, Client
    from lockstep.llm import LLM

__all__ = ["LLM", "AsyncClient", "Chat", "Client"]
_DISTRIBUTION = "lockstep-serve"  # `lockstep_command` tells this package from namesakes by it.

if not TYPE_CHECKING:
    # On first use, so that a command which only reads its settings does not wait for gRPC.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(
                import_module("lockstep.llm" if name == "LLM" else "lockstep.client"), name
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
