"""What the tokenizer service costs, as a real process: python benchmarks/tokenizer.py [MODEL]

Costs are the service's CPU time, which other work on the machine disturbs less than the clock.
"""

import asyncio
import random
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Sequence

import grpc
import psutil

from lockstep._service.commands import service_command
from lockstep._service.serving import CHANNEL_OPTIONS
from lockstep.probe import is_serving
from lockstep.settings import DEFAULT_DRAFT
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1.tokenizer_pb2_grpc import TokenizerServiceStub

WORDS = ["the", "quick", "fox", "doesn’t", "jump", "2048", "日本語", "😀", "café", "f(x):\n", "so,"]
STOPS = ["\n\nQuestion:", "</answer>", "the quick brown", "END"]
ROWS_A_MESSAGE = 256


def prose(words: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=words))


class Bench:
    def __init__(self, channel: grpc.aio.Channel, process: psutil.Process) -> None:
        self.stub = TokenizerServiceStub(channel)
        self.process = process

    async def cost(self, work: Callable[[], Awaitable[object]], times: int = 1) -> float:
        """The service's CPU seconds for one run of `work`."""
        before = sum(self.process.cpu_times()[:2])
        for _ in range(times):
            await work()
        return (sum(self.process.cpu_times()[:2]) - before) / times

    async def encode(self, text: str) -> pb.EncodeResponse:
        return await self.stub.Encode(pb.EncodeRequest(text=text))

    async def send(self, requests: Sequence[pb.DetokenizeRequest]) -> list[float]:
        """Each request in turn; returns how long each waited for its response."""
        call, waits = self.stub.Detokenize(), []
        for request in requests:
            start = time.perf_counter()
            await call.write(request)
            await call.read()
            waits.append(time.perf_counter() - start)
        await call.done_writing()
        assert await call.code() == grpc.StatusCode.OK
        return waits

    async def costs_by_kind(self, words: int, times: int) -> tuple[int, dict[str, float]]:
        text = prose(words)
        ids = (await self.encode(text)).ids
        scored, generated = scoring(ids), generating(ids, ROWS_A_MESSAGE)
        return len(ids), {
            "encode": await self.cost(lambda: self.encode(text), times),
            "echo, 20 alternatives": await self.cost(lambda: self.send(scored), times),
            "detokenize, 4 stops": await self.cost(lambda: self.send(generated), times),
        }

    async def linearity(self) -> None:
        # The best of three rounds. Both sizes run as many tokens, so the clock's grain is alike.
        rounds = [
            (await self.costs_by_kind(5_000, 20), await self.costs_by_kind(50_000, 2))
            for _ in range(3)
        ]
        (few, kinds), (many, _) = rounds[0]
        for kind in kinds:
            small, large = (min(each[size][1][kind] for each in rounds) for size in (0, 1))
            print(
                f"{kind}: {few:,} tokens {small * 1e3:.0f} ms, {many:,} tokens {large * 1e3:.0f} ms"
                f" ({large / small:.1f} times; {many / large:,.0f} tokens a CPU second)"
            )

    async def streams(self, rows_a_message: int) -> None:
        requests = generating((await self.encode(prose(200))).ids[:200], rows_a_message)
        seconds = await self.cost(
            lambda: asyncio.gather(*(self.send(requests) for _ in range(256)))
        )
        rate = 256 * 200 / seconds
        print(f"256 streams, {rows_a_message} a message: {rate:,.0f} tokens a CPU second")

    async def stall(self) -> None:
        text, requests = prose(600_000), generating(range(100, 200), 1)
        start, waits = time.perf_counter(), []
        huge = asyncio.ensure_future(self.encode(text))
        while not huge.done():
            waits += await self.send(requests)
        waits.sort()
        print(
            f"beside {len(huge.result().ids):,} tokens encoded in"
            f" {time.perf_counter() - start:.1f} s, a stream's token waits"
            f" {waits[len(waits) // 2] * 1e3:.1f} ms (median), {waits[-1] * 1e3:.0f} ms (longest)"
        )


def scoring(ids: Sequence[int]) -> list[pb.DetokenizeRequest]:
    rows = [pb.Row(id=token_id, top_ids=range(token_id, token_id + 20)) for token_id in ids]
    return [pb.DetokenizeRequest(open=pb.Open(prompt_ids=ids, echo=True))] + [
        pb.DetokenizeRequest(prompt_rows=rows[start : start + ROWS_A_MESSAGE])
        for start in range(0, len(rows), ROWS_A_MESSAGE)
    ]


def generating(ids: Sequence[int], step: int) -> list[pb.DetokenizeRequest]:
    return [pb.DetokenizeRequest(open=pb.Open(prompt_ids=ids[:8], stop=STOPS))] + [
        pb.DetokenizeRequest(rows=[pb.Row(id=token_id) for token_id in ids[start : start + step]])
        for start in range(0, len(ids), step)
    ]


async def main(model: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    start = time.perf_counter()
    with subprocess.Popen([*service_command("tokenizer"), model, f"--port={port}"]) as process:
        try:
            async with asyncio.timeout(120):
                while not is_serving(address := f"127.0.0.1:{port}"):
                    await asyncio.sleep(0.1)
            async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                print(f"start: {time.perf_counter() - start:.1f} s")
                bench = Bench(channel, psutil.Process(process.pid))
                await bench.linearity()
                await bench.streams(1)
                await bench.streams(4)
                await bench.stall()
        finally:
            process.terminate()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_DRAFT))
