"""Settings from a command's flags and variables, or from a Python caller's keywords."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from typing import Any

from lockstep.settings import values
from lockstep.settings.table import (
    DEFAULT_DRAFT,
    DEFAULT_MODEL,
    DEFAULT_PORTS,
    Settings,
    flag_name,
    settings_of,
    variable_name,
)

_FILE_COMMANDS = ("batch", "verify")
_SHORT_FLAGS = {"input_file": ["-i"], "output_file": ["-o"]}
# The one setting that a command takes with no flag before it.
_POSITIONAL = {
    **dict.fromkeys(("serve", "tokenizer", "generator", *_FILE_COMMANDS), "model"),
    "check": "url",
}
_WANTED = {"model": "a Hugging Face name or a folder", "url": "the server to check"}
_OPERANDS = {
    "serve": "[MODEL]",
    **dict.fromkeys(_FILE_COMMANDS, "(MODEL | --url URL) -i IN.jsonl -o OUT.jsonl"),
}


def parse_settings(
    command: str, argv: Sequence[str] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Read a command's flags and variables. A wrong one ends the process with its usage."""
    parser = _parser(command)
    given = {name: it for name, it in vars(parser.parse_args(argv)).items() if it is not None}
    found: dict[str, Any] = {"port": DEFAULT_PORTS[command]} if command in DEFAULT_PORTS else {}
    for setting in settings_of(command):
        name, variable = setting.name, variable_name(setting.name)
        try:
            if name in given:
                found[name] = _joined(setting, given[name])
            elif environ.get(variable):
                found[name] = setting.metadata["parse"](environ[variable])
        except argparse.ArgumentTypeError as error:
            parser.error(f"{flag_name(name) if name in given else variable}: {error}")
    if command == "serve" and not found.get("model"):
        found = {"draft": DEFAULT_DRAFT, **found, "model": DEFAULT_MODEL}
    if command in _FILE_COMMANDS:
        _settle_files_and_server(parser, found, given)
    elif (positional := _POSITIONAL.get(command)) and not found.get(positional):
        parser.error(f"give a {positional.upper()}: {_WANTED[positional]}")
    return Settings(**found)


def settings_from_keywords(commands: Iterable[str], keywords: Mapping[str, object]) -> Settings:
    """Check keywords as those commands check their flags. None is unset; variables are not read.

    `lora` is a mapping from names to paths, or one or more of NAME=PATH.
    """
    known = {setting.name: setting for command in commands for setting in settings_of(command)}
    found: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in known:
            raise TypeError(f"There is no setting {name!r}. There are: {', '.join(sorted(known))}.")
        try:
            if name == "lora" and value is not None:
                found[name] = _adapters(value)
            elif value is not None:
                found[name] = known[name].metadata["parse"](str(value))
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return Settings(**found)


def as_variable(value: object) -> str:
    """The text from which a setting's parser gives this value back."""
    return json.dumps(dict(value)) if isinstance(value, tuple) else str(value)


def _adapters(value: object) -> values.Adapters:
    if isinstance(value, Mapping):
        value = list(value.items())
    items = value if isinstance(value, list | tuple) else [value]
    texts = ("=".join(map(str, it)) if isinstance(it, tuple) else str(it) for it in items)
    return values.distinct(pair for text in texts for pair in values.adapter(text))


def _joined(setting: Field[Any], given: Any) -> Any:
    """One value from all the uses of a flag that may be repeated."""
    if setting.metadata["parse"] is values.adapters:
        return values.distinct(pair for each in given for pair in each)
    return ",".join(given) if isinstance(given, list) else given


def _settle_files_and_server(
    parser: argparse.ArgumentParser, found: dict[str, Any], given: Mapping[str, Any]
) -> None:
    """`batch` and `verify` need two files, and either a model or a server."""
    for name, (short,) in _SHORT_FLAGS.items():
        if not found.get(name):
            parser.error(f"give {short} ({flag_name(name)})")
    if "model" in given and "url" not in given:
        found.pop("url", None)  # The flag wins over LOCKSTEP_URL.
    if not found.get("url"):
        if not found.get("model"):
            parser.error(f"give a MODEL ({_WANTED['model']}), or --url")
        return
    if "model" in given or ("model" in found and "url" not in given):
        parser.error("give a MODEL or --url, not both")
    found.pop("model", None)
    of_a_server = {it.name for it in settings_of("serve")} - {"api_key", "log_level"}
    if ignored := sorted(given.keys() & of_a_server - {"max_body_bytes"}):
        parser.error(f"{flag_name(ignored[0])} does nothing with --url: give it to the server")


def _parser(command: str) -> argparse.ArgumentParser:
    positional = _POSITIONAL.get(command, "")
    operands = _OPERANDS.get(command, positional.upper())
    parser = argparse.ArgumentParser(
        prog=f"lockstep {command}",
        usage=f"%(prog)s {operands} [options]" if operands else "%(prog)s [options]",
        epilog="Each option is also a variable: --api-key is LOCKSTEP_API_KEY.",
        allow_abbrev=False,
    )
    for setting in settings_of(command):
        if setting.name == positional:
            parse, meaning = setting.metadata["parse"], setting.metadata["help"]
            parser.add_argument(
                positional, metavar=positional.upper(), nargs="?", type=parse, help=meaning
            )
        else:
            default = DEFAULT_PORTS[command] if setting.name == "port" else setting.default
            _add_flag(parser, setting, default)
    return parser


def _add_flag(parser: argparse.ArgumentParser, setting: Field[Any], default: object) -> None:
    parse, meaning = setting.metadata["parse"], setting.metadata["help"]
    flags = [*_SHORT_FLAGS.get(setting.name, []), flag_name(setting.name)]
    if parse is values.switch:
        parser.add_argument(*flags, action="store_true", default=None, help=meaning)
    elif parse is values.adapters:
        parser.add_argument(
            *flags, action="append", type=values.adapter, metavar="VALUE", help=meaning
        )
    else:
        shown = meaning if default in (None, "") else f"{meaning} (default: {default})"
        action = "append" if parse is values.addresses else "store"
        parser.add_argument(*flags, action=action, type=parse, metavar="VALUE", help=shown)
