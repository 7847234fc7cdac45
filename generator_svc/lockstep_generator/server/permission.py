"""Who may change what a generator serves."""

from lockstep.errors import PermissionDeniedError
from lockstep.settings import Settings


def check_updates_allowed(settings: Settings) -> None:
    if not settings.allow_updates:
        raise PermissionDeniedError("This call needs a generator started with --allow-updates.")
