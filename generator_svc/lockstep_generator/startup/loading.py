"""From settings to loaded models. All that can be refused is, before any weights are read."""

import hashlib
import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from lockstep._service.hub import fetch, vocabulary_hash
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.models.checkpoint import Checkpoint, weight_files
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder, cache_bytes_a_token
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.startup.capacity import Capacity, plan_capacity

logger = logging.getLogger(__name__)

# Raise it with any change outside the kernels that moves a bit; a backend has its own, in its name.
NUMERICS_VERSION = 2


@dataclass(frozen=True)
class Models:
    target: Decoder
    draft: Decoder | None
    capacity: Capacity
    fingerprint: str
    vocabulary_hash: str
    tokenizer_json: str | None = None  # For grammars.


@dataclass(frozen=True)
class _Source:
    name: str
    revision: str | None
    folder: Path
    config: ModelConfig
    vocabulary_hash: str

    @classmethod
    def find(cls, name: str, revision: str | None) -> "_Source":
        folder = fetch(name, revision)
        return cls(name, revision, folder, read_config(name, folder), vocabulary_hash(folder))

    def checkpoint(self, dtype: str) -> Checkpoint:
        files = weight_files(self.folder)
        if not all((self.folder / file).is_file() for file in files):
            fetch(self.name, self.revision, files)
        return Checkpoint(self.name, self.folder, dtype)


def load_models(settings: Settings, kernels: Kernels) -> Models:
    target, draft = _Source.find(settings.model, settings.revision), None
    if settings.draft and settings.speculate not in ("off", 0):
        draft = _Source.find(settings.draft, settings.draft_revision)
        if draft.vocabulary_hash != target.vocabulary_hash:
            raise StartupError(
                f"The draft {draft.name!r} has another tokenizer than {target.name!r}, so it "
                "cannot guess that model's tokens."
            )

    weights = draft_weights = target.checkpoint(settings.dtype)
    weight_bytes = weights.parameters * weights.dtype.itemsize
    token_bytes = cache_bytes_a_token(kernels, target.config, weights.dtype)
    if draft:
        # A model that drafts for itself shares its weights, unrounded, and so never guesses wrong.
        if not draft.folder.samefile(target.folder):
            draft_weights = draft.checkpoint(settings.dtype)
            weight_bytes += draft_weights.parameters * draft_weights.dtype.itemsize
        token_bytes += cache_bytes_a_token(kernels, draft.config, draft_weights.dtype)
    context, free = target.config.context_length, kernels.free_memory()
    capacity = plan_capacity(
        settings, context, free, weight_bytes, token_bytes, kernels.cache_share
    )

    decoder = _load(kernels, target.config, weights, rounded=False)
    drafter = decoder if draft else None
    if draft and draft_weights is not weights:
        drafter = _load(kernels, draft.config, draft_weights, rounded=True)
    tokenizer = (
        (target.folder / "tokenizer.json").read_text("utf-8") if target.vocabulary_hash else None
    )
    fingerprint = _fingerprint(decoder, weights)
    return Models(decoder, drafter, capacity, fingerprint, target.vocabulary_hash, tokenizer)


def _load(kernels: Kernels, config: ModelConfig, weights: Checkpoint, rounded: bool) -> Decoder:
    logger.info("loading %s (%.0f million parameters)", weights.name, weights.parameters / 1e6)
    shown = logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    with tqdm(
        total=weights.parameters, unit="", unit_scale=True, leave=False, disable=not shown
    ) as bar:
        weights.on_read = bar.update
        return Decoder(kernels, config, weights, rounded)


def _fingerprint(decoder: Decoder, weights: Checkpoint) -> str:
    """Of what changes bits, and of nothing else: no draft, limit or thread count."""
    kernels, config = decoder.kernels, replace(decoder.config, context_length=0)
    dtypes = decoder.dtype, kernels.cache_dtype(decoder.dtype)
    versions = NUMERICS_VERSION, kernels.name, _llguidance_version()
    parts = versions, dtypes, tuple(vars(config).values()), weights.digest
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _llguidance_version() -> str | None:
    """It decides what a grammar allows. Without it, a generator serves all but constraints."""
    try:
        import llguidance
    except ImportError:
        return None
    return llguidance.get_version()
