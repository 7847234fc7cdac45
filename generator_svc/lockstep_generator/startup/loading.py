"""From settings to loaded models. Whatever can be refused is refused before weights are read."""

import hashlib
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import torch
from tqdm import tqdm

from lockstep._service.hub import fetch, fetch_gguf, vocabulary_hash
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.grammars.compiler import llguidance_version
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.lora import NO_ADAPTERS, LoraLimits
from lockstep_generator.kernels.sources import Encoding
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.formats.gguf.source import GgufSource
from lockstep_generator.models.formats.quantizing import QuantizingCheckpoint
from lockstep_generator.models.formats.safetensors import (
    SafetensorsCheckpoint,
    preferred_file,
    weight_files,
)
from lockstep_generator.models.formats.stored import StoredCheckpoint
from lockstep_generator.models.identity import identity
from lockstep_generator.models.shard import WHOLE, Shard
from lockstep_generator.models.sizes import adapter_bytes, cache_sizes
from lockstep_generator.startup.adapters import plan_adapters
from lockstep_generator.startup.capacity import Capacity, plan_capacity

logger = logging.getLogger(__name__)

# Raise it with any change outside the kernels that moves a bit; a backend has its own, in its name.
NUMERICS_VERSION = 2
_MOST_RANKS = 256


@dataclass(frozen=True)
class Origin:
    """The weights that the target started with. Updates are held to their form."""

    digest: str = ""
    folder: Path | None = None  # None for a GGUF file.
    parameters: int = 0
    stored_bytes: int = 0  # Before --quantize.
    scheme: str | None = None  # How the files are quantized, if they are.
    unread: frozenset[str] = frozenset()  # The tensors in them that the model does not use.


@dataclass(frozen=True)
class Models:
    target: Decoder
    draft: Decoder | None
    capacity: Capacity
    fingerprint: str  # At start. The engine knows the current one.
    vocabulary_hash: str
    tokenizer_json: str | None = None  # For grammars.
    encodings: frozenset[Encoding] = frozenset()  # Of the target's quantized matrices.
    origin: Origin = Origin()
    adapters: tuple[Adapter, ...] = ()  # Those of --lora.
    adapter_folders: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class _FolderSource:
    name: str
    revision: str | None
    path: Path
    config: ModelConfig
    vocabulary_hash: str

    def checkpoint(self, dtype: str) -> SafetensorsCheckpoint:
        # In two steps, since shards count only where the preferred file is their index, or absent.
        self._download([preferred_file(self.path)])
        self._download(weight_files(self.path))
        return SafetensorsCheckpoint(self.name, self.path, dtype)

    def tokenizer_json(self) -> str | None:
        path = self.path / "tokenizer.json"
        return path.read_text("utf-8-sig") if self.vocabulary_hash else None

    def _download(self, files: list[str]) -> None:
        if not all((self.path / file).is_file() for file in files):
            fetch(self.name, self.revision, files)


_Source: TypeAlias = _FolderSource | GgufSource


def _find(name: str, revision: str | None, settings: Settings) -> _Source:
    """The one place that picks a format."""
    if file := fetch_gguf(name, revision):
        return GgufSource(name, file)
    folder = fetch(name, revision)
    config = read_config(name, folder, settings.max_model_len)
    return _FolderSource(name, revision, folder, config, vocabulary_hash(folder))


def check_rank_count(settings: Settings, size: int) -> None:
    config = _find(settings.model, settings.revision, settings).config
    if not config.splits(size):
        sizes = ", ".join(str(it) for it in range(1, _MOST_RANKS + 1) if config.splits(it))
        raise StartupError(
            f"The heads of {settings.model!r} cannot be shared equally by {size} ranks: "
            f"--tensor-parallel-size can be {sizes}."
        )


