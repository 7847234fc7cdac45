"""How GGUF files are named: by their quantization, and as numbered splits."""

import re
from collections.abc import Iterable

from lockstep._service.startup import StartupError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def splits_of(name: str) -> list[str]:
    """All the files of a model, in order, from the name of any one of them."""
    found = _SPLIT.fullmatch(name)
    count = int(found[2]) if found else 0
    if not (found and count):
        return [name]
    return [f"{found[1]}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]


def choose_file(repository: str, tag: str, names: Iterable[str]) -> str:
    """The first file of the model that `tag` means: a quantization such as Q4_K_M, or a file."""
    # An mmproj file is the vision encoder that goes with a model.
    names = sorted(it for it in names if it.endswith(".gguf") and "mmproj" not in it.lower())
    if tag in names:
        return splits_of(tag)[0]
    # By name without the ending. A model that is there both whole and split is taken whole.
    models = {split[1]: splits_of(it)[0] for it in names if (split := _SPLIT.fullmatch(it))}
    models |= {it.removesuffix(".gguf"): it for it in names if not _SPLIT.fullmatch(it)}
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    matches = [file for stem, file in models.items() if ending.search(stem)]
    if len(matches) > 1:
        raise StartupError(
            f"{repository!r} has several GGUF files for {tag!r}, so put one after the colon: "
            f"{', '.join(matches)}."
        )
    if not matches:
        others = f"it has {', '.join(sorted(models.values()))}" if models else "it has none at all"
        raise StartupError(f"{repository!r} has no GGUF file for {tag!r}: {others}.")
    return matches[0]
