"""Thousands of mixed requests while replicas are killed, frozen and drained; then a flood.

    python -m benchmarks.soak [--requests 5000] [--concurrency 128] [--seconds S] [--seed 0]

It starts its own `lockstep serve` on loopback with a tiny random model, and signals only that
command's children. Each quarter of the run also has every request of `benchmarks.heavy`.
Every answer must equal the one given to the same request alone. One replica of each service is
spared, so that its memory and pages are followed from start to end. The exit status is 1 if
anything was wrong, or if the time ran out.
"""

import argparse
import asyncio
import hashlib
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import httpx
import psutil
import uvloop

from benchmarks.heavy_requests import heavy_requests
from benchmarks.soak_requests import COMPLETIONS, bad_request, good_request
from tests.support.models import write_model
from tests.support.processes import service_processes
from tests.support.replies import BrokenStreamError, essence, joined, samples
from tests.support.stack import serve
from tests.support.tokenizers import write_byte_level_tokenizer

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
DISTINCT_REQUESTS = 250
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
# A restart takes the CPU time of hundreds of requests, so a long run spaces the signals out.
MOST_SIGNALS, LEAST_REQUESTS_A_SIGNAL = 30, 300
SETTLE_SECONDS = 11  # An idle service frees its memory every 5.
CONTEXT = 1024
HANG_SECONDS = 5
# A cache too small for all that run, so that sequences are also preempted.
SOAK_FLAGS = ["--replicas=3", "--speculate=2", "--kv-cache-tokens=4096", "--drain-seconds=1"]
SOAK_FLAGS += ["--max-resumes=20"]  # A heavy request lives through many signals.
QUEUE_LIMIT = 32
FLOOD_FLAGS = [f"--max-waiting={QUEUE_LIMIT}", "--max-num-seqs=4", "--speculate=off"]
MOST_GROWTH = 0.05  # Of a process's memory, over the second half of the requests.
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


def connect(stack):
    # One for each task, as httpx's pool is slow with many connections. There is no TLS to verify.
    return httpx.AsyncClient(base_url=stack.url, timeout=120, trust_env=False, verify=False)


async def ask(http, path, body, streamed=False):
    response = await http.post(path, json=body | STREAM if streamed else body)
    if response.is_error:
        raise httpx.HTTPError(f"{response.status_code} {response.text}")
    return joined(response.text.split("\n")) if streamed else essence(response.json())


async def ask_heavy(http, heavy):
    """Each reply's status, and a hash of its choices: some are too large to be worth parsing."""

    async def one(body):
        response = await http.post(heavy.path, content=body, timeout=600)
        if response.status_code not in (200, 400):
            raise httpx.HTTPError(f"{heavy.name}: {response.status_code} {response.text}")
        content = response.content
        choices = content[content.find(b'"choices":') : content.rfind(b'"usage":')]
        return response.status_code, hashlib.sha1(choices).digest()

    return await asyncio.gather(*map(one, heavy.bodies))


async def leaks(http):
    """What the generators still hold once they have had time to let go."""
    for _ in range(200):
        page = (await http.get("/metrics")).text
        held = {name: sum(samples(page, name).values()) for name in GAUGES}
        if not any(held.values()):
            return []
        await asyncio.sleep(0.1)
    return [f"still held with no request open: {held}"]


