"""Tokens a second through the gateway and the tokenizer, over a generator with no model.

    python -m benchmarks.gateway [--streams 256] [--seconds 10] [--logprobs K] [--singly]
    python -m benchmarks.gateway --against-release ROUNDS [the same options]

Gateway, tokenizer, scripted generator and this load client are four processes on the same cores.
The generator is the real service over a scripted model. With --singly it is a stand-in that sends
one token a message, as fast as it can. Every request is streamed.
With --against-release the three services run from the last release's source and from this, in turn.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import psutil
import uvloop

from benchmarks.release import released_tree, this_tree
from tests.support import scripted
from tests.support.stack import clean_environment, free_port
from tests.support.tokenizers import write_byte_level_tokenizer

TOKENS_A_REQUEST = 256
WARM_UP_SECONDS = 2
START_SECONDS = 120
# Each of the generator's tokens is this one character, which nothing else in a reply has, so the
# load client counts the tokens that really arrive and parses nothing.
MARK = b"~"
END = b"data: [DONE]\n\n\r\n0\r\n\r\n"


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    tokens_per_event: float
    cpu_microseconds_per_token: dict[str, float]


def measure(streams=256, seconds=10.0, logprobs=None, singly=False, tree=None) -> Result:
    """Start the processes, keep `streams` requests open for `seconds`, and stop them."""
    body = {"prompt": "Hello world", "max_tokens": TOKENS_A_REQUEST, "stream": True}
    if logprobs is not None:
        body |= {"logprobs": logprobs, "return_tokens_as_token_ids": True}
    with _running(singly, tree or this_tree()) as (port, processes):
        return uvloop.run(_load(port, processes, json.dumps(body).encode(), streams, seconds))


@contextmanager
def _running(singly, tree):
    environment = clean_environment(PYTHONPATH=tree["PYTHONPATH"])
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        vocab_size = write_byte_level_tokenizer(folder)
        ports = {name: free_port() for name in ("gateway", "tokenizer", "generator")}
        flags = {name: [f"--port={port}", "--log-level=warning"] for name, port in ports.items()}
        services = [f"--{name}=127.0.0.1:{ports[name]}" for name in ("tokenizer", "generator")]
        script = [ports["generator"], vocab_size, 3 + ord(MARK)]
        generator = scripted.__name__ if singly else "benchmarks.scripted_model"
        modules = {
            "gateway": ["lockstep_gateway", *flags["gateway"], *services],
            "tokenizer": ["lockstep_tokenizer", *flags["tokenizer"], folder],
            "scripted generator": [generator, *map(str, script)],
        }
        processes = {}
        for name, module in modules.items():
            process = subprocess.Popen([sys.executable, "-P", "-m", *module], env=environment)
            cleanup.enter_context(process)
            cleanup.callback(process.terminate)
            processes[name] = psutil.Process(process.pid)
        processes["load client"] = psutil.Process()
        _wait_until_healthy(ports["gateway"], processes.values())
        yield ports["gateway"], processes


def _wait_until_healthy(port, processes):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            return opener.open(f"http://127.0.0.1:{port}/health", timeout=10).close()
        except OSError:
            died = any(process.status() == psutil.STATUS_ZOMBIE for process in processes)
            if died or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class _Reader(asyncio.Protocol):
    """Sends one request after another on its connection, and counts what comes back."""

    def __init__(self, request, counts, failed):
        self._request, self._counts, self._failed = request, counts, failed
        self._tail = b""
        self._tokens = 0

    def connection_made(self, transport):
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data):
        tokens = data.count(MARK)
        self._tokens += tokens
        self._counts["tokens"] += tokens
        self._counts["events"] += data.count(b"data: {")
        self._tail = (self._tail + data)[-len(END) :]
        if error := re.search(rb'\{"error".*', data):
            self._fail(error[0].decode())
        elif self._tail == END:
            if self._tokens != TOKENS_A_REQUEST:
                self._fail(f"a reply had {self._tokens} tokens")
            self._tokens = 0
            self._transport.write(self._request)

    def connection_lost(self, error):
        self._fail("the gateway closed a connection")

    def _fail(self, problem):
        if not self._failed.done():
            self._failed.set_result(problem)


async def _load(port, processes, body, streams, seconds):
    loop = asyncio.get_running_loop()
    request = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
    request %= (len(body), body)
    counts, failed = {"tokens": 0, "events": 0}, loop.create_future()

    async def totals_after(delay):
        await asyncio.wait([failed], timeout=delay)
        if failed.done():
            raise RuntimeError(f"The benchmark failed: {failed.result()}")
        cpu = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
        return {"seconds": time.perf_counter(), **counts, **cpu}

    with ExitStack() as connections:
        for _ in range(streams):
            transport, _ = await loop.create_connection(
                lambda: _Reader(request, counts, failed), "127.0.0.1", port
            )
            connections.callback(transport.abort)
        before = await totals_after(WARM_UP_SECONDS)
        after = await totals_after(seconds)
    spent = {name: after[name] - before[name] for name in after}
    return Result(
        spent["tokens"] / spent["seconds"],
        spent["tokens"] / spent["events"],
        {name: 1e6 * spent[name] / spent["tokens"] for name in processes},
    )


def compare(run, rounds):
    """This tree and the release take turns, so that a machine's drift touches both alike."""
    with released_tree() as release:
        trees = {"release": release, "this tree": this_tree()}
        results = {name: [] for name in trees}
        for _ in range(rounds):
            for name, tree in trees.items():
                results[name].append(run(tree))
                _show(results[name][-1], f"{name}: ")
    old, new = (statistics.median(it.tokens_per_second for it in results[name]) for name in trees)
    print(f"medians: release {old:,.0f} tokens/s, this tree {new:,.0f} ({new / old - 1:+.1%})")


def _show(result, title=""):
    rate, size = result.tokens_per_second, result.tokens_per_event
    print(f"{title}{rate:,.0f} tokens/s, {size:.1f} in an event")
    for name, microseconds in result.cpu_microseconds_per_token.items():
        print(f"  {name:<20}{microseconds:6.1f} µs of CPU a token", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--logprobs", type=int, help="ask for this many alternatives a token")
    parser.add_argument("--singly", action="store_true", help="one token a message")
    parser.add_argument("--against-release", type=int, metavar="ROUNDS", help="compare, in turns")
    given = parser.parse_args()
    run = partial(measure, given.streams, given.seconds, given.logprobs, given.singly)
    if given.against_release:
        compare(run, given.against_release)
    else:
        _show(run())


if __name__ == "__main__":
    main()
