"""A tiny real model behind real gRPC and HTTP. The services share this process, for speed."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from lockstep._service.serving import listening
from lockstep.settings import Settings
from lockstep_gateway import server as gateway
from lockstep_generator.kernels import load_kernels
from lockstep_generator.startup.loading import load_models
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService
from tests.support.generators import generator_service
from tests.support.models import write_model
from tests.support.tokenizers import write_sentencepiece_tokenizer


class Server:
    def __init__(self, http, engine):
        self.http, self.engine = http, engine

    def post(self, **body):
        return self.http.post("/v1/completions", json=body)

    def complete(self, **body):
        reply = self.post(**body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def choice(self, **body):
        return self.complete(**body)["choices"][0]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The target, and an unrelated draft. Both have ids that their tokenizer lacks."""
    made = {name: tmp_path_factory.mktemp(name) for name in ("self", "other")}
    for seed, folder in enumerate(made.values()):
        write_model(folder, write_sentencepiece_tokenizer(folder) + 5, seed)
    return {name: str(folder) for name, folder in made.items()}


@pytest.fixture(scope="session")
def start(folders):
    defaults = Settings(model=folders["self"], port=0)
    with start_blocking_portal() as portal, ExitStack() as session:

        def enter(stack, service):
            return stack.enter_context(portal.wrap_async_context_manager(service))

        register = TokenizerService.load(defaults).register
        tokenizer = enter(session, listening(SERVICE_NAME, register, "127.0.0.1", 0))

        @contextmanager
        def start(own_tokenizer=False, **options):
            settings, port = replace(defaults, **options), tokenizer
            with ExitStack() as stack:
                if own_tokenizer:
                    own = TokenizerService.load(settings).register
                    port = enter(stack, listening(SERVICE_NAME, own, "127.0.0.1", 0))
                settings = replace(settings, tokenizer=f"127.0.0.1:{port}")
                models = load_models(settings, stack.enter_context(closing(load_kernels("cpu"))))
                address, engine = enter(stack, generator_service(models, settings))
                port = enter(stack, gateway.listening(replace(settings, generator=address)))
                http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)
                yield Server(stack.enter_context(http), engine)

        yield start


@pytest.fixture(scope="session")
def plain(start):
    """No speculation and no cache: what every other server must equal."""
    with start(speculate="off", no_prefix_cache=True) as server:
        yield server


@pytest.fixture(scope="module", params=[*(("self", n) for n in range(1, 9)), ("other", 3)], ids=str)
def guessing(request, start, folders):
    draft, depth = request.param
    with start(draft=folders[draft], speculate=depth) as server:
        server.drafts_for_itself = draft == "self"
        yield server
