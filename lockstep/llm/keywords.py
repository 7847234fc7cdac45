"""From `LLM`'s keywords to the services' settings."""

import os
from collections.abc import Mapping
from difflib import get_close_matches

from lockstep.settings import Settings, settings_from_keywords, settings_of

_SERVICES = ("generator", "tokenizer")
_FOR_SERVERS = ("host", "port", "api_key", "tls_cert", "tls_key", "drain_seconds", "log_level")
# These guard a server against its callers, and here the only caller is the owner.
_DEFAULTS = {"allow_updates": True, "max_waiting": 2**31 - 1}


def read_keywords(model: object, flags: Mapping[str, object]) -> Settings:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ValueError(f"model must be a Hugging Face name or a path, not {model!r}.")
    known = {setting.name for service in _SERVICES for setting in settings_of(service)}
    for name in flags:
        if name in _FOR_SERVERS:
            raise TypeError(f"{name} is only for a server: LLM has no port or log of its own.")
        if name not in known:
            similar = get_close_matches(name, known.difference(_FOR_SERVERS), 1)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"The generator and the tokenizer have no flag {name!r}.{hint}")
    given = {name: value for name, value in flags.items() if value is not None}
    return settings_from_keywords(_SERVICES, {**_DEFAULTS, **given, "model": os.fspath(model)})
