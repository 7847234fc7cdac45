"""Speaks the generator's protos directly, with no client in between."""

from pathlib import Path
from typing import NamedTuple

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file

from lockstep.errors import from_rpc_error
from lockstep.v1 import generator_pb2, generator_pb2_grpc, weights_pb2_grpc
from lockstep.v1 import weights_pb2 as pb
from lockstep_generator.models.formats.named import DTYPES
from tests.support.engines import bits_of
from tests.support.waiting import eventually

REQUEST = {
    "prompt_ids": range(3, 43),
    "sampling": {"seed": 1},
    "max_tokens": 12,
    "ignore_eos": True,
    "logprobs": 2,
    "prompt_logprobs": 1,
}


class Answer(NamedTuple):
    fingerprint: str
    prompt: list
    tokens: list


async def read_answer(call):
    messages = [message async for message in call]
    return Answer(
        messages[0].start.fingerprint,
        bits_of(token for it in messages for token in it.prompt_tokens),
        bits_of(token for it in messages for token in it.tokens),
    )


async def refusal(awaitable):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await awaitable
    return from_rpc_error(caught.value)


def tensors_of(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: it.clone() for file in files for name, it in load_file(file).items()}


def chunks_of(tensors, size=10_001):
    """The default size cuts values in two."""
    spelled = {dtype: name for name, dtype in DTYPES.items()}
    for name, tensor in tensors.items() if isinstance(tensors, dict) else tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        yield pb.TensorChunk(name=name, dtype=spelled[tensor.dtype], shape=tensor.shape)
        yield from (pb.TensorChunk(data=data[at : at + size]) for at in range(0, len(data), size))


class Update:
    """One `Update` call, step by step."""

    def __init__(self, call):
        self.call = call

    async def send(self, **step):
        await self.call.write(pb.UpdateRequest(**step))

    async def check(self, change, chunks=None):
        await self.send(change=change)
        if chunks is not None:
            for chunk in chunks:
                await self.send(tensor=chunk)
            await self.send(end={})
        return (await self.call.read()).checked

    async def check_folder(self, folder):
        return await self.check({"weights": {"folder": str(folder)}})

    async def commit(self, **commit):
        await self.send(commit=commit)
        return (await self.call.read()).committed


class Caller:
    def __init__(self, channel):
        self.stub = generator_pb2_grpc.GeneratorServiceStub(channel)
        self.weights = weights_pb2_grpc.WeightsServiceStub(channel)
        self._health = health_pb2_grpc.HealthStub(channel)

    def start(self, **fields):
        return self.stub.Generate(generator_pb2.GenerateRequest(**REQUEST | fields))

    async def answer(self, **fields):
        return await read_answer(self.start(**fields))

    async def info(self):
        return await self.stub.GetInfo(generator_pb2.GeneratorServiceGetInfoRequest())

    async def is_serving(self):
        answer = await self._health.Check(health_pb2.HealthCheckRequest())
        return answer.status == health_pb2.HealthCheckResponse.SERVING

    async def turn(self):
        update = Update(self.weights.Update())
        update.state = (await update.call.read()).turn
        return update

    async def change(self, change, chunks=None, **commit):
        update = await self.turn()
        checked = await update.check(change, chunks)
        await update.commit(**commit)
        return checked

    async def update(self, weights, **commit):
        """From a folder, or from named tensors."""
        if isinstance(weights, str | Path):
            return await self.change({"weights": {"folder": str(weights)}}, **commit)
        return await self.change({"weights": {}}, chunks_of(weights), **commit)

    def pause(self, mode, version=0):
        return self.weights.Pause(
            pb.PauseRequest(mode=f"PAUSE_MODE_{mode.upper()}", version=version)
        )

    def resume(self, version=0):
        return self.weights.Resume(pb.ResumeRequest(version=version))

    async def is_paused(self):
        return (await self.weights.IsPaused(pb.IsPausedRequest())).paused

    async def midway(self, **fields):
        """A call that has three tokens, with the engine stopped before its fourth."""
        self.steps.stop_after(3)
        call = self.start(**fields)
        await self.steps.stopped()
        return call

    async def pause_midway(self, mode, **fields):
        """It has four tokens when the pause takes hold."""
        call = await self.midway(**fields)
        pausing = self.pause(mode)
        await eventually(self.is_paused)
        self.steps.go()
        await pausing
        return call
