"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from lockstep._service.startup import StartupError

# All but the weights. Nothing here is code or a pickle.
DESCRIPTION_FILES = (
    "config.json",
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
    """The folder that holds those of `files` that the model has, downloaded if need be."""
    with suppress(OSError, RuntimeError):  # A name too long for a file, or ~ of no user.
        if (folder := Path(model).expanduser()).is_dir():
            return folder
    # Every service looks the small files up, and a bar for each would bury the weights' own.
    quiet = disable_progress_bars() if files is DESCRIPTION_FILES else nullcontext()
    try:
        with quiet:
            return Path(snapshot_download(model, revision=revision, allow_patterns=list(files)))
    except HFValidationError:
        problem = "is neither a folder nor a Hugging Face name"
    except GatedRepoError:
        problem = "is gated: accept its licence on Hugging Face and set HF_TOKEN"
    except RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except RepositoryNotFoundError:
        problem = "is not a folder and was not found on Hugging Face (a private one needs HF_TOKEN)"
    except Exception as error:  # The hub's client lets its transport's errors through.
        problem = f"is not a folder and could not be downloaded ({first_line(error)})"
    raise StartupError(f"The model {model!r} {problem}.")


def vocabulary_hash(folder: Path) -> str:
    """Equal for two models exactly when their ids mean the same; empty with no tokenizer.json."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        return ""
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    return hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
