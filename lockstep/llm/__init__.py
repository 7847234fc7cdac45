"""The tokenizer and the generator inside the caller's process, behind the usual client."""

from lockstep._service.startup import StartupError
from lockstep.llm.blocking import LLM
from lockstep.llm.services import local_client

__all__ = ["LLM", "StartupError", "local_client"]