class Soak:
    def __init__(self, stack, count, seed):
        self.stack, self.count, self.rng = stack, count, random.Random(seed)
        self.sent, self.outcomes, self.signals, self.problems = 0, Counter(), Counter(), []
        self.spared = {
            service: min(service_processes(stack, service).items())[1]
            for service in ("gateway", "tokenizer", "generator")
        }
        self.megabytes = {service: [] for service in self.spared}

    async def run(self, concurrency):
        async with connect(self.stack) as http:
            requests = [good_request(self.rng) for _ in range(DISTINCT_REQUESTS)]
            self.known = [(*each, await ask(http, *each)) for each in requests]
            heavies = heavy_requests(self.rng, CONTEXT, answer_tokens=4)
            known_heavies = [(each, await ask_heavy(http, each)) for each in heavies]
            began = time.monotonic()
            async with asyncio.TaskGroup() as group:
                harming = group.create_task(self._harm(http))
                for quarter in range(1, 5):
                    await self._run_until(self.count * quarter // 4, concurrency, known_heavies)
                harming.cancel()
            seconds = time.monotonic() - began
            self.problems += await leaks(http)
            self._report(seconds, (await http.get("/metrics")).text)
        return self.problems

    async def _run_until(self, end, concurrency, known_heavies):
        """Memory is measured at rest, since a heavy request takes more while it lasts."""
        gap = (end - self.sent) / len(known_heavies)
        await asyncio.gather(
            *(self._send(end) for _ in range(concurrency)),
            *(self._send_heavy(self.sent + at * gap, *it) for at, it in enumerate(known_heavies)),
        )
        print(f"sent {self.sent}: {dict(self.outcomes)}", flush=True)
        await asyncio.sleep(SETTLE_SECONDS)
        for service, process in self.spared.items():
            memory = process.memory_info()  # The system takes libraries' pages back as it likes.
            self.megabytes[service].append((memory.rss - memory.shared) / 1e6)

    async def _send(self, end):
        async with connect(self.stack) as http:
            while self.sent < end:
                self.sent += 1
                (act,) = self.rng.choices([self._good, self._bad, self._leave], [8, 1, 1])
                await self._count(act(http))

    async def _send_heavy(self, due, heavy, expected):
        while self.sent < due:
            await asyncio.sleep(0.25)
        async with connect(self.stack) as http:
            await self._count(self._heavy(http, heavy, expected))

    async def _count(self, act):
        try:
            self.outcomes[await act] += 1
        except (httpx.HTTPError, BrokenStreamError) as error:
            self.outcomes["lost"] += 1
            self.problems.append(f"lost: {error!r}")

    async def _heavy(self, http, heavy, expected):
        got = await ask_heavy(http, heavy)
        if got == expected and all(status == heavy.status for status, _ in got):
            return "heavy"
        self.problems.append(f"wrong answer for {heavy.name}")
        return "wrong"

    async def _good(self, http):
        path, body, expected = self.rng.choice(self.known)
        if (got := await ask(http, path, body, streamed=self.rng.random() < 0.6)) == expected:
            return "right"
        what = "answer" if got[0] == expected[0] else "fingerprint"
        self.problems.append(f"wrong {what} for {path} {body}")
        return "wrong"

    async def _bad(self, http):
        content, status = bad_request(self.rng)
        if (got := (await http.post(COMPLETIONS, content=content)).status_code) == status:
            return "refused"
        self.problems.append(f"{got} in place of {status} for {content[:200]}")
        return "wrong"

    async def _leave(self, http):
        """Hang up on a long answer: while it is queued, running or streaming."""
        path, body, _ = self.rng.choice(self.known)
        body = body | {"max_tokens": 400, "ignore_eos": True, "stop": None}
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rng.uniform(0, 1.5)):
                await ask(http, path, body, streamed=self.rng.random() < 0.5)
        return "left"

    async def _harm(self, http):
        """Paced by requests and not by the clock, so that a slow machine does the same work."""
        interval = max(LEAST_REQUESTS_A_SIGNAL, self.count / MOST_SIGNALS)
        while True:
            due = self.sent + interval * self.rng.uniform(0.5, 1.5)
            while True:
                await asyncio.sleep(0.25)
                serving = samples((await http.get("/metrics")).text, "lockstep:serving")
                if self.sent >= due:
                    break
            service, number = self.rng.choice(["tokenizer", "generator"]), self.rng.choice(SIGNALS)
            victims = [
                process
                for port, process in service_processes(self.stack, service).items()
                if process != self.spared[service] and serving[f"127.0.0.1:{port}", service]
            ]
            with suppress(IndexError, psutil.NoSuchProcess):  # The others are all restarting.
                self.rng.choice(victims).send_signal(number)
                self.signals[f"{number.name} {service}"] += 1

    def _report(self, seconds, page):
        resumes = {name: int(it) for (name,), it in samples(page, "lockstep:resumes_total").items()}
        print(f"{self.sent} requests in {seconds:.0f} s: {dict(self.outcomes)}")
        print(f"signals: {dict(sorted(self.signals.items()))}\nsequences resumed: {resumes}")
        for service, sizes in self.megabytes.items():
            print(f"{service}, private MB after each quarter:", *(f"{size:.0f}" for size in sizes))
            if sizes[-1] > sizes[len(sizes) // 2 - 1] * (1 + MOST_GROWTH):
                self.problems.append(f"the {service}'s memory grew")


async def flood(stack):
    """Ten times the queue's limit at once. Those let in are right, and so is the next."""
    body = {"prompt": "Hello", "seed": 1, "max_tokens": 400, "ignore_eos": True, "logprobs": 0}
    seconds, problems = {200: [], 429: []}, []

    async def one(http):
        began = time.monotonic()
        response = await http.post(COMPLETIONS, json=body)
        seconds.setdefault(response.status_code, []).append(time.monotonic() - began)
        refused = response.status_code == 429 and "retry-after" in response.headers
        if not refused and (response.is_error or essence(response.json()) != expected):
            problems.append(f"in the flood: {response.status_code} {response.text[:200]}")

    async with AsyncExitStack() as held:
        clients = [await held.enter_async_context(connect(stack)) for _ in range(10 * QUEUE_LIMIT)]
        expected = await ask(clients[0], COMPLETIONS, body)
        await asyncio.gather(*map(one, clients))
        if await ask(clients[0], COMPLETIONS, body) != expected:
            problems.append("wrong answer after the flood")
        problems += await leaks(clients[0])
    for status, taken in seconds.items():
        middle, most = statistics.median(taken or [0]), max(taken, default=0)
        print(f"flood: {len(taken)} got {status}, median {middle:.2f} s, slowest {most:.2f} s")
    return problems if seconds[429] else [*problems, "the flood met no 429"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=128)
    parser.add_argument("--seconds", type=float, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.seconds = given.seconds or 900 + given.requests / 50
    deadline = time.monotonic() + given.seconds

    def in_time(work):
        try:
            return uvloop.run(asyncio.wait_for(work, deadline - time.monotonic()))
        except TimeoutError:
            sys.exit(f"Not finished in {given.seconds:g} s.")

    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, write_byte_level_tokenizer(folder), max_position_embeddings=CONTEXT)
        flags = [f"--draft={folder}", f"--hang-seconds={HANG_SECONDS}", "--log-level=warning"]
        with serve(folder, *flags, *SOAK_FLAGS) as stack:
            problems = in_time(Soak(stack, given.requests, given.seed).run(given.concurrency))
        with serve(folder, *flags, *FLOOD_FLAGS) as stack:
            problems += in_time(flood(stack))
    for problem, count in Counter(problems).most_common(20):
        print(f"{count} × {problem}")
    sys.exit(f"{len(problems)} problems." if problems else 0)


if __name__ == "__main__":
    main()
