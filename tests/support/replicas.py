"""A real tokenizer and real generators in this process, which a test can stop and start."""

import itertools
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from anyio.from_thread import start_blocking_portal

from lockstep import Client
from lockstep._service.serving import listening
from lockstep.settings import Settings
from lockstep_generator.kernels import load_kernels
from lockstep_generator.startup.loading import load_models
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService
from tests.support.generators import generator_service
from tests.support.stack import free_port
from tests.support.waiting import wait_until

PROMPT = list(range(3, 23))  # More than a page, so that the prefix cache has a part of it.


class GeneratorReplica:
    """Each start is a fresh one, at the same address."""

    def __init__(self, portal, settings):
        self._portal, self._settings, self._port = portal, settings, free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._running = ExitStack()

    def start(self, **changes):
        settings = replace(self._settings, **changes)
        kernels = load_kernels("cpu", 1)
        self._running.callback(kernels.close)
        service = generator_service(load_models(settings, kernels), settings, self._port)
        _, self.engine = self._running.enter_context(
            self._portal.wrap_async_context_manager(service)
        )
        return self

    def stop(self):
        self._running.close()

    def restart(self, **changes):
        self.stop()
        self.start(**changes)


class Replicas:
    """It fits `gateway_over`. Leaving `session` stops the generators and clients made in it."""

    def __init__(self, portal, settings, tokenizer):
        self.portal, self.settings, self.tokenizer = portal, settings, tokenizer
        self.generators = []
        self._made = ExitStack()

    @property
    def addresses(self):
        generators = ",".join(each.address for each in self.generators)
        return {"tokenizer": self.tokenizer, "generator": generators}

    @contextmanager
    def session(self):
        with self._made:
            yield self
        self.generators = []

    def add(self):
        """One more generator, not yet started."""
        self.generators.append(generator := GeneratorReplica(self.portal, self.settings))
        self._made.callback(generator.stop)
        return generator

    def client(self, *generators, **connection):
        """Of the generators given, or of all."""
        addresses = [each.address for each in generators or self.generators]
        return self._made.enter_context(Client(self.tokenizer, addresses, **connection))

    @contextmanager
    def fresh(self, folder):
        """A client of a generator that was started on this folder."""
        generator = GeneratorReplica(self.portal, self.settings).start(model=str(folder))
        try:
            with Client(self.tokenizer, generator.address) as client:
                yield client
        finally:
            generator.stop()


@contextmanager
def replicas_of(folder):
    sizes = {"max_num_seqs": 8, "kv_cache_tokens": 1024, "threads": 1}
    settings = Settings(model=str(folder), port=0, allow_updates=True, speculate="off", **sizes)
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        server = listening(SERVICE_NAME, TokenizerService.load(settings).register, "127.0.0.1", 0)
        with portal.wrap_async_context_manager(server) as port:
            yield Replicas(portal, settings, f"127.0.0.1:{port}")


def status_of(client, generator):
    return next(each for each in client.status().replicas if each.address == generator.address)


def wait_until_kept_out(client, generator, reason):
    wait_until(lambda: reason in status_of(client, generator).kept_out)


class Answer(NamedTuple):
    fingerprint: str
    tokens: list[tuple[int, float]]


def answer(client, prompt=PROMPT, max_tokens=6, **options):
    completion = client.generate(prompt, max_tokens=max_tokens, seed=1, ignore_eos=True, **options)
    return Answer(completion.system_fingerprint, scored_ids(completion.choices[0]))


def scored_ids(choice):
    return [(token.id, token.logprob) for token in choice.tokens]


@contextmanager
def stalled(generator):
    """The engine stops after a few steps. Yields an event that tells when it has."""
    engine, steps = generator.engine, itertools.count()
    step, reached, released = engine.step, threading.Event(), threading.Event()

    def stalling_step():
        if next(steps) == 4:
            reached.set()
            released.wait()
        return step()

    with mock.patch.object(engine, "step", stalling_step):
        try:
            yield reached
        finally:
            released.set()
