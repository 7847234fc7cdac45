"""Brings a generator that has missed updates to the weights and adapters that it should serve."""

from lockstep.client._replicas.replica import Generator
from lockstep.client._replicas.update_call import UpdateCall
from lockstep.errors import MismatchError
from lockstep.v1 import weights_pb2 as pb

Served = pb.WeightsState | pb.Target


def digests(served: Served) -> tuple[str, dict[str, str]]:
    """The model's digest, and each adapter's by its name. Equal ones give equal answers."""
    return served.weights.digest, {name: it.digest for name, it in served.adapters.items()}


def is_behind(state: pb.WeightsState, target: pb.Target) -> bool:
    return target.version > 0 and digests(state) != digests(target)


async def catch_up(generator: Generator, known: pb.Target) -> None:
    """Redo the missing changes from their folders. Raises, with the reason, if one cannot be."""
    while True:
        async with UpdateCall(generator) as call:
            state = call.state
            if state.target.version < known.version:
                # First it learns that it is behind. It then refuses every client's requests, and
                # tells the target to clients that start later.
                await call.commit(known)
            elif is_behind(state, state.target):
                await _redo_one_change(call, state.target)
            else:
                return


async def _redo_one_change(call: UpdateCall, target: pb.Target) -> None:
    (model, adapters), (wanted_model, wanted_adapters) = digests(call.state), digests(target)
    if unloaded := adapters.keys() - wanted_adapters.keys():
        change = pb.Change(unload_adapter=pb.UnloadAdapter(name=min(unloaded)))
        await call.check(pb.UpdateRequest(change=change))
    elif model != wanted_model:
        change = pb.Change(weights=pb.ReplaceWeights(folder=target.weights.folder))
        await _check_folder(call, change, target.weights, "weights")
    else:
        name, _ = min(wanted_adapters.items() - adapters.items())
        source = target.adapters[name]
        load = pb.LoadAdapter(name=name, folder=source.folder, in_place=True)
        await _check_folder(call, pb.Change(load_adapter=load), source, f"adapter {name!r}")
    await call.commit(target)


async def _check_folder(call: UpdateCall, change: pb.Change, source: pb.Source, what: str) -> None:
    if not source.folder:
        raise MismatchError(f"The {what} came as tensors, so there is no folder to read.")
    checked = await call.check(pb.UpdateRequest(change=change))
    if checked.source.digest != source.digest:
        raise MismatchError(
            f"{source.folder} no longer holds the {what}, or this generator has another --dtype "
            "or --quantize."
        )
