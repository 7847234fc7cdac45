"""The one table of settings. Each is a flag and a `LOCKSTEP_*` variable; the flag wins."""

from lockstep.settings.reading import as_variable, parse_settings, settings_from_keywords
from lockstep.settings.table import (
    DEFAULT_DRAFT,
    DEFAULT_MODEL,
    DEFAULT_PORTS,
    Settings,
    flag_name,
    settings_of,
    variable_name,
)
from lockstep.settings.values import MAX_GUESSES

__all__ = [
    "DEFAULT_DRAFT",
    "DEFAULT_MODEL",
    "DEFAULT_PORTS",
    "MAX_GUESSES",
    "Settings",
    "as_variable",
    "flag_name",
    "parse_settings",
    "settings_from_keywords",
    "settings_of",
    "variable_name",
]
