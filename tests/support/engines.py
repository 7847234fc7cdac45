"""Drives the engine directly, with no service around it."""

import struct
from dataclasses import dataclass, field
from unittest import mock

from lockstep.settings import Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.loading import load_models


class Workshop:
    """Builds engines, by default on the tiny target with no speculation."""

    def __init__(self, kernels_by_threads, target):
        self._kernels = kernels_by_threads
        self._defaults = {"model": target, "speculate": "off", "max_num_seqs": 16, "threads": 2}

    def models(self, **settings):
        settings = Settings(**self._defaults | settings)
        return load_models(settings, self._kernels[settings.threads])

    def engine(self, asynchronous=False, models=None, **settings):
        """An `asynchronous` one treats any backend as it does a GPU."""
        models = models or self.models(**settings)
        kernels = models.target.kernels
        with mock.patch.object(kernels, "asynchronous", asynchronous or kernels.asynchronous):
            return build_engine(models, Settings(**self._defaults | settings))


@dataclass
class Answer:
    sequence: object
    prompt_tokens: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    finish_reason: object = None
    error: object = None
    # For each change of weights: how many prompt tokens and tokens came before, and the new name.
    changes: list = field(default_factory=list)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def bits(self):
        """All that the promise covers."""
        assert self.error is None
        return bits_of(self.prompt_tokens), bits_of(self.tokens), self.finish_reason

    @property
    def predicted(self):
        return [token.predicted for token in self.tokens]

    def add(self, update):
        assert self.finish_reason is None
        assert not (self.tokens and update.scores)
        if update.fingerprint:
            self.changes.append((len(self.prompt_tokens), len(self.tokens), update.fingerprint))
        self.prompt_tokens += [token for part in update.scores for token in part.tokens()]
        self.tokens += update.tokens
        self.finish_reason, self.error = update.finish_reason, update.error


def bits_of(tokens):
    """Logprobs as bytes, so that not even 0.0 and -0.0 count as equal."""
    return [
        (t.id, t.rank, list(t.top_ids), [struct.pack("f", x) for x in (t.logprob, *t.top_logprobs)])
        for t in tokens
    ]


def run(engine, requests, arrivals=None, before_step=lambda _step: None):
    """Answer the requests, each of which joins at the step that `arrivals` says."""
    sequences = [engine.accept(request) for request in requests]
    answers = {sequence: Answer(sequence) for sequence in sequences}
    arrivals = arrivals or [0] * len(requests)
    step = 0
    while engine.busy or step <= max(arrivals):
        for sequence, arrival in zip(sequences, arrivals, strict=True):
            if arrival == step:
                engine.add(sequence)
        before_step(step)
        for update in engine.step():
            answers[update.sequence].add(update)
        step += 1
    pool = engine.scheduler.pool
    assert pool.available == pool.size, "a page leaked"
    return list(answers.values())


def run_one(engine, request):
    return run(engine, [request])[0]


def random_ids(rng, count, vocab_size=211):
    return tuple(rng.randrange(vocab_size) for _ in range(count))


def edited(rng, ids, edits, vocab_size=211):
    """With so many insertions, deletions and replacements of a few tokens."""
    ids = list(ids)
    for _ in range(edits):
        at = rng.randint(0, len(ids))
        ids[at : at + rng.randrange(4)] = random_ids(rng, rng.randrange(4), vocab_size)
    return tuple(ids)


def random_requests(rng, count, vocab_size=211, longest_prompt=70, longest_output=30):
    """Every setting, on prompts that often share a prefix, repeat themselves or are equal."""
    stems = [random_ids(rng, longest_prompt, vocab_size) for _ in range(2)]
    stems.append((random_ids(rng, 5, vocab_size) * longest_prompt)[:longest_prompt])

    def sometimes(value, otherwise):
        return value if rng.random() < 0.3 else otherwise

    def request():
        length = rng.choice([1, 15, 16, 17, 32, 33, 48, rng.randint(1, longest_prompt)])
        tail = random_ids(rng, rng.choice([0, 0, 1, 9]), vocab_size)
        max_tokens = rng.choice([0, 1, *(rng.randint(2, longest_output) for _ in range(6))])
        biased = random_ids(rng, 4, vocab_size)
        return Request(
            prompt_ids=(rng.choice(stems)[:length] + tail)[:longest_prompt],
            sampling=Sampling(
                seed=rng.choice([99, rng.getrandbits(64) - 2**63]),
                temperature=rng.choice([0.0, 0.0, 0.3, 0.8, 1.0, 1.7]),
                top_k=sometimes(rng.randint(1, 30), 0),
                top_p=sometimes(rng.random(), 1.0),
                min_p=sometimes(rng.random() / 3, 0.0),
                repetition_penalty=sometimes(rng.uniform(0.5, 2), 1.0),
                frequency_penalty=sometimes(rng.uniform(-2, 2), 0.0),
                presence_penalty=sometimes(rng.uniform(-2, 2), 0.0),
                logit_bias=sometimes({token: rng.uniform(-9, 9) for token in (2, *biased)}, {}),
            ),
            sample_index=rng.randrange(3),
            max_tokens=max_tokens,
            min_tokens=sometimes(rng.randint(0, max_tokens), 0),
            ignore_eos=sometimes(True, False),
            stop_token_ids=sometimes(biased, ()),
            logprobs=rng.choice([0, 1, 5, 20]),
            prompt_logprobs=rng.choice([None, None, None, 0, 3, 20]),
            processed_logprobs=sometimes(True, False),
            speculate=rng.random() < 0.9,
        )

    return [request() for _ in range(count)]
