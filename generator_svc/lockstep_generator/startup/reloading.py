"""New weights for a loaded model: copied to host memory, checked whole, then written in place."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lockstep._service.hub import vocabulary_hash
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.kernels import free_host_memory
from lockstep_generator.models.config import read_config
from lockstep_generator.models.files import read_json
from lockstep_generator.models.formats.checked import CheckedCheckpoint
from lockstep_generator.models.formats.copies import TensorCopies
from lockstep_generator.models.formats.named import NamedCheckpoint
from lockstep_generator.models.formats.safetensors import weight_paths
from lockstep_generator.models.formats.schemes import read_scheme
from lockstep_generator.models.formats.schemes.base import Scheme
from lockstep_generator.models.formats.update_memory import UpdateMemory
from lockstep_generator.ranks.checkpoint import reload_all_ranks
from lockstep_generator.startup.loading import Models, fingerprint, quantized_as_told

# What a checkpoint may hold beside a text model's weights: buffers that older versions of
# transformers saved, image encoders, and Qwen's layer that predicts further tokens.
_NOT_WEIGHTS = re.compile(
    r"inv_freq$|\.attn\.(masked_)?bias$|(^|\.)(vision_tower|multi_modal_projector|visual|mtp)\."
)


class NewWeights(NamedTuple):
    digest: str
    fingerprint: str
    folder: Path | None


def update_memory(models: Models, settings: Settings) -> UpdateMemory:
    """Room for a copy of the weights, if they may be updated and the host can spare it."""
    size = models.origin.stored_bytes
    return UpdateMemory(size if settings.allow_updates and 2 * size < free_host_memory() else 0)


class WeightsUpdate:
    """Refuses with StartupError. Only `write` touches the model, and needs the engine's thread."""

    def __init__(self, models: Models, settings: Settings, memory: UpdateMemory) -> None:
        self._models, self._settings = models, settings
        origin = models.origin
        if origin.folder is None:
            raise StartupError("A model that was loaded from a GGUF file cannot be updated.")
        # Quantized matrices are unpacked, to a byte for each weight, beside the copy.
        unpacked = origin.parameters if origin.scheme or settings.quantize else 0
        dtype = None if origin.scheme else models.target.dtype
        self._copies = TensorCopies(free_host_memory() - unpacked, dtype, memory)
        self._checked: CheckedCheckpoint | None = None

    def expect_tensors(self) -> TensorCopies:
        """Where to put them before `check_tensors`."""
        if scheme := self._models.origin.scheme:
            raise StartupError(
                f"The served model is stored quantized ({scheme}), so it takes new weights only "
                "from a folder that is quantized in the same way."
            )
        return self._copies

    def check_tensors(self) -> NewWeights:
        return self._check("the update", None, None)

    def check_folder(self, name: str) -> NewWeights:
        folder = _resolved(name)
        self._check_description(name, folder)
        scheme = read_scheme(name, read_json(folder / "config.json"))
        theirs, ours = scheme and scheme.name, self._models.origin.scheme
        if theirs != ours:
            raise StartupError(
                f"The quantization in {folder / 'config.json'} is {theirs or 'none'}, and that of "
                f"the served model's files is {ours or 'none'}."
            )
        self._copies.read_files(weight_paths(name, folder))
        return self._check(name, scheme, folder)

    def write(self) -> None:
        """A model that drafts for itself has one decoder, so its draft follows."""
        assert self._checked is not None
        reload_all_ranks(self._models.target, self._checked)

    def close(self) -> None:
        self._copies.clear()
        if self._checked is not None:
            self._checked.clear()

    def _check(self, name: str, scheme: Scheme | None, folder: Path | None) -> NewWeights:
        target = self._models.target
        named = NamedCheckpoint.of_tensors(name, self._copies.tensors, scheme, target.dtype)
        stored = quantized_as_told(named, target.config, self._settings)
        self._checked = CheckedCheckpoint(stored)
        self._checked.check(target.check)
        for key in sorted(named.unread - self._models.origin.unread):
            if not _NOT_WEIGHTS.search(key):
                raise StartupError(f"In {name!r}, {key} is no weight of the served model.")
        digest = stored.digest
        return NewWeights(
            digest, fingerprint(target.kernels, target.config, target.dtype, digest), folder
        )

    def _check_description(self, name: str, folder: Path) -> None:
        """An update changes only weights, so a fresh start on the folder must differ in no more.

        A folder with no tokenizer, as a model's `save_pretrained` writes, keeps the served one.
        """
        served = self._models.target.config
        config = read_config(name, folder, self._settings.max_model_len)
        ends, served_ends = config.end_token_ids, served.end_token_ids
        config = replace(config, context_length=served.context_length, end_token_ids=served_ends)
        for field, theirs, ours in _differences(config, served, ""):
            raise StartupError(
                f"{folder / 'config.json'} describes another model: its {field} is {theirs}, and "
                f"the served model's is {ours}."
            )
        vocabulary = vocabulary_hash(folder)
        if vocabulary not in ("", self._models.vocabulary_hash):
            raise StartupError(
                f"{folder / 'tokenizer.json'} has another vocabulary than the served model."
            )
        if ends != served_ends and (vocabulary or not set(ends) <= set(served_ends)):
            raise StartupError(
                f"The end tokens of {name!r} are {list(ends)}, and the served model's are "
                f"{list(served_ends)}: see its generation_config.json and tokenizer_config.json."
            )


def _resolved(name: str) -> Path:
    """With no link in it, so that it names these weights even after a link `latest` has moved."""
    with suppress(OSError, RuntimeError, ValueError):  # Too long, ~ of no user, or a NUL.
        if (folder := Path(name).expanduser().resolve()).is_dir():
            return folder
    raise StartupError(f"There is no folder {name!r} on the generator's machine.")


def _differences(theirs: Any, ours: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Between two descriptions: each field's path, and its two values."""
    if is_dataclass(ours) and type(theirs) is type(ours):
        for name in (field.name for field in fields(ours)):
            inner = f"{path}.{name}".removeprefix(".")
            yield from _differences(getattr(theirs, name), getattr(ours, name), inner)
    elif isinstance(theirs, tuple) and isinstance(ours, tuple):
        if len(theirs) != len(ours):
            yield f"number of {path}", len(theirs), len(ours)
        for index, pair in enumerate(zip(theirs, ours, strict=False)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]")
    elif theirs != ours:
        yield path, theirs, ours
