"""Updates, adapters and pauses through `Client`."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from lockstep._service.update_codec import encode
from lockstep.client._replicas.update_call import UpdateCall
from lockstep.errors import (
    InvalidRequestError,
    MismatchError,
    NotFoundError,
    PermissionDeniedError,
)
from lockstep.v1.weights_pb2 import UpdateRequest
from tests.support.adapters import LINEAR, random_adapter
from tests.support.models import edit_weights
from tests.support.replicas import PROMPT, answer, scored_ids, stalled
from tests.support.waiting import wait_until

NORM = "model.norm.weight"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def transposed_in_memory(tensor):
    return tensor.T.contiguous().T if tensor.ndim == 2 else tensor


FORMS = {
    "a folder": lambda folder: folder,
    "a mapping": tensors_of,
    "float32 parameters": lambda folder: (
        (name, torch.nn.Parameter(transposed_in_memory(it.float())))
        for name, it in tensors_of(folder).items()
    ),
    "big-endian arrays": lambda folder: [
        (name, transposed_in_memory(it.float()).numpy().astype(">f4"))
        for name, it in tensors_of(folder).items()
    ],
}


def test_weights_in_any_form_reach_every_replica(
    replicas, pair, checkpoints, expected, monkeypatch
):
    monkeypatch.setattr("lockstep.client._weights.tensors.CHUNK_BYTES", 20_001)
    trainer, each_alone = replicas.client(), [replicas.client(it) for it in pair]
    for step, form in zip([1, 2, 3, 0], FORMS.values(), strict=True):
        assert trainer.update_weights(form(checkpoints[step])) == expected[step].fingerprint
        assert [answer(client) for client in each_alone] == [expected[step]] * 2


def test_a_float32_matrix_is_rounded_before_it_is_sent_as_it_would_be_after(
    replicas, pair, checkpoints, monkeypatch
):
    noise, sent, write = torch.Generator().manual_seed(0), {}, UpdateCall.send
    tensors = {
        name: it.float() + 1e-3 * torch.randn(it.shape, generator=noise)
        for name, it in tensors_of(checkpoints[1]).items()
    }

    def noting(call, request):
        chunk = UpdateRequest.FromString(encode(request)).tensor
        sent[len(chunk.shape)] = chunk.dtype
        return write(call, request)

    monkeypatch.setattr(UpdateCall, "send", noting)
    trainer = replicas.client()
    rounded_first = trainer.update_weights(tensors)
    assert (sent[1], sent[2]) == ("F32", "BF16")
    assert (
        trainer.update_weights({name: it.numpy() for name, it in tensors.items()}) == rounded_first
    )
    assert sent[2] == "F32"


def test_a_bad_update_changes_no_replica(replicas, pair, checkpoints, expected, tmp_path):
    good, trainer = tensors_of(checkpoints[1]), replicas.client()
    not_finite = shutil.copytree(checkpoints[1], tmp_path / "nan")
    edit_weights(not_finite, lambda weights: weights[NORM].fill_(torch.nan))
    refusals = [
        (tmp_path / "absent", "absent"),
        (not_finite, NORM),
        ({NORM: good[NORM][:5]} | {name: it for name, it in good.items() if name != NORM}, NORM),
        ({name: it for name, it in good.items() if name != NORM}, NORM),
        (good | {NORM: good[NORM].to("meta")}, f"{NORM}' cannot be read"),
        (good | {NORM: good[NORM].to(torch.complex64)}, "complex64"),
        (good | {NORM: [1.0]}, f"{NORM}' must be a torch tensor"),
        (good.values(), "holds a Tensor that is no such pair"),
        (torch.nn.Linear(1, 1), "named_parameters"),
        ("", "a folder's path"),
    ]
    for weights, cause in refusals:
        with pytest.raises(InvalidRequestError, match=cause) as refusal:
            trainer.update_weights(weights)
        assert refusal.value.param == "weights"

    def breaks_off():
        yield from list(good.items())[:3]
        raise KeyError("the trainer's own")

    with pytest.raises(KeyError, match="the trainer's own"):
        trainer.update_weights(breaks_off())
    assert [answer(replicas.client(it)) for it in pair] == [expected[0]] * 2
    assert trainer.update_weights(good) == expected[1].fingerprint


def test_a_replica_that_would_differ_or_forbids_it_stops_an_update(
    replicas, pair, checkpoints, expected
):
    pair[1].restart(dtype="float32")
    with pytest.raises(MismatchError, match="would differ"):
        replicas.client().update_weights(checkpoints[1])
    pair[1].restart(allow_updates=False)
    for change in (lambda it: it.update_weights(checkpoints[1]), lambda it: it.pause()):
        with pytest.raises(PermissionDeniedError, match=f"{pair[1].address}.*--allow-updates"):
            change(replicas.client())
    assert answer(replicas.client(pair[0])) == expected[0]


def test_senders_at_once_leave_the_replicas_alike(replicas, pair, checkpoints, expected):
    senders = [replicas.client(*pair), replicas.client(*pair[::-1]), replicas.client(*pair)]
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda it, at: it.update_weights(at), senders, checkpoints[1:])
        assert list(results) == [each.fingerprint for each in expected[1:]]
    first, second = (answer(replicas.client(it)) for it in pair)
    assert first == second
    assert first in expected[1:]


def test_one_process_under_two_names_does_not_wait_for_itself(
    replicas, only, checkpoints, expected
):
    twin = replicas.add()
    twin.address = only.address.replace("127.0.0.1", "localhost")
    assert replicas.client().update_weights(checkpoints[1]) == expected[1].fingerprint


def test_adapters_are_loaded_replaced_and_unloaded_everywhere(
    replicas, pair, checkpoints, adapters, expected
):
    trainer, each_alone = replicas.client(), [replicas.client(it) for it in pair]

    def answers(name):
        first, second = (answer(client, adapter=name) for client in each_alone)
        assert first == second
        return first

    assert trainer.load_adapter("a", adapters[0]) == answers("a").fingerprint
    assert trainer.load_adapter("b", adapters[1]) == answers("b").fingerprint
    assert len({tuple(it.tokens) for it in (answers("a"), answers("b"), expected[0])}) == 3
    with pytest.raises(InvalidRequestError, match="in_place"):
        trainer.load_adapter("a", adapters[1])

    config, tensors = random_adapter(checkpoints[0], seed=1)
    with pytest.raises(InvalidRequestError, match="config must be given"):
        trainer.load_adapter("a", tensors, in_place=True)
    trainer.load_adapter(
        "a", tensors, config=config | {"target_modules": set(LINEAR)}, in_place=True
    )
    assert answers("a") == answers("b")

    trainer.unload_adapter("a")
    assert [list(client.info().adapters) for client in each_alone] == [["b"], ["b"]]
    with pytest.raises(NotFoundError):
        trainer.unload_adapter("a")


def test_a_request_that_a_pause_holds_begins_under_the_new_weights(
    replicas, only, checkpoints, expected
):
    client, trainer = replicas.client(max_resumes=0), replicas.client()
    trainer.pause()
    with ThreadPoolExecutor(2) as threads:
        try:
            follows = threads.submit(answer, client)
            stays = threads.submit(answer, client, follow_updates=False)
            wait_until(lambda: client.status().replicas[1].counts.get("waiting_sequences") == 2)
            trainer.update_weights(checkpoints[1])
            assert trainer.is_paused()
        finally:
            trainer.resume()
        assert follows.result() == expected[1]
        assert isinstance(stays.exception(), MismatchError)
    assert not client.is_paused()


@pytest.mark.parametrize("mode", ["wait", "abort", "keep"])
def test_what_a_pause_does_to_a_request_in_flight(replicas, only, checkpoints, expected, mode):
    client, options = replicas.client(), {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    undisturbed = answer(client, max_tokens=60).tokens
    with ThreadPoolExecutor(2) as threads:
        with stalled(only) as reached:
            request = threads.submit(client.generate, PROMPT, **options)
            reached.wait()
            pausing = threads.submit(client.pause, mode)
            wait_until(client.is_paused)
        pausing.result()
        client.update_weights(checkpoints[1])
        client.resume()
        (choice,) = request.result().choices
    tokens = scored_ids(choice)
    assert request.result().system_fingerprint == expected[0].fingerprint
    if mode == "wait":
        assert (tokens, choice.fingerprints) == (undisturbed, [])
    elif mode == "abort":
        assert (choice.finish_reason, choice.fingerprints) == ("abort", [])
        assert tokens == undisturbed[: len(tokens)] != undisturbed
    else:
        (change,) = choice.fingerprints
        cut = change.first_token
        assert tokens[:cut] == undisturbed[:cut]
        replay = answer(client, PROMPT + [token for token, _ in tokens[:cut]], 60 - cut)
        assert replay == (change.system_fingerprint, tokens[cut:])
        assert change.system_fingerprint == expected[1].fingerprint


def test_the_prefix_cache_is_reset_on_every_replica(replicas, pair):
    def cached():
        return [it.generate(PROMPT, max_tokens=1).usage.cached_tokens for it in each_alone]

    each_alone = [replicas.client(it) for it in pair]
    assert (cached(), cached()) == ([0, 0], [16, 16])
    replicas.client().reset_prefix_cache()
    assert cached() == [0, 0]


def test_the_client_imports_no_tensor_library():
    code = "import sys, lockstep.client; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