def load_models(
    settings: Settings,
    kernels: Kernels,
    on_progress: Callable[[], None] = lambda: None,
    shard: Shard = WHOLE,
) -> Models:
    """`on_progress` is called after each tensor is read."""
    target, draft = _find(settings.model, settings.revision, settings), None
    if settings.draft and settings.speculate not in ("off", 0):
        draft = _find(settings.draft, settings.draft_revision, settings)
        if draft.vocabulary_hash != target.vocabulary_hash:
            raise StartupError(
                f"The draft {draft.name!r} has another tokenizer than {target.name!r}, so it "
                "cannot guess that model's tokens."
            )

    lora = plan_adapters(settings)
    stored = target.checkpoint(settings.dtype)
    weights = draft_weights = quantized_as_told(stored, target.config, settings)
    weights.is_hashed = shard.local_rank == 0  # Which takes reading all, not only a share.
    weight_bytes = weights.weight_bytes // shard.size
    weight_bytes += adapter_bytes(kernels, target.config, weights.dtype, lora.limits)
    sizes = cache_sizes(kernels, target.config, weights.dtype, shard)
    # A draft whose heads cannot be shared is computed whole by every rank.
    draft_shard = shard if draft and draft.config.splits(shard.size) else WHOLE
    if draft:
        # A model that drafts for itself shares the target's weights, so it never guesses wrong.
        if not draft.path.samefile(target.path):
            draft_weights = _draft_weights(draft, settings, kernels)
            # Ranks whose drafts differ would put different guesses into one pass of the target.
            draft_weights.is_hashed = weights.is_hashed and shard.local_size < shard.size
            weight_bytes += draft_weights.weight_bytes // draft_shard.size
        sizes = sizes.with_draft(
            cache_sizes(kernels, draft.config, draft_weights.dtype, draft_shard)
        )
    # Each runner, even of shared weights, has a buffer of float32 logits.
    weight_bytes += 4 * kernels.logit_rows * target.config.vocab_size * (2 if draft else 1)
    sharers = shard.local_size if kernels.device.type == "cpu" else 1
    context, free = (
        target.config.context_length,
        min(shard.from_each(kernels.free_memory() // sharers)),
    )
    step_tokens = settings.max_num_batched_tokens or kernels.step_tokens
    capacity = plan_capacity(
        settings, context, free, weight_bytes, sizes, kernels.cache_share, step_tokens
    )

    decoder = _load(kernels, target.config, weights, on_progress, shard, lora.limits)
    adapters = lora.add_to(decoder)
    drafter = decoder if draft else None
    if draft and draft_weights is not weights:
        drafter = _load(kernels, draft.config, draft_weights, on_progress, draft_shard)
    named = fingerprint(kernels, target.config, weights.dtype, weights.digest)
    added = [adapter.digest for adapter in adapters]
    alike = (
        capacity,
        step_tokens,
        settings.max_logprobs,
        settings.max_logit_bias,
        lora.limits,
        added,
    )
    hashes = (named, draft and draft_weights.digest) if weights.is_hashed else None
    _check_ranks_agree(shard, hashes, (alike, draft and draft.config))
    vocabulary = target.vocabulary_hash, target.tokenizer_json()
    origin = Origin(weights.digest)
    if isinstance(stored, SafetensorsCheckpoint):
        form = stored.parameters, stored.weight_bytes, stored.quantization, stored.unread
        origin = Origin(weights.digest, target.path.resolve(), *form)
    return Models(
        decoder,
        drafter,
        capacity,
        named,
        *vocabulary,
        decoder.encodings,
        origin,
        adapters,
        lora.folders,
    )


def _check_ranks_agree(shard: Shard, hashes: object, sizes: object) -> None:
    """Other machines have files and flags of their own."""
    everyones = shard.from_each((hashes, sizes))
    for rank, (its_hashes, its_sizes) in enumerate(everyones):
        if its_hashes not in (None, everyones[0][0]):
            raise StartupError(
                f"Rank {rank} has another model or draft than rank 0, or another kind of device."
            )
        if its_sizes != everyones[0][1]:
            raise StartupError(f"Rank {rank} has other limits, adapters or draft than rank 0.")


def quantized_as_told(
    weights: StoredCheckpoint, config: ModelConfig, settings: Settings
) -> StoredCheckpoint:
    """The target's weights under --quantize."""
    if settings.quantize is None:
        return weights
    if weights.quantization:
        raise StartupError(
            f"--quantize is for 16-bit weights, and {weights.name!r} is already quantized "
            f"({weights.quantization})."
        )
    bits = int(settings.quantize.removeprefix("int"))
    weights.is_hashed = False
    return QuantizingCheckpoint(weights, config, bits, settings.threads)


def _draft_weights(draft: _Source, settings: Settings, kernels: Kernels) -> StoredCheckpoint:
    weights = draft.checkpoint(settings.dtype)
    if weights.quantization is None and (kernels.quantizes_drafts or settings.quantize):
        weights.is_hashed = False
        return QuantizingCheckpoint(weights, draft.config, 8, settings.threads)
    return weights


def _load(
    kernels: Kernels,
    config: ModelConfig,
    weights: StoredCheckpoint,
    on_progress: Callable[[], None],
    shard: Shard,
    lora: LoraLimits = NO_ADAPTERS,
) -> Decoder:
    logger.info("loading %s (%.0f million parameters)", weights.name, weights.parameters / 1e6)
    shown = logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    with tqdm(
        total=weights.parameters, unit="", unit_scale=True, leave=False, disable=not shown
    ) as bar:

        def on_read(parameters: int) -> None:
            on_progress()
            bar.update(parameters)

        weights.on_read = on_read
        return Decoder(kernels, config, weights, lora, shard)


def fingerprint(kernels: Kernels, config: ModelConfig, dtype: torch.dtype, digest: str) -> str:
    """Of what changes bits, and of nothing else: no draft, limit or thread count."""
    versions = NUMERICS_VERSION, kernels.name, llguidance_version()
    dtypes = dtype, kernels.cache_dtype(dtype)
    text = f"({versions!r}, {dtypes!r}, {identity(config)}, {digest!r})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
