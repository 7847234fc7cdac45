"""What one heavy caller costs the others, and the server's memory.

    python -m benchmarks.heavy [--only WORDS]

It starts its own `lockstep serve` on loopback with a tiny random model, and sends each heavy
request while another caller asks for one token after another. The exit status is 1 unless, beside
every one of them:

- a one-token request takes at most 10 times its time alone, or 1 second if that is more;
- /health stays 200;
- the heavy request gets the status that it should, and a refusal comes within 2 seconds;
- no process grows by over 300 MB, and within a minute each is idle and has its old size.
"""

import argparse
import asyncio
import http.client
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from urllib.parse import urlsplit

import grpc

from benchmarks.heavy_requests import Heavy, heavy_requests, schema_request
from benchmarks.soak_requests import CHAT, COMPLETIONS
from lockstep.v1 import generator_pb2
from tests.support.models import write_model
from tests.support.processes import service_processes
from tests.support.stack import serve
from tests.support.tokenizers import write_byte_level_tokenizer

CONTEXT = 8192
# The cache keeps its memory by design, so it is small, and filled before anything is measured.
CACHE_TOKENS = 2**16
SLOWDOWN, LEAST_ALLOWED_SECONDS = 10, 1.0
REFUSAL_SECONDS = 2
MOST_GROWTH_MB = 300
RECOVERY_SECONDS, RECOVERED_MB = 60, 32
IDLE_SHARE = 0.25
STOP_SECONDS = 3  # For the server to fall idle once a caller has left.
PAUSE_SECONDS = 0.05
SERVICES = ("gateway", "tokenizer", "generator")
ROW = "{:<42}{:>7}{:>9}{:>11}{:>8}{:>17}{:>9}  {}"


