"""Lockstep, transformers and vLLM behind one interface, each on random weights of one shape."""

import os
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.cuda.rig import Rig, llama_config
from benchmarks.cuda.workloads import Workload
from benchmarks.shapes import SHAPES
from lockstep.settings import Settings
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import pages_for
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.capacity import Capacity
from lockstep_generator.startup.loading import Models

_ARRIVALS = 4  # Room for so many arriving prompts at once.
_VLLM_MEMORY_SHARE = 0.7  # Leaves room for what this process still holds.


@dataclass(frozen=True)
class Job:
    """The workloads that one engine is built for."""

    model: str
    draft: str
    workloads: Sequence[Workload]
    tokens: int  # The most that a sequence generates.

    @property
    def length(self) -> int:
        return max(max(it.lengths) for it in self.workloads) + self.tokens

    @property
    def sequences(self) -> int:
        return max(len(it.lengths) + _ARRIVALS * bool(it.arriving) for it in self.workloads)

    def config(self) -> LlamaConfig:
        return LlamaConfig(
            **llama_config(self.model),
            architectures=["LlamaForCausalLM"],
            max_position_embeddings=self.length,
            eos_token_id=None,
        )


class Contender(ABC):
    @abstractmethod
    def __init__(self, rig: Rig, job: Job) -> None: ...

    @staticmethod
    @abstractmethod
    def takes(workload: Workload) -> bool: ...

    @abstractmethod
    def generate(self, workload: Workload, prompts: list[list[int]], tokens: int) -> str | None:
        """Give every prompt so many tokens. May return a remark for the table."""


class Lockstep(Contender):
    """The whole engine, with no gRPC around it."""

    def __init__(self, rig: Rig, job: Job) -> None:
        guesses = max(it.guesses for it in job.workloads)
        target = Decoder(rig.kernels, SHAPES[job.model], rig.weights)
        draft = Decoder(rig.kernels, SHAPES[job.draft], rig.weights) if guesses else None
        lengths = [(*it.lengths, *[it.arriving] * _ARRIVALS) for it in job.workloads]
        pages = max(sum(pages_for(n + job.tokens + guesses) for n in each) for each in lengths)
        pages += pages // 4  # So that no prompt is evicted between one run and the next.
        settings = Settings(
            speculate=guesses or "off",
            max_num_seqs=job.sequences,
            # The interpreter would spend minutes warming up large steps.
            max_num_batched_tokens=None if rig.on_gpu else 16,
        )
        self._engine = build_engine(
            Models(target, draft, Capacity(job.length, pages), "", ""), settings
        )
        self._ids, self._random = range(self._engine.limits.vocab_size), random.Random("arrivals")

    @staticmethod
    def takes(workload: Workload) -> bool:
        return not workload.guesses

    def generate(self, workload: Workload, prompts: list[list[int]], tokens: int) -> str | None:
        engine, sampling = self._engine, Sampling(0, workload.temperature, top_p=workload.top_p)
        sequences = [
            engine.accept(Request(tuple(it), sampling, max_tokens=tokens)) for it in prompts
        ]
        for sequence in sequences:
            engine.add(sequence)
        arrivals = tokens if workload.arriving else 0
        while engine.busy:
            if arrivals:
                ids = tuple(self._random.choices(self._ids, k=workload.arriving))
                engine.add(engine.accept(Request(ids, sampling, max_tokens=1)))
                arrivals -= 1
            for update in engine.step():
                if update.error:
                    raise update.error
        if guesses := sum(it.guesses for it in sequences):
            return f"{sum(it.kept_guesses for it in sequences) / guesses:.0%} of guesses kept"
        return None


class LockstepWithDraft(Lockstep):
    @staticmethod
    def takes(workload: Workload) -> bool:
        return bool(workload.guesses)


class Transformers(Contender):
    """`generate` as it comes, with its default attention and cache."""

    def __init__(self, rig: Rig, job: Job) -> None:
        with rig.device:
            self._model = AutoModelForCausalLM.from_config(job.config(), dtype=rig.dtype).eval()

    @staticmethod
    def takes(workload: Workload) -> bool:
        """It would pad every sequence to the longest, and cannot admit one midway."""
        return not (workload.temperature or workload.arriving) and len(set(workload.lengths)) == 1

    def generate(self, workload: Workload, prompts: list[list[int]], tokens: int) -> None:
        ids = torch.tensor(prompts, device=self._model.device)
        mask = torch.ones_like(ids)
        self._model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)


class Vllm(Contender):
    """Its offline engine with its own defaults, so not its batch-invariant mode."""

    def __init__(self, rig: Rig, job: Job) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # It logs to stdout, amid the table.
        from vllm import LLM

        self._folder = tempfile.TemporaryDirectory()
        job.config().save_pretrained(self._folder.name)
        self._llm = LLM(
            model=self._folder.name,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype=str(rig.dtype).removeprefix("torch."),
            max_model_len=job.length,
            max_num_seqs=job.sequences,
            enable_prefix_caching=True,
            gpu_memory_utilization=_VLLM_MEMORY_SHARE,
        )

    @staticmethod
    def takes(workload: Workload) -> bool:
        """Its dummy weights would keep another share of guesses, so that would not compare."""
        return not (workload.guesses or workload.arriving)

    def generate(self, workload: Workload, prompts: list[list[int]], tokens: int) -> None:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=workload.temperature,
            top_p=workload.top_p,
            max_tokens=tokens,
            ignore_eos=True,
            detokenize=False,
        )
        self._llm.generate([{"prompt_token_ids": it} for it in prompts], sampling, use_tqdm=False)
