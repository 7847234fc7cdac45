"""The real tokenizer service and a scripted generator on loopback, in a background thread."""

import dataclasses
import threading
from contextlib import ExitStack, contextmanager

from anyio.from_thread import start_blocking_portal

from lockstep._service.hub import vocabulary_hash
from lockstep._service.serving import listening
from lockstep.settings import Settings
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService
from tests.support import scripted

# As real models do, the scripted one has a few ids that its tokenizer lacks.
SPARE_IDS = 4


class ScriptedStack:
    def __init__(self, portal, folder, write_tokenizer, **settings):
        self.portal = portal
        self.tokenizer_size = write_tokenizer(folder)
        self.generator = scripted.ScriptedGenerator(
            self.tokenizer_size + SPARE_IDS, vocabulary_hash(folder)
        )
        self.settings = Settings(model=str(folder), port=0, **settings)
        self._ports = {"tokenizer": 0, "generator": 0}
        self._servers = {"tokenizer": ExitStack(), "generator": ExitStack()}

    @property
    def addresses(self):
        return {name: f"127.0.0.1:{port}" for name, port in self._ports.items()}

    def start_tokenizer(self, **settings):
        service = TokenizerService.load(dataclasses.replace(self.settings, **settings))
        self._start("tokenizer", SERVICE_NAME, service)

    def start_generator(self):
        self._start("generator", scripted.SERVICE_NAME, self.generator)

    @contextmanager
    def replica(self, service, host="127.0.0.1", port=0):
        """Yields the address of one more tokenizer or scripted generator."""
        name = SERVICE_NAME if isinstance(service, TokenizerService) else scripted.SERVICE_NAME
        server = listening(name, service.register, host, port, self.settings)
        with self.portal.wrap_async_context_manager(server) as port:
            yield f"{host}:{port}"

    def stop(self, name):
        """It keeps its port for the next start."""
        self._servers[name].close()

    def freeze(self):
        """No service answers until the function that this returns is called."""
        frozen, thawed = threading.Event(), threading.Event()

        def block_the_loop():
            frozen.set()
            thawed.wait()

        self.portal.start_task_soon(block_the_loop)
        frozen.wait()
        return thawed.set

    def _start(self, name, service_name, service):
        port = self._ports[name]
        server = listening(service_name, service.register, "127.0.0.1", port, self.settings)
        self._ports[name] = self._servers[name].enter_context(
            self.portal.wrap_async_context_manager(server)
        )


@contextmanager
def scripted_stack(folder, write_tokenizer, **settings):
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        stack = ScriptedStack(portal, folder, write_tokenizer, **settings)
        try:
            stack.start_tokenizer()
            stack.start_generator()
            yield stack
        finally:
            stack.stop("generator")
            stack.stop("tokenizer")


def byte_ids(text):
    """One token for each byte, in both test tokenizers."""
    return [3 + byte for byte in (text.encode() if isinstance(text, str) else text)]
