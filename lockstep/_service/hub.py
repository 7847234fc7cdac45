"""Finds a model's files, in a folder or on the Hugging Face hub."""

import functools
import glob
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_session, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from lockstep._service.gguf.naming import choose_file, splits_of
from lockstep._service.startup import StartupError

logger = logging.getLogger(__name__)

# How long the hub may be silent: briefly when the cache can stand in for it.
_SECONDS_IF_CACHED, _SECONDS = 3, 20

# All but the weights. Nothing here is code or a pickle.
DESCRIPTION_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def fetch(model: str, revision: str | None, files: Sequence[str] = DESCRIPTION_FILES) -> Path:
    """The folder that holds those of `files` that the model has, downloaded if need be.

    A process gets all files of a revision from one commit, even if the branch moves meanwhile.
    """
    if folder := _local_folder(model):
        return folder
    snapshot = _description(model, revision)
    if files is DESCRIPTION_FILES:
        return snapshot
    # With the config, or the hub's client warns when the model has none of `files`.
    return _download(model, snapshot.name, [*files, "config.json"])


def fetch_gguf(model: str, revision: str | None) -> Path | None:
    """The first file of FILE.gguf or REPO:Q4_K_M, with its splits beside it. None for other names.

    As with `fetch`, all come from one commit.
    """
    if path := _local_path(model):
        return path if path.is_file() else None
    repository, tag = _without_tag(model)
    if not tag:
        return None
    if folder := _local_folder(repository):
        return folder / choose_file(repository, tag, _files_in(folder))
    snapshot = _description(repository, revision)
    name = _chosen_on_hub(repository, tag, snapshot)
    if not all((snapshot / it).is_file() for it in splits_of(name)):
        _download(repository, snapshot.name, [glob.escape(it) for it in splits_of(name)])
    if not (snapshot / name).is_file():
        raise StartupError(f"The file {name} of {repository!r} could not be downloaded.")
    return snapshot / name


def adapter_hint(model: str, folder: Path) -> str:
    """A sentence to add to a refusal, for a folder or repository that holds a LoRA adapter."""
    if (folder / "adapter_config.json").is_file():
        return f" It is a LoRA adapter: load it onto its base model, as with --lora NAME={model}."
    return ""


def gguf_hint(model: str, folder: Path) -> str:
    """A sentence to add to a refusal, for a folder or repository that seems to hold GGUF files."""
    if model.upper().endswith("GGUF") or any(folder.glob("*.gguf")):
        return f" For a GGUF file, add its quantization, as in {model}:Q4_K_M."
    return ""


def pinned_revision(model: str, revision: str | None) -> str | None:
    """The commit that is fetched, for another process to read too. Local files have none."""
    if _local_path(model):
        return None
    repository, _ = _without_tag(model)
    return None if _local_folder(repository) else _description(repository, revision).name


def _without_tag(model: str) -> tuple[str, str]:
    """REPO and TAG of REPO:TAG, for what is not a local file. No name on the hub has a colon."""
    repository, _, tag = model.rpartition(":")
    if repository and tag:
        return repository, tag
    if model.endswith(".gguf"):
        raise StartupError(
            f"There is no file {model!r}. One on Hugging Face is named as REPO:Q4_K_M or "
            "REPO:FILE.gguf."
        )
    return model, ""


def _files_in(folder: Path) -> list[str]:
    return [it.relative_to(folder).as_posix() for it in folder.rglob("*.gguf") if it.is_file()]


def _chosen_on_hub(repository: str, tag: str, snapshot: Path) -> str:
    """Among the files of a snapshot's commit or, if the hub does not answer, of the cache."""
    cached = _files_in(snapshot)
    seconds = _SECONDS_IF_CACHED if cached else _SECONDS
    try:
        info = HfApi().model_info(repository, revision=snapshot.name, timeout=seconds)
    except Exception as error:  # The hub's client lets its transport's errors through.
        with suppress(StartupError):
            return choose_file(repository, tag, cached)
        model = f"{repository}:{tag}"
        raise StartupError(f"The model {model!r} {_problem(error, snapshot.name)}.") from error
    return choose_file(repository, tag, [it.rfilename for it in info.siblings or ()])


def _local_folder(model: str) -> Path | None:
    path = _local_path(model)
    return path if path and path.is_dir() else None


def _local_path(model: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # A name too long for a file, or ~ of no user.
        if (path := Path(model).expanduser()).exists():
            return path
    return None


@functools.cache
def _description(model: str, revision: str | None) -> Path:
    """The hub's cache names this folder after its commit."""
    # Every service looks the small files up, and a bar for each would bury the weights' own.
    with disable_progress_bars():
        return _download(model, revision, DESCRIPTION_FILES)


def _download(model: str, revision: str | None, files: Sequence[str]) -> Path:
    snapshot = functools.partial(
        snapshot_download, model, revision=revision, allow_patterns=list(files)
    )
    cached = None
    try:
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot(local_files_only=True))
        # Asked first, since snapshot_download falls back on the cache without saying so.
        seconds = _SECONDS_IF_CACHED if cached else _SECONDS
        HfApi().model_info(model, revision=revision, timeout=seconds)
        hooks = get_session().event_hooks["request"]
        hooks.append(_limit_silence)
        try:
            return Path(snapshot())
        finally:
            hooks.remove(_limit_silence)  # The session is the whole process's.
    except Exception as error:  # The hub's client lets its transport's errors through.
        if cached is None or isinstance(error, RevisionNotFoundError):
            raise StartupError(f"The model {model!r} {_problem(error, revision)}.") from error
        if not isinstance(error, OfflineModeIsEnabled):
            logger.warning(
                "the model %r %s; using the cached commit %.12s",
                model,
                _problem(error, revision),
                cached.name,
            )
        return cached


def _limit_silence(request: Any) -> None:
    """The hub's client gives its downloads a timeout, but not its other requests."""
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {step: it or _SECONDS for step, it in timeouts.items()}


def _problem(error: Exception, revision: str | None) -> str:
    if isinstance(error, HFValidationError):
        return "is neither a folder nor a Hugging Face name"
    if isinstance(error, GatedRepoError):
        return "is gated: accept its licence on Hugging Face and set HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f"has no revision {revision!r}"
    if isinstance(error, RepositoryNotFoundError):
        return "is not a folder and was not found on Hugging Face (a private one needs HF_TOKEN)"
    if isinstance(error, OfflineModeIsEnabled):
        return "is not a folder or in the cache, and HF_HUB_OFFLINE forbids a download"
    return f"could not be downloaded from Hugging Face ({first_line(error)})"


def vocabulary_hash(folder: Path) -> str:
    """Equal for two models exactly when their ids mean the same; empty with no tokenizer.json."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        return ""
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error
    return hash_of_ids(tokenizer.get_vocab(with_added_tokens=True))


def hash_of_ids(ids: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(ids, sort_keys=True).encode()).hexdigest()[:16]


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
