"""Tokens a second through the gateway and the tokenizer, over a generator with no model.

    python -m benchmarks.gateway [--streams 256] [--seconds 10] [--logprobs K] [--singly]
    python -m benchmarks.gateway --stalls

Gateway, tokenizer, scripted generator and this load client are four processes on the same cores.
The generator is the real service over a scripted model. With --singly it is a stand-in that sends
one token a message, as fast as it can. Every request is streamed.
With --stalls it sends huge requests, one at a time, and times a trivial one beside each.
"""

import argparse
import asyncio
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import psutil
import uvloop

from tests.support import scripted
from tests.support.scripted_gateway import CHAT, COMPLETIONS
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


def measure(streams=256, seconds=10.0, logprobs=None, singly=False) -> Result:
    """Start the processes, keep `streams` requests open for `seconds`, and stop them."""
    body = {"prompt": "Hello world", "max_tokens": TOKENS_A_REQUEST, "stream": True}
    if logprobs is not None:
        body |= {"logprobs": logprobs, "return_tokens_as_token_ids": True}
    with _running(singly) as (port, processes):
        return uvloop.run(_load(port, processes, json.dumps(body).encode(), streams, seconds))


@contextmanager
def _running(singly):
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
            process = subprocess.Popen([sys.executable, "-m", *module], env=clean_environment())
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


def _huge_requests():
    turn = {"role": "user", "content": "Hi"}
    batch = {"prompt": [[100] * 3000] * 1024, "max_tokens": 1}
    echoes = {"prompt": [100] * 8192, "echo": True, "max_tokens": 0, "n": 8, "logprobs": 20}
    answers = {"messages": [turn], "n": 128, "max_tokens": 512, "top_logprobs": 20}
    yield "a text of 16 MB", COMPLETIONS, {"prompt": "Hello world " * 1_350_000}
    yield "1,024 prompts of 3,000 ids", COMPLETIONS, batch
    yield "400,000 messages", CHAT, {"messages": [turn] * 400_000}
    yield "8 echoes of 8,192 tokens", COMPLETIONS, echoes
    yield "128 answers of 512 tokens", CHAT, {**answers, "logprobs": True}


def _exchange(port, path, data=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if data else "GET", path, data)
        response = connection.getresponse()
        return response.status, sum(map(len, iter(lambda: response.read(2**20), b"")))


def stalls():
    """Waits count the gateway's CPU time, which other work on the machine disturbs less."""
    with _running(singly=True) as (port, processes), ThreadPoolExecutor(1) as sender:
        clock = processes["gateway"].cpu_times
        for name, path, body in _huge_requests():
            data, longest = json.dumps(body).encode(), 0.0
            huge = sender.submit(_exchange, port, path, data)
            while not huge.done():
                start = sum(clock()[:2])
                _exchange(port, "/nothing")  # A 404 needs only the event loop.
                longest = max(longest, sum(clock()[:2]) - start)
                time.sleep(0.02)
            status, size = huge.result()
            print(
                f"{name}: {len(data) / 1e6:.0f} MB in, {status} and {size / 1e6:.0f} MB out;"
                f" another request waits {longest:.2f} s at most"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--logprobs", type=int, help="ask for this many alternatives a token")
    parser.add_argument("--singly", action="store_true", help="one token a message")
    parser.add_argument("--stalls", action="store_true", help="time requests beside huge ones")
    given = parser.parse_args()
    if given.stalls:
        stalls()
        return
    result = measure(given.streams, given.seconds, given.logprobs, given.singly)
    print(f"{result.tokens_per_second:,.0f} tokens/s, {result.tokens_per_event:.1f} in an event")
    for name, microseconds in result.cpu_microseconds_per_token.items():
        print(f"  {name:<20}{microseconds:6.1f} µs of CPU a token")


if __name__ == "__main__":
    main()
