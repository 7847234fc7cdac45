"""Which replica gets a sequence."""

import asyncio
import socket
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from lockstep import Client
from lockstep.client._replicas import discovery
from lockstep.client._replicas.routing import Prefix, Router
from lockstep.errors import OverloadedError, UnavailableError
from lockstep.v1 import generator_pb2 as pb
from tests.support.scripted import ScriptedGenerator
from tests.support.waiting import wait_until


@dataclass
class Candidate:
    address: str
    load: int = 0


def serving(client):
    replicas = client.status().replicas
    return {it.address for it in replicas if it.serving and it.service == "generator"}


@pytest.fixture
def pair(stack, generator):
    """A client that has met two generators, and the two."""
    other = ScriptedGenerator(generator.vocab_size)
    with stack.replica(other) as address:
        both = f"{stack.addresses['generator']},{address}"
        with Client(stack.addresses["tokenizer"], both) as client:
            wait_until(lambda: len(serving(client)) == 2)
            yield client, generator, other


def test_a_prompt_follows_its_longest_known_prefix_until_that_replica_is_too_busy():
    router, (a, b) = Router(), (Candidate("a"), Candidate("b", 1))
    system, first, second = [7] * 20, [8] * 50, [9] * 50
    assert router.choose([a, b], Prefix("", system + first)) is a
    a.load = 100
    assert router.choose([a, b], Prefix("", system + second)) is b
    a.load = 3
    assert router.choose([a, b], Prefix("", system + first + second)) is a
    assert router.choose([a, b], Prefix("another tenant", system + first)) is b
    assert router.choose([a, b], Prefix("", second)) is b


def test_sequences_spread_by_load_and_a_shared_prefix_stays_together(pair):
    client, *generators = pair
    for each in generators:
        each.pause_after = 0
    with client.stream([[token] for token in range(20)]):
        assert all(len(each.requests) >= 8 for each in generators)
    for each in generators:
        each.wait_until(running=0)
        each.reset()
    for token in range(8):
        client.generate([5] * 40 + [token], max_tokens=1)
    assert sorted(len(each.requests) for each in generators) == [0, 8]


def test_other_clients_sequences_count_as_load(pair):
    client, busy, idle = pair
    busy.load = pb.Load(running_sequences=30, waiting_sequences=30)
    wait_until(lambda: any(it.counts.get("running_sequences") for it in client.status().replicas))
    client.generate([[token] for token in range(10)], max_tokens=1)
    assert (len(busy.requests), len(idle.requests)) == (0, 10)


def test_a_request_is_overloaded_only_when_every_generator_is(pair):
    client, first, second = pair
    first.refusal = lambda request: OverloadedError("Full.")
    assert len(client.generate("Hi", n=8, max_tokens=1).choices) == 8
    second.refusal = first.refusal
    with pytest.raises(OverloadedError):
        client.generate("Hi")


def test_a_name_stands_for_all_its_addresses_as_they_change(stack, generator, monkeypatch):
    hosts, real = ["127.0.0.1", "::1"], socket.getaddrinfo

    def answer(name, *rest, **more):
        names = hosts if name == "generators.test" else [name]
        return [found for each in names for found in real(each, *rest, **more)]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    monkeypatch.setattr("lockstep.client._replicas.pool._RESOLVE_SECONDS", 0.05)
    port = int(stack.addresses["generator"].rpartition(":")[2])
    other = ScriptedGenerator(generator.vocab_size)
    with ExitStack() as cleanup:
        second = cleanup.enter_context(stack.replica(other, "127.0.0.2", port))
        client = cleanup.enter_context(
            Client(stack.addresses["tokenizer"], f"generators.test:{port}")
        )
        generator.pause_after = 1
        with client.stream("Hi", max_tokens=3, ignore_eos=True) as stream:
            assert len(client.status().replicas) == 2  # One address is only the other's twin.
            hosts[:] = ["127.0.0.1", "127.0.0.2"]
            wait_until(lambda: len(serving(client)) == 2)
            hosts[:] = ["127.0.0.2"]
            wait_until(lambda: serving(client) == {second})
            client.generate("Hi", max_tokens=1)
            generator.resume()  # A replica that has left the name still finishes its streams.
            assert sum(len(part.tokens) for part in stream) == 3
    assert (len(generator.requests), len(other.requests)) == (1, 1)


def test_a_lookup_that_breaks_fails_requests_until_it_works(stack, generator, monkeypatch):
    def broken(*query, **more):
        raise RuntimeError("can't start new thread")

    def working(name, *rest, **more):
        return real("127.0.0.1", *rest, **more)

    real, port = socket.getaddrinfo, stack.addresses["generator"].rpartition(":")[2]
    monkeypatch.setattr(socket, "getaddrinfo", broken)
    monkeypatch.setattr("lockstep.client._replicas.pool._RESOLVE_SECONDS", 0.05)
    with Client(stack.addresses["tokenizer"], f"generators.test:{port}") as client:
        with pytest.raises(UnavailableError, match="has no address"):
            client.generate("Hi")
        monkeypatch.setattr(socket, "getaddrinfo", working)
        wait_until(lambda: serving(client))
        assert client.generate("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("address", ["127.0.0.1:1", "[::1]:1", "localhost:1"])
def test_a_plain_address_is_not_looked_up(address, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    assert asyncio.run(discovery.resolve(address)) == [address]
