"""Fetches a batch's logprobs and activations from the generators, by trace.proto."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.client import Client
from lockstep.client._replicas.failover import Failover
from lockstep.client._replicas.replica import Generator
from lockstep.client._replicas.services import Services
from lockstep.client._tasks import map_limited
from lockstep.errors import MismatchError
from lockstep.training._models import decoder_layers, unwrapped
from lockstep.training._weights import sync_weights
from lockstep.v1 import trace_pb2, trace_pb2_grpc

# A generator computes one trace at a time, so more would only lengthen its queue.
_CALLS_A_REPLICA = 2


class Trace(NamedTuple):
    """Of sequences that are padded on the right. Each one's last id and padding have zeros."""

    logprobs: Tensor  # float32 [sequences, longest]: of the id that follows each position
    layer_outputs: Tensor | None  # float32 [layers, sequences, longest, hidden_size]
    # By sequence, its chunks' experts: int32 [positions, layers with experts, chosen].
    experts: Sequence[list[Tensor]] = ()

    def routing(self, length: int) -> Tensor | None:
        """[layers with experts, sequences × length, chosen], as a router sees a padded batch."""
        if not any(self.experts):
            return None
        padded = nn.utils.rnn.pad_sequence(list(map(torch.cat, self.experts)), batch_first=True)
        padded = nn.functional.pad(padded, (0, 0, 0, 0, 0, length - padded.shape[1]))
        return padded.flatten(0, 1).transpose(0, 1).long()


def fetch_trace(
    llm: Client,
    model: nn.Module,
    sequences: Sequence[Sequence[int]],
    temperature: float,
    logprobs_only: bool,
) -> Trace:
    """At the model's present weights."""
    served = sync_weights(llm, model)
    shape = len(sequences), max(map(len, sequences))
    trace = Trace(_zeros(*shape), None)
    if not logprobs_only:
        hidden_size = unwrapped(model).config.get_text_config().hidden_size
        outputs = _zeros(len(decoder_layers(model)), *shape, hidden_size)
        trace = Trace(trace.logprobs, outputs, [[] for _ in sequences])
    requests = [
        trace_pb2.TraceRequest(
            ids=ids,
            temperature=temperature,
            adapter=served.adapter or "",
            fingerprint=served.info.generator_fingerprint,
            logprobs_only=logprobs_only,
        )
        for ids in sequences
    ]
    llm._with_services(lambda services: _fill(services, requests, trace))
    return trace


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


async def _fill(services: Services, requests: list[trace_pb2.TraceRequest], trace: Trace) -> None:
    async def fill_row(row: int) -> None:
        async def attempt(generator: Generator) -> None:
            stub, start = trace_pb2_grpc.TraceServiceStub(generator.channel), 0
            call = generator.start(stub.Trace, requests[row])
            try:
                with generator.calling():
                    async for chunk in call:
                        _write(trace, row, start, chunk)
                        start += len(chunk.logprobs)
            finally:
                call.cancel()

        await Failover(services.generators, requests[row].fingerprint).run(attempt)

    at_once = _CALLS_A_REPLICA * max(1, len(services.generators.replicas))
    await map_limited(range(len(requests)), fill_row, at_once)


def _write(trace: Trace, row: int, start: int, chunk: trace_pb2.TraceResponse) -> None:
    positions = slice(start, start + len(chunk.logprobs))
    trace.logprobs.numpy()[row, positions] = chunk.logprobs
    if trace.layer_outputs is None:
        return
    layers, _, _, hidden_size = trace.layer_outputs.shape
    if (chunk.layers, chunk.hidden_size) != (layers, hidden_size):
        raise MismatchError(
            f"The model has {layers} layers of width {hidden_size}, but the server's has "
            f"{chunk.layers} of width {chunk.hidden_size}."
        )
    outputs = np.frombuffer(chunk.layer_outputs, "<f4").reshape(layers, -1, hidden_size)
    trace.layer_outputs.numpy()[:, row, positions] = outputs
    if chunk.expert_layers:
        if start == 0:  # Also of a trace that begins again on another replica.
            trace.experts[row].clear()
        experts = np.frombuffer(chunk.experts, "<i4").reshape(
            outputs.shape[1], chunk.expert_layers, -1
        )
        trace.experts[row].append(torch.tensor(experts, device="cpu"))
