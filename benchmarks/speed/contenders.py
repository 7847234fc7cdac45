"""Those who take turns. Each is given the same ids, and starts with a cold cache unless told."""

import json
import time
import uuid
from dataclasses import dataclass, field

import httpx
import torch

from lockstep_generator.data.request import Request, Sampling


@dataclass(frozen=True)
class Job:
    ids: list[int]
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    cache: str | None = None  # Jobs with the same name may reuse each other's prefix.
    schema: dict | None = None


@dataclass
class Timing:
    """When each token came, in seconds from the request's start."""

    arrivals: list[float] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    def add(self, ids):
        self.ids += ids
        self.arrivals += [time.perf_counter() - self.started] * len(ids)

    @property
    def rate(self):
        """Tokens a second over the whole request, its prompt included."""
        return len(self.ids) / self.arrivals[-1]

    @property
    def decoding_rate(self):
        return (len(self.ids) - 1) / (self.arrivals[-1] - self.arrivals[0])


class Server:
    """Any server with OpenAI's streamed completions and `usage`."""

    def __init__(self, url, **extra):
        self._http = httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), timeout=3600)
        model = self._http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        self._extra = {"model": model, **extra}

    def __call__(self, job):
        body = self._extra | {
            "prompt": job.ids,
            "max_tokens": job.max_tokens,
            "temperature": job.temperature,
            "seed": job.seed,
            "cache_salt": job.cache or uuid.uuid4().hex,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if job.schema:
            body["structured_outputs"] = {"json": job.schema}
        timing, count = Timing(), 0
        with self._http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    count = (event.get("usage") or {}).get("completion_tokens", count)
                    for choice in event["choices"]:
                        timing.add(choice.get("token_ids") or [None])
        if len(timing.ids) != count:  # The server gives no ids, so only its count is known.
            timing.ids = [None] * count
        return timing


class Direct:
    """Lockstep's engine, with no service, tokenizer or gateway around it."""

    def __init__(self, engine):
        self._engine = engine

    def __call__(self, job):
        request = Request(
            tuple(job.ids),
            Sampling(job.seed, job.temperature),
            max_tokens=job.max_tokens,
            cache_salt=job.cache or uuid.uuid4().hex,
        )
        timing = Timing()
        self._engine.add(self._engine.accept(request))
        while self._engine.busy:
            for update in self._engine.step():
                timing.add([token.id for token in update.tokens])
        return timing


class LlamaCpp:
    """In this process, so it pays for no HTTP and no detokenizing."""

    def __init__(self, path, threads, end_ids):
        from llama_cpp import Llama

        self._end_ids, self._cache = end_ids, None
        self._llama = Llama(
            str(path),
            n_ctx=4352,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            use_mmap=False,
            verbose=False,
        )

    def __call__(self, job):
        if job.cache is None or job.cache != self._cache:
            self._llama.reset()
        self._cache, timing = job.cache, Timing()
        self._llama.set_seed(job.seed)
        for token in self._llama.generate(job.ids, temp=job.temperature, top_k=0, top_p=1, min_p=0):
            timing.add([token])
            if token in self._end_ids or len(timing.ids) == job.max_tokens:
                break
        return timing


class Transformers:
    """Greedy `generate`, in this process."""

    def __init__(self, model, assistant=None):
        self._model, self._assistant = model, assistant

    def __call__(self, job):
        ids, timing = torch.tensor([job.ids]), Timing()
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.max_tokens,
            do_sample=False,
            assistant_model=self._assistant,
        )
        timing.add(output[0, len(job.ids) :].tolist())
        return timing
