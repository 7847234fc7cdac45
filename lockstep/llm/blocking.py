"""`LLM`: a `Client` whose event loop also runs the services."""

import os
from contextlib import AsyncExitStack

from lockstep.client._loop_thread import LoopThread
from lockstep.client.sync_client import Client
from lockstep.llm.keywords import read_keywords
from lockstep.llm.services import local_client


class LLM(Client):
    """Loads a model into this process. It has every method of `Client`, and a server's bits.

    `flags` are the generator's and the tokenizer's, such as `draft` and `max_model_len`. An unknown
    one raises TypeError, a wrong value ValueError, and a model that cannot be loaded StartupError.
    Closing it frees the model, as does dropping it.
    """

    _use_tqdm = True

    def __init__(self, model: str | os.PathLike[str], **flags: object) -> None:
        settings, services = read_keywords(model, flags), AsyncExitStack()
        self._loop = LoopThread(services.aclose, stop_at_exit=True)
        try:
            self._client = self._loop.run(services.enter_async_context(local_client(settings)))
        except BaseException:
            self._loop.stop()
            raise