class Server:
    def __init__(self, stack):
        self.stack, self._port = stack, urlsplit(stack.url).port
        self._processes = [next(iter(service_processes(stack, it).values())) for it in SERVICES]

    def send(self, path, data=None, leave_after=None):
        """The status, once the whole reply has been read. 499 if `leave_after` seconds passed."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=leave_after or 300)
        with closing(connection), suppress(TimeoutError):
            connection.request("POST" if data else "GET", path, data)
            response = connection.getresponse()
            while response.read(2**20):
                pass
            return response.status
        return 499

    def send_all(self, heavy):
        with ThreadPoolExecutor(len(heavy.bodies)) as senders:
            return max(senders.map(partial(self.send, heavy.path), heavy.bodies))

    def megabytes(self):
        return [process.memory_info().rss / 1e6 for process in self._processes]

    def is_idle(self):
        """Takes half a second."""
        before = self._cpu_seconds()
        time.sleep(0.5)
        return self._cpu_seconds() - before < 0.5 * IDLE_SHARE

    def _cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)


def timed(work, *args):
    began = time.monotonic()
    return work(*args), time.monotonic() - began


def seconds_until(condition, limit):
    """None if it did not hold within the limit."""
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > limit:
            return None
        time.sleep(PAUSE_SECONDS)
    return time.monotonic() - began


class Bystander:
    """Asks for one token, in each of several ways."""

    def __init__(self, server):
        self._server, self._allowed = server, {}
        self.add(COMPLETIONS, {"prompt": "Hi"})
        # Long enough to need one of the tokenizer's threads.
        self.add(CHAT, {"messages": [{"role": "user", "content": "Hello world " * 100}]})

    def add(self, path, body):
        request = path, json.dumps(body | {"max_tokens": 1}).encode()
        alone = statistics.median(timed(self._server.send, *request)[1] for _ in range(9))
        self._allowed[request] = max(SLOWDOWN * alone, LEAST_ALLOWED_SECONDS)

    def ask(self):
        """The longest that a request took, and whether all were served in time."""
        results = [(*timed(self._server.send, *it), most) for it, most in self._allowed.items()]
        served = all(status == 200 and seconds <= most for status, seconds, most in results)
        return max(seconds for _, seconds, _ in results), served


def measure(server, bystander, name, send, wanted_status):
    """Prints a row, and returns whether it met every target."""
    before = server.megabytes()
    with ThreadPoolExecutor(4) as threads:
        heavy = threads.submit(timed, send)

        def sample(take):
            samples = [take()]
            while not heavy.done():
                time.sleep(PAUSE_SECONDS)
                samples.append(take())
            return samples

        takes = (bystander.ask, partial(server.send, "/health"), server.megabytes)
        asked, health, sizes = threads.map(sample, takes)
    status, seconds = heavy.result()
    growth = [max(peaks) - old for *peaks, old in zip(*sizes, before, strict=True)]
    stopped = seconds_until(server.is_idle, STOP_SECONDS) is not None

    def has_old_size():
        return all(
            now < old + RECOVERED_MB for now, old in zip(server.megabytes(), before, strict=True)
        )

    recovery = seconds_until(has_old_size, RECOVERY_SECONDS)
    targets = {
        "status": status == wanted_status,
        "slow refusal": status != 400 or seconds <= REFUSAL_SECONDS,
        "bystander": all(served for _, served in asked),
        "health": set(health) == {200},
        "growth": max(growth) <= MOST_GROWTH_MB,
        "work went on": stopped,
        "memory kept": recovery is not None,
    }
    missed = [target for target, met in targets.items() if not met]
    cells = (
        status,
        f"{seconds:.2f}",
        f"{max(longest for longest, _ in asked):.2f}",
        max(health),
        " ".join(f"{max(0, it):.0f}" for it in growth),
        "never" if recovery is None else f"{recovery:.0f}",
    )
    print(ROW.format(name, *cells, "MISSED: " + ", ".join(missed) if missed else "ok"), flush=True)
    return not missed


async def score_128_times(address, ids):
    """As the first release's client did: every sample asks for the prompt's scores."""
    async with grpc.aio.insecure_channel(address) as channel:
        generate = channel.unary_stream("/lockstep.v1.GeneratorService/Generate")

        async def sample(index):
            request = generator_pb2.GenerateRequest(
                prompt_ids=ids, prompt_logprobs=20, max_tokens=1, sample_index=index, request_id="a"
            )
            request.sampling.seed = 1
            async for _ in generate(request.SerializeToString()):
                pass

        await asyncio.gather(*map(sample, range(128)))
    return 200


def run(server, only):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 259), k=1000) for _ in range(CACHE_TOKENS // 1000)]
    server.send(COMPLETIONS, json.dumps({"prompt": prompts, "max_tokens": 1}).encode())
    bystander, results = Bystander(server), []

    def row(name, send, status):
        if only in name:
            results.append(measure(server, bystander, name, send, status))

    print(ROW.format("", "", "", "one token,", "", "MB grown: gateway,", "back", ""))
    print(
        ROW.format(
            "heavy request",
            "status",
            "seconds",
            "slowest",
            "health",
            "tokenizer, gen.",
            "after",
            "",
        )
    )
    schema = schema_request(rng)
    first = Heavy("the first constraint after a start", COMPLETIONS, [json.dumps(schema).encode()])
    row(first.name, partial(server.send_all, first), 200)
    bystander.add(COMPLETIONS, schema)  # From here on, a cached schema must not wait either.
    for heavy in heavy_requests(rng, CONTEXT, answer_tokens=64):
        row(heavy.name, partial(server.send_all, heavy), heavy.status)

    text = json.dumps({"prompt": "Hello world " * 1_350_000}).encode()
    row("/tokenize 16 MB, and leave", partial(server.send, "/tokenize", text, 0.5), 499)
    ids = rng.choices(range(3, 259), k=8000)
    row(
        "gRPC: 128 scored copies of 8,000 ids",
        lambda: asyncio.run(score_128_times(server.stack.generator, ids)),
        200,
    )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="run the rows whose names hold these words")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, write_byte_level_tokenizer(folder), max_position_embeddings=CONTEXT)
        with serve(folder, f"--kv-cache-tokens={CACHE_TOKENS}", "--log-level=warning") as stack:
            results = run(Server(stack), given.only)
    if not results:
        parser.error(f"no row's name holds {given.only!r}")
    sys.exit(0 if all(results) else f"{results.count(False)} of {len(results)} rows missed.")


if __name__ == "__main__":
    main()
