"""`LLM`: a `Client` whose event loop also runs the services."""

import os
from contextlib import AsyncExitStack

from lockstep._service.garbage import release_memory
from lockstep.client._loop_thread import LoopThread
from lockstep.client.sync_client import Client
from lockstep.llm.keywords import read_keywords
from lockstep.llm.services import running


class LLM(Client):
    """Loads a model into this process. It has every method of `Client`, and a server's bits.

    `flags` are the generator's and the tokenizer's, such as `draft` and `max_model_len`. An unknown
    one raises TypeError, a wrong value ValueError, and a model that cannot be loaded StartupError.
    Closing it frees the model, as does dropping it.
    """

    _use_tqdm = True

    def __init__(self, model: str | os.PathLike[str], **flags: object) -> None:
        settings, services = read_keywords(model, flags), AsyncExitStack()
        # A cancelled call holds the model until its task ends, so memory is released after all do.
        self._loop = LoopThread(services.aclose, after=release_memory, stop_at_exit=True)
        try:
            self._client = self._loop.run(services.enter_async_context(running(settings)))
        except BaseException:
            self._loop.stop()
            raise
