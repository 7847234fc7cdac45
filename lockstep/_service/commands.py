"""How a service is started as a process."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from importlib.util import find_spec

from lockstep._service.startup import StartupError
from lockstep.settings import Settings, as_variable, settings_of, variable_name

TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"  # With it, a generator is one of torchrun's ranks.
_GENERATOR_MODULES = ("torch", "numba", "llguidance", "safetensors", "psutil", "xxhash")


def service_command(service: str) -> list[str]:
    # -P keeps the working directory off the import path, where a folder could shadow the service.
    return [sys.executable, "-P", "-m", f"lockstep_{service}"]


def service_environment(
    service: str, settings: Settings, inherited: Mapping[str, str]
) -> dict[str, str]:
    """An environment from which the service reads exactly these settings."""
    variables = {variable_name(setting.name) for setting in fields(Settings)}
    environment = {name: value for name, value in inherited.items() if name not in variables}
    for setting in settings_of(service):
        if (value := getattr(settings, setting.name)) is not None:
            environment[variable_name(setting.name)] = as_variable(value)
    return environment


def require_installed(service: str) -> None:
    if service != "generator":
        return
    if missing := [module for module in _GENERATOR_MODULES if find_spec(module) is None]:
        raise StartupError(
            f"The generator needs {', '.join(missing)}: "
            "in your clone of Lockstep, run pip install '.[generator]'."
        )
