"""Asks a model the recorded questions, through both services and the client."""

import asyncio
import hashlib
import json
import struct
from pathlib import Path

import llguidance

from lockstep import AsyncClient, Chat
from lockstep._service.serving import listening
from lockstep.settings import Settings
from lockstep_generator.models.formats.stored import QUANTIZED_NUMERICS_VERSION
from lockstep_generator.startup.loading import NUMERICS_VERSION, load_models
from lockstep_tokenizer.loading import TEXT_VERSION
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService
from tests.support.generators import generator_service

FILE = Path(__file__).with_name("answers.json")

_TEXT = "Carol has the first of the two maps, and the world is of no use to Carol: é, 日本."
_CHAT = Chat([{"role": "user", "content": "Name a city and say how old it is."}])
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "old": {"type": "boolean"}},
    "required": ["city", "old"],
    "additionalProperties": False,
}
_QUESTIONS = {
    "greedy": (_TEXT, {"temperature": 0, "prompt_logprobs": 3}),
    "sampled": (_CHAT, {"temperature": 0.9, "n": 2}),
    "truncated": (_TEXT, {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "logprobs_mode": "processed"}),
    "penalised": (
        _CHAT,
        {
            "temperature": 0.7,
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.4,
            "presence_penalty": 0.2,
            "logit_bias": {2: 8.0, 104: 1.5},
            "min_tokens": 12,
        },
    ),
    "schema": (_CHAT, {"structured_outputs": {"json": _SCHEMA}}),
}


def versions(kernels):
    """By service, all that may change a model's fingerprint."""
    numerics = (
        f"numerics {NUMERICS_VERSION}, quantized {QUANTIZED_NUMERICS_VERSION}, {kernels.name}"
    )
    return {
        "generator": f"{numerics}, llguidance {llguidance.get_version()}",
        "tokenizer": f"text {TEXT_VERSION}",
    }


def read():
    return json.loads(FILE.read_text("utf-8"))


def record(model, kernels):
    settings = Settings(**model, speculate="off", max_num_seqs=8, max_model_len=256)
    return asyncio.run(_ask(settings, load_models(settings, kernels)))


async def _ask(settings, models):
    tokenizer = TokenizerService.load(settings)
    async with (
        listening(SERVICE_NAME, tokenizer.register, "127.0.0.1", 0) as port,
        generator_service(models, settings) as (generator, _),
        AsyncClient(f"127.0.0.1:{port}", generator) as client,
    ):
        info, answers = await client.info(), {}
        for name, (prompt, options) in _QUESTIONS.items():
            answer = await client.generate(prompt, seed=7, max_tokens=24, logprobs=3, **options)
            answers |= {f"{name} {choice.index}": _written(choice) for choice in answer.choices}
    fingerprints = {
        "generator": info.generator_fingerprint,
        "tokenizer": info.tokenizer_fingerprint,
        "system": info.system_fingerprint,
    }
    return {"fingerprints": fingerprints, "answers": answers}


def _written(choice):
    """Logprobs are float32's bits. `rest` hashes the prompt's scores, ranks and alternatives."""
    rest = [
        [it.id, it.rank, it.offset, it.text, _bits(it.logprob)]
        + [[other.id, _bits(other.logprob)] for other in it.alternatives]
        for it in choice.prompt_tokens + choice.tokens
    ]
    return {
        "ids": " ".join(str(token.id) for token in choice.tokens),
        "logprobs": " ".join(_bits(token.logprob) for token in choice.tokens),
        "text": choice.text,
        "finish_reason": choice.finish_reason,
        "rest": hashlib.sha256(json.dumps([choice.prompt_ids, rest]).encode()).hexdigest()[:16],
    }


def _bits(logprob):
    return struct.pack(">f", logprob).hex()


def faults(old, new, old_versions, new_versions):
    """How a model's new record breaks the tie between its bits and its fingerprint."""
    before, after = old["fingerprints"], new["fingerprints"]
    found = [
        f"the {service}'s fingerprint changed, and its versions did not"
        for service, version in new_versions.items()
        if version == old_versions[service] and before[service] != after[service]
    ]
    if old_versions == new_versions and before["system"] != after["system"]:
        found.append("system_fingerprint changed, and no version did")
    if before["system"] == after["system"]:
        found += [
            f"the answer {name!r} changed under one fingerprint"
            for name, answer in old["answers"].items()
            if answer != new["answers"].get(name)
        ]
    return found
