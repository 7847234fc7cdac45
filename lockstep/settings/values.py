"""Parsers for the settings' values. Each takes text, and raises what argparse reports."""

import argparse
import json
import re
from collections.abc import Callable, Iterable

MAX_GUESSES = 32

Adapters = tuple[tuple[str, str], ...]
"""The name and the path of each LoRA adapter."""


def integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {low} to {high}")
        return int(text)

    return parse


def matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return text

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    return matching("|".join(choices), "one of " + ", ".join(choices))


def switch(text: str) -> bool:
    return one_of("1", "true", "yes", "0", "false", "no")(text.lower()) in ("1", "true", "yes")


def speculate(text: str) -> str | int:
    matching("auto|off|[0-9]+", "auto, off or a number of guesses")(text)
    return integer(0, MAX_GUESSES)(text) if text.isdigit() else text


def url(text: str) -> str:
    parts = re.fullmatch(
        r"https?://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d+))?(?:/[\w./~%-]*)?", text
    )
    if not parts:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    port(parts[1] or "80")
    return text


def secret(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):  # The message must not quote it.
        raise argparse.ArgumentTypeError("it must be printable ASCII, with no spaces")
    return text


count = integer(1)
seconds = integer(1, 10**6)
port = integer(1, 65535)
addresses = matching(r"[^\s,]+:[0-9]+(,[^\s,]+:[0-9]+)*", "HOST:PORT, or several with commas")


def adapter(text: str) -> Adapters:
    """One NAME=PATH. The path may hold any character, as those of a parameter sweep do."""
    name, _, path = text.partition("=")
    if not name.strip() or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return ((name.strip(), path),)


def adapters(text: str) -> Adapters:
    """A variable's form: NAME=PATH, several joined with commas, or a JSON object."""
    if not text.startswith("{"):
        return distinct(pair for each in text.split(",") for pair in adapter(each))
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object: {error}") from None
    if not all(name and isinstance(path, str) and path for name, path in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} does not give each name a path")
    return distinct(pairs)


def distinct(pairs: Iterable[tuple[str, str]]) -> Adapters:
    paths: dict[str, str] = {}
    for name, path in pairs:
        if paths.setdefault(name, path) != path:
            raise argparse.ArgumentTypeError(f"the name {name!r} is given to two adapters")
    return tuple(paths.items())
