"""Bits at real models' shapes, compared many times: a race shows only now and then."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks.cuda.rig import Rig, llama_config, projections, quantized_projections
from benchmarks.shapes import SHAPES
from lockstep.settings import Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import pages_for
from lockstep_generator.kernels.lora import LoraLimits
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.capacity import Capacity
from lockstep_generator.startup.loading import Models
from lockstep_generator.startup.self_test import self_test
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.quantized import FORMS


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]  # The last drafts for the first.
    rows: tuple[int, ...]  # A size in each matmul tile's range.
    launches: int
    forms: tuple[str, ...]  # Of quantized weights.
    requests: int
    crowds: tuple[int, ...]  # Copies of those requests that run together.
    tokens: int
    context: int
    step_tokens: int | None


REAL = Scale(
    models=("llama-3.1-8b", "llama-3.2-1b"),
    rows=(1, 16, 17, 33, 64, 65, 129, 257, 1025),
    launches=200,
    forms=tuple(FORMS),
    requests=16,
    crowds=(1, 1, 3, 16),
    tokens=24,
    context=32768,
    step_tokens=None,
)
TOY = Scale(
    ("toy",),
    (1, 17),
    2,
    ("gptq_act_order",),
    requests=2,
    crowds=(1,),
    tokens=3,
    context=20,
    step_tokens=16,
)
SCALE = REAL if torch.cuda.is_available() else TOY


@pytest.fixture(scope="module")
def backend(device):
    return Rig(device)


@pytest.fixture
def rig(backend):
    """Other steps share the GPU, so each test gives its memory back."""
    yield backend
    torch.cuda.empty_cache()


def engine_of(rig, model, draft=None):
    target, drafter = (
        it and Decoder(rig.kernels, SHAPES[it], rig.weights) for it in (model, draft)
    )
    length = max(SCALE.context, 128) + SCALE.tokens
    pages = pages_for(length) + max(SCALE.crowds) * SCALE.requests * pages_for(128)
    models = Models(target, drafter, Capacity(length, pages), "", "")
    settings = Settings(
        speculate=2 if draft else "off",
        no_prefix_cache=True,
        max_num_batched_tokens=SCALE.step_tokens,
    )
    return build_engine(models, settings)


@pytest.mark.parametrize("model", SCALE.models)
def test_requests_have_the_same_bits_alone_and_in_crowds(rig, model):
    """One has a long context, and the crowd arrives while it is prefilled and while it decodes."""
    rng, vocab_size = random.Random(0), llama_config(model)["vocab_size"]
    engine = engine_of(rig, model, SCALE.models[-1] if model == SCALE.models[0] else None)
    ids = random_ids(rng, SCALE.context, vocab_size)
    long = Request(ids, Sampling(top_p=0.9), max_tokens=SCALE.tokens, logprobs=5)
    short = [
        replace(it, max_tokens=SCALE.tokens, min_tokens=0)
        for it in random_requests(rng, SCALE.requests, vocab_size, min(SCALE.context, 100))
    ]
    first, *rest = (run_one(engine, replace(it, speculate=False)).bits for it in (long, *short))
    steps = SCALE.context // (SCALE.step_tokens or rig.kernels.step_tokens) + SCALE.tokens
    for copies in SCALE.crowds:
        arrivals = [0, *(rng.randrange(steps) for _ in short * copies)]
        answers = run(engine, [long, *short * copies], arrivals)
        pairs = enumerate(zip(answers, [first, *rest * copies], strict=True))
        differing = [index for index, (answer, alone) in pairs if answer.bits != alone]
        assert not differing, f"in a crowd of {len(answers)}, of which the first is the long one"


def assert_every_launch_agrees(rig, projection, matrix):
    x = rig.inputs(projection, 2 * max(SCALE.rows))
    whole = rig.product(projection, x, matrix)
    for rows in SCALE.rows:
        wrong = 0
        for launch in range(SCALE.launches):
            # Other rows each time, or a stale partial sum would be the right one.
            at = slice(launch, launch + rows)
            wrong += (rig.product(projection, x[at], matrix) != whole[at]).any()
        assert wrong == 0, f"{projection}, {rows} rows: {wrong} of {SCALE.launches} launches"


@pytest.mark.parametrize("model", SCALE.models)
def test_every_launch_of_a_matmul_gives_the_bits_of_the_largest_batch(rig, model):
    for projection in projections(model):
        assert_every_launch_agrees(rig, projection, rig.pack(projection, rig.weight(projection)))


@pytest.mark.parametrize("form", SCALE.forms)
def test_so_does_every_launch_of_a_quantized_matmul(rig, form):
    for projection in quantized_projections(SCALE.models[0]):
        assert_every_launch_agrees(rig, projection, rig.pack_quantized(projection, form))


@pytest.mark.parametrize("model", SCALE.models)
def test_the_self_test_passes(rig, model):
    assert self_test(rig.kernels, SHAPES[model], rig.dtype, (), LoraLimits(1, 16)) is None
